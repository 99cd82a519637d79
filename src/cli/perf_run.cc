#include "cli/perf_run.h"

#include <endian.h>

#include <algorithm>
#include <array>
#include <deque>

#include "absl/strings/str_format.h"
#include "cli/perf_accessor.h"
#include "cli/perf_background.h"
#include "cli/perf_slots.h"
#include "cli/perf_stopwatch.h"

namespace towline::cli {
namespace {

// The client sends the plan. The server answers with a verdict when it is ready, and after the
// warm-up and the timed part: the number of messages that it found damaged. For one-sided
// operations it answers with a key instead, and keeps the region until the client's verdict.
enum : Tag { kPlanTag, kVerdictTag, kDataTag, kKeyTag, kBackgroundTag };
constexpr HandlerId kDataHandler = 1;

std::uint64_t WarmUp(const Plan& plan) { return (plan.iterations / 10) + 1; }

class Outbox {
 public:
  Outbox(Worker& worker, Endpoint& peer, const Plan& plan)
      : worker_(worker), peer_(peer), plan_(plan), slots_(plan) {}

  // First waits for the send a window ago.
  Status Send() {
    if (Status status = Reap(next_); !status.ok()) return status;
    const MutableBytes buffer = slots_.TakeBuffer(next_);
    if (plan_.verify) FillWithPattern(buffer, sent_);
    const Bytes data = buffer;
    slots_.request(next_) = plan_.op == Op::kTag ? peer_.Send(kDataTag, data)
                                                 : peer_.SendMessage(kDataHandler, {}, {&data, 1});
    next_ = slots_.After(next_);
    ++sent_;
    return {};
  }

  Status Drain() {
    for (std::size_t slot = 0; slot < slots_.window(); ++slot) {
      if (Status status = Reap(slot); !status.ok()) return status;
    }
    return {};
  }

 private:
  Status Reap(std::size_t slot) {
    Request& request = slots_.request(slot);
    return request ? Await(worker_, plan_, std::move(request)).status : Status();
  }

  Worker& worker_;
  Endpoint& peer_;
  const Plan& plan_;
  Slots slots_;
  std::size_t next_ = 0;
  std::uint64_t sent_ = 0;
};

class Inbox {
 public:
  Inbox(Worker& worker, Endpoint& peer, const Plan& plan)
      : worker_(worker), peer_(peer), plan_(plan), slots_(plan) {
    worker_.OnMessage(kDataHandler, [this](Message message) {
      if (message.envelope().source != peer_.id()) return;
      announced_.push_back(std::move(message));
      Post();
    });
    Post();  // In a duplex test both sides wait for their sends first.
  }
  ~Inbox() { worker_.OnMessage(kDataHandler, {}); }

  // Keeps a window of receives posted, and waits for the oldest.
  Status Receive() {
    for (Post(); posted_ == received_; Post()) {
      if (Status status = peer_.status(); !status.ok()) return status;
      plan_.poll ? worker_.Progress() : worker_.Wait();
    }
    const Completion done = Await(worker_, plan_, std::move(slots_.request(oldest_)));
    if (!done.ok()) return done.status;
    if (done.message.length != plan_.size ||
        (plan_.verify && !HasPattern(slots_.buffer(oldest_), received_))) {
      ++damaged_;
    }
    oldest_ = slots_.After(oldest_);
    ++received_;
    return {};
  }

  std::uint64_t damaged() const { return damaged_; }

 private:
  void Post() {
    for (; posted_ - received_ < slots_.window(); ++posted_, next_ = slots_.After(next_)) {
      if (plan_.op == Op::kTag) {
        slots_.request(next_) = peer_.Receive(kDataTag, slots_.TakeBuffer(next_));
        continue;
      }
      if (announced_.empty()) return;
      slots_.request(next_) = announced_.front().Receive(slots_.TakeBuffer(next_));
      announced_.pop_front();
    }
  }

  Worker& worker_;
  Endpoint& peer_;
  const Plan& plan_;
  Slots slots_;
  std::deque<Message> announced_;
  std::size_t oldest_ = 0;
  std::size_t next_ = 0;
  std::uint64_t posted_ = 0;
  std::uint64_t received_ = 0;
  std::uint64_t damaged_ = 0;
};

template <std::size_t kCount>
Status SendWords(Endpoint& peer, Tag tag, std::array<std::uint64_t, kCount> words) {
  for (std::uint64_t& word : words) word = htole64(word);
  return peer.Send(tag, std::as_bytes(std::span(words))).Wait().status;
}

template <std::size_t kCount>
Result<std::array<std::uint64_t, kCount>> ReceiveWords(Endpoint& peer, Tag tag) {
  std::array<std::uint64_t, kCount> words{};
  const Completion done = peer.Receive(tag, std::as_writable_bytes(std::span(words))).Wait();
  if (!done.ok()) return done.status;
  for (std::uint64_t& word : words) word = le64toh(word);
  return words;
}

Status Damage(std::uint64_t messages) {
  if (messages == 0) return {};
  return {Code::kProtocol, absl::StrFormat("%d messages arrived with wrong bytes", messages)};
}

Status AwaitVerdict(Endpoint& peer) {
  const auto verdict = ReceiveWords<1>(peer, kVerdictTag);
  return verdict.ok() ? Damage(verdict->front()) : verdict.status();
}

Status SendPlan(Endpoint& server, const Plan& plan) {
  return SendWords<9>(server, kPlanTag,
                      {static_cast<std::uint64_t>(plan.test), static_cast<std::uint64_t>(plan.op),
                       plan.size, plan.iterations, plan.window, plan.verify ? 1U : 0U,
                       plan.poll ? 1U : 0U, plan.cold ? 1U : 0U, plan.beside});
}

// Warms up, and then times. `step` starts one operation, and `finish` waits for all.
Result<Measurement> Time(const Plan& plan, const auto& step, const auto& finish) {
  const auto run = [&](std::uint64_t steps, Stopwatch* stopwatch) {
    for (std::uint64_t i = 0; i < steps; ++i) {
      if (Status status = step(); !status.ok()) return status;
      if (stopwatch != nullptr) stopwatch->Step();
    }
    return finish();
  };
  if (Status status = run(WarmUp(plan), nullptr); !status.ok()) return status;
  Stopwatch stopwatch(plan);
  if (Status status = run(plan.iterations, &stopwatch); !status.ok()) return status;
  return stopwatch.Stop(plan.iterations);
}

// One side's part in a test of messages.
class Exchange {
 public:
  Exchange(Worker& worker, Endpoint& peer, const Plan& plan, bool is_client)
      : lead_(is_client || plan.test == Test::kDuplex ? plan.window : 0) {
    if (is_client || plan.test != Test::kBandwidth) outbox_.emplace(worker, peer, plan);
    if (!is_client || plan.test != Test::kBandwidth) inbox_.emplace(worker, peer, plan);
  }

  Status Step() {
    if (!inbox_) return outbox_->Send();
    if (lead_ == 0) {
      const Status received = inbox_->Receive();
      return received.ok() && outbox_ ? outbox_->Send() : received;
    }
    Status sent = outbox_->Send();
    if (!sent.ok() || ++ahead_ < lead_) return sent;
    --ahead_;
    return inbox_->Receive();
  }

  Status Finish() {
    for (; ahead_ != 0; --ahead_) {
      if (Status status = inbox_->Receive(); !status.ok()) return status;
    }
    return outbox_ ? outbox_->Drain() : Status();
  }

  std::uint64_t damaged() const { return inbox_ ? inbox_->damaged() : 0; }

 private:
  const std::uint64_t lead_;  // The messages that it sends before it waits for one.
  std::uint64_t ahead_ = 0;
  std::optional<Outbox> outbox_;
  std::optional<Inbox> inbox_;
};

Result<Measurement> TimeMessages(Worker& worker, Endpoint& server, const Plan& plan) {
  Exchange exchange(worker, server, plan, /*is_client=*/true);
  if (Status status = AwaitVerdict(server); !status.ok()) return status;
  return Time(
      plan, [&] { return exchange.Step(); },
      [&] {
        Status status = exchange.Finish();
        if (status.ok()) status = AwaitVerdict(server);
        return status.ok() ? Damage(exchange.damaged()) : status;
      });
}

Result<Measurement> TimeAccesses(Worker& worker, Endpoint& server, const Plan& plan) {
  std::array<std::byte, RemoteKey::kBytes> encoded{};
  if (Completion got = server.Receive(kKeyTag, encoded).Wait(); !got.ok()) return got.status;
  const Result<RemoteKey> key = RemoteKey::FromBytes(encoded);
  if (!key.ok()) return key.status();
  Accessor accessor(worker, server, *key, plan);
  const Result<Region> local = plan.unregistered ? Region() : worker.Register(accessor.memory());
  if (!local.ok()) return local.status();

  const auto finish = [&] {
    const Status drained = accessor.Drain();
    return drained.ok() ? Damage(accessor.damaged()) : drained;
  };
  const auto step = [&] {
    const Status started = accessor.Start();
    return started.ok() && plan.test == Test::kLatency ? accessor.Drain() : started;
  };
  Result<Measurement> result = Time(plan, step, finish);
  if (!result.ok()) return result;
  if (Status status = SendWords<1>(server, kVerdictTag, {0}); !status.ok()) return status;
  return result;
}

Status ServeAccesses(Worker& worker, Endpoint& client, const Plan& plan) {
  const bool by_nic =
      plan.op == Op::kAtomic && (client.transport() == "rc" || client.transport() == "dc");
  const std::uint64_t slots = plan.verify ? plan.window : 1;
  const Result<Region> region =
      worker.Allocate(plan.op == Op::kAtomic ? 8 : plan.size * slots,
                      {.atomics_by = by_nic ? AtomicsBy::kNic : AtomicsBy::kCpu});
  if (!region.ok()) return region.status();
  for (std::uint64_t slot = 0; plan.op != Op::kAtomic && slot < slots; ++slot) {
    FillWithPattern(region->bytes().subspan(slot * plan.size, plan.size), slot);
  }
  const RemoteKey key = region->key();
  const Completion sent = client.Send(kKeyTag, key.bytes()).Wait();
  if (!sent.ok()) return sent.status;
  while (plan.poll && client.Probe(kVerdictTag).status().code() == Code::kNoMessage) {
    worker.Progress();
  }
  return AwaitVerdict(client);
}

}  // namespace

Status Plan::Check() const {
  if (test > Test::kDuplex || op > Op::kAtomic || iterations == 0 || iterations > kMaxIterations ||
      window == 0 || window > kMaxWindow) {
    return {Code::kInvalidArgument, "the test, operation, iterations or window is out of range"};
  }
  if (op == Op::kAtomic && size != 4 && size != 8) {
    return {Code::kInvalidArgument, "--op atomic takes a --size of 4 or 8"};
  }
  if (one_sided() && (test == Test::kDuplex || cold)) {
    return {Code::kInvalidArgument, "--test duplex and --cold are for messages"};
  }
  if (cold && verify) return {Code::kInvalidArgument, "--verify would warm the buffers of --cold"};
  if (beside > kMaxMemory)
    return {Code::kLimit, "--beside may be at most " + FormatSize(kMaxMemory)};
  if (size > kMaxMemory / (verify ? window : 1)) {
    return {Code::kLimit,
            absl::StrFormat("--size%s may be at most %s",
                            verify && window > 1 ? " times --window, with --verify," : "",
                            FormatSize(kMaxMemory))};
  }
  return {};
}

Result<Measurement> RunAsClient(Worker& worker, Endpoint& server, const Plan& plan) {
  if (Status status = SendPlan(server, plan); !status.ok()) return status;
  std::optional<Background> stream;
  if (plan.beside != 0) {
    stream.emplace(plan.beside,
                   [&server](Bytes data) { return server.Send(kBackgroundTag, data); });
  }
  return plan.one_sided() ? TimeAccesses(worker, server, plan) : TimeMessages(worker, server, plan);
}

Result<bool> RunAsServer(Worker& worker, Endpoint& client) {
  const auto words = ReceiveWords<9>(client, kPlanTag);
  if (words.status().code() == Code::kPeerClosed) return false;
  if (!words.ok()) return words.status();
  const auto [test, op, size, iterations, window, verify, poll, cold, beside] = *words;
  const Plan plan{static_cast<Test>(test),
                  static_cast<Op>(op),
                  size,
                  iterations,
                  window,
                  verify != 0,
                  poll != 0,
                  cold != 0,
                  beside};
  if (Status status = plan.Check(); !status.ok()) return status;
  std::optional<Background> stream;
  if (plan.beside != 0) {
    stream.emplace(plan.beside, [&client](MutableBytes buffer) {
      return client.Receive(kBackgroundTag, buffer);
    });
  }
  if (plan.one_sided()) {
    const Status status = ServeAccesses(worker, client, plan);
    return status.ok() ? Result<bool>(true) : status;
  }

  Exchange exchange(worker, client, plan, /*is_client=*/false);
  for (const std::uint64_t steps : {std::uint64_t{0}, WarmUp(plan), plan.iterations}) {
    Status status;
    for (std::uint64_t i = 0; i < steps && status.ok(); ++i) status = exchange.Step();
    if (status.ok()) status = exchange.Finish();
    if (status.ok()) status = SendWords<1>(client, kVerdictTag, {exchange.damaged()});
    if (!status.ok()) return status;
  }
  return true;
}

}  // namespace towline::cli
