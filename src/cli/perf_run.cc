#include "cli/perf_run.h"

#include <endian.h>

#include <algorithm>
#include <array>
#include <deque>

#include "absl/strings/str_format.h"
#include "cli/perf_accessor.h"
#include "cli/perf_slots.h"
#include "cli/perf_stopwatch.h"

namespace towline::cli {
namespace {

// The client sends the plan. The server answers with a verdict when it is ready, and after the
// warm-up and the timed part: the number of messages that it found damaged. For one-sided
// operations it answers with a key instead, and keeps the region until the client's verdict.
enum : Tag { kPlanTag, kVerdictTag, kDataTag, kKeyTag };
constexpr HandlerId kDataHandler = 1;

std::uint64_t WarmUp(const Plan& plan) { return (plan.iterations / 10) + 1; }

class Outbox {
 public:
  Outbox(Worker& worker, Endpoint& peer, const Plan& plan)
      : worker_(worker), peer_(peer), plan_(plan), slots_(plan) {}

  // First waits for the send a window ago.
  Status Send() {
    if (Status status = Reap(next_); !status.ok()) return status;
    const MutableBytes buffer = slots_.buffer(next_);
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
      if (message.envelope().source == peer_.id()) announced_.push_back(std::move(message));
    });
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
        slots_.request(next_) = peer_.Receive(kDataTag, slots_.buffer(next_));
        continue;
      }
      if (announced_.empty()) return;
      slots_.request(next_) = announced_.front().Receive(slots_.buffer(next_));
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
  return SendWords<7>(
      server, kPlanTag,
      {static_cast<std::uint64_t>(plan.test), static_cast<std::uint64_t>(plan.op), plan.size,
       plan.iterations, plan.window, plan.verify ? 1U : 0U, plan.poll ? 1U : 0U});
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

Result<Measurement> TimeMessages(Worker& worker, Endpoint& server, const Plan& plan) {
  Outbox outbox(worker, server, plan);
  std::optional<Inbox> inbox;
  if (plan.test == Test::kLatency) inbox.emplace(worker, server, plan);
  if (Status status = AwaitVerdict(server); !status.ok()) return status;
  const auto step = [&] {
    const Status sent = outbox.Send();
    return sent.ok() && inbox ? inbox->Receive() : sent;
  };
  return Time(plan, step, [&] {
    Status status = outbox.Drain();
    if (status.ok()) status = AwaitVerdict(server);
    return status.ok() && inbox ? Damage(inbox->damaged()) : status;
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
  if (test > Test::kBandwidth || op > Op::kAtomic || iterations == 0 ||
      iterations > kMaxIterations || window == 0 || window > kMaxWindow) {
    return {Code::kInvalidArgument, "the test, operation, iterations or window is out of range"};
  }
  if (op == Op::kAtomic && size != 4 && size != 8) {
    return {Code::kInvalidArgument, "--op atomic takes a --size of 4 or 8"};
  }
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
  return plan.one_sided() ? TimeAccesses(worker, server, plan) : TimeMessages(worker, server, plan);
}

Result<bool> RunAsServer(Worker& worker, Endpoint& client) {
  const auto words = ReceiveWords<7>(client, kPlanTag);
  if (words.status().code() == Code::kPeerClosed) return false;
  if (!words.ok()) return words.status();
  const auto [test, op, size, iterations, window, verify, poll] = *words;
  const Plan plan{static_cast<Test>(test),
                  static_cast<Op>(op),
                  size,
                  iterations,
                  window,
                  verify != 0,
                  poll != 0};
  if (Status status = plan.Check(); !status.ok()) return status;
  if (plan.one_sided()) {
    const Status status = ServeAccesses(worker, client, plan);
    return status.ok() ? Result<bool>(true) : status;
  }

  Inbox inbox(worker, client, plan);
  std::optional<Outbox> outbox;
  if (plan.test == Test::kLatency) outbox.emplace(worker, client, plan);
  for (const std::uint64_t steps : {std::uint64_t{0}, WarmUp(plan), plan.iterations}) {
    Status status;
    for (std::uint64_t i = 0; i < steps && status.ok(); ++i) {
      status = inbox.Receive();
      if (status.ok() && outbox) status = outbox->Send();
    }
    if (status.ok() && outbox) status = outbox->Drain();
    if (status.ok()) status = SendWords<1>(client, kVerdictTag, {inbox.damaged()});
    if (!status.ok()) return status;
  }
  return true;
}

}  // namespace towline::cli
