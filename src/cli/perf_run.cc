#include "cli/perf_run.h"

#include <endian.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "absl/strings/str_format.h"
#include "cli/perf_accessor.h"
#include "cli/perf_background.h"
#include "cli/perf_boxes.h"
#include "cli/perf_stopwatch.h"

namespace towline::cli {
namespace {

// The client sends the plan. The server answers with a verdict when it is ready, and after the
// warm-up and the timed part: the number of messages that it found damaged. For one-sided
// operations it answers with a key instead, and keeps the region until the client's verdict.
enum : Tag { kPlanTag = 0, kVerdictTag = 1, kKeyTag = kDataTag + 1, kBackgroundTag = kDataTag + 2 };

std::uint64_t WarmUp(const Plan& plan) { return (plan.iterations / 10) + 1; }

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
  return SendWords<10>(server, kPlanTag,
                       {static_cast<std::uint64_t>(plan.test), static_cast<std::uint64_t>(plan.op),
                        plan.size, plan.iterations, plan.window, plan.verify ? 1U : 0U,
                        plan.poll ? 1U : 0U, plan.cold ? 1U : 0U, plan.beside, plan.offset});
}

// Warms up, and then times. `start` starts that many operations, and `finish` waits for all.
Result<Measurement> Time(const Plan& plan, std::optional<Background>& stream, const auto& start,
                         const auto& finish) {
  Status status = start(WarmUp(plan));
  if (status.ok()) status = finish();
  if (!status.ok()) return status;
  Stopwatch stopwatch(plan);
  if (stream) stream->StartCounting();
  for (std::uint64_t left = plan.iterations; left != 0;) {
    const std::uint64_t steps = std::min(left, stopwatch.stride());
    if (Status started = start(steps); !started.ok()) return started;
    stopwatch.Lap(steps);
    left -= steps;
  }
  status = finish();
  if (!status.ok()) return status;
  return stopwatch.Stop(plan.iterations, stream ? stream->mib_per_s() : 0);
}

// One side's part in a test of messages.
template <bool kPlain>
class Exchange {
 public:
  Exchange(Worker& worker, Endpoint& peer, const Plan& plan, bool is_client)
      : lead_(is_client || plan.test == Test::kDuplex ? plan.window : 0) {
    if (is_client || plan.test != Test::kBandwidth) outbox_.emplace(worker, peer, plan);
    if (!is_client || plan.test != Test::kBandwidth) inbox_.emplace(worker, peer, plan);
  }

  // A send comes last, so that the caller reads the clock while the message travels.
  Status Run(std::uint64_t steps) {
    for (; steps != 0; --steps) {
      if (ahead_ < lead_) {
        ahead_ += inbox_ ? 1U : 0U;
      } else if (!inbox_->Receive()) {
        return inbox_->failure();
      }
      if (outbox_ && !outbox_->Send()) return outbox_->failure();
    }
    return {};
  }

  Status Finish() {
    for (; ahead_ != 0; --ahead_) {
      if (!inbox_->Receive()) return inbox_->failure();
    }
    return !outbox_ || outbox_->Drain() ? Status() : outbox_->failure();
  }

  std::uint64_t damaged() const { return inbox_ ? inbox_->damaged() : 0; }

 private:
  const std::uint64_t lead_;  // The messages that it sends before it waits for one.
  std::uint64_t ahead_ = 0;
  std::optional<Outbox<kPlain>> outbox_;
  std::optional<Inbox<kPlain>> inbox_;
};

template <bool kPlain>
Result<Measurement> TimeMessages(Worker& worker, Endpoint& server, const Plan& plan,
                                 std::optional<Background>& stream) {
  Exchange<kPlain> exchange(worker, server, plan, /*is_client=*/true);
  if (Status status = AwaitVerdict(server); !status.ok()) return status;
  return Time(
      plan, stream, [&](std::uint64_t steps) { return exchange.Run(steps); },
      [&] {
        Status status = exchange.Finish();
        if (status.ok()) status = AwaitVerdict(server);
        return status.ok() ? Damage(exchange.damaged()) : status;
      });
}

template <bool kPlain>
Status ServeMessages(Worker& worker, Endpoint& client, const Plan& plan) {
  Exchange<kPlain> exchange(worker, client, plan, /*is_client=*/false);
  for (const std::uint64_t steps : {std::uint64_t{0}, WarmUp(plan), plan.iterations}) {
    Status status = exchange.Run(steps);
    if (status.ok()) status = exchange.Finish();
    if (status.ok()) status = SendWords<1>(client, kVerdictTag, {exchange.damaged()});
    if (!status.ok()) return status;
  }
  return {};
}

Result<Measurement> TimeAccesses(Worker& worker, Endpoint& server, const Plan& plan,
                                 std::optional<Background>& stream) {
  std::array<std::byte, RemoteKey::kBytes> encoded{};
  if (Completion got = server.Receive(kKeyTag, encoded).Wait(); !got.ok()) return got.status;
  const Result<RemoteKey> key = RemoteKey::FromBytes(encoded);
  if (!key.ok()) return key.status();
  Accessor accessor(worker, server, *key, plan);
  const Result<Region> local = plan.unregistered ? Region() : worker.Register(accessor.memory());
  if (!local.ok()) return local.status();

  const auto finish = [&] {
    return accessor.Drain() ? Damage(accessor.damaged()) : accessor.failure();
  };
  const auto start = [&](std::uint64_t steps) {
    for (; steps != 0; --steps) {
      if (!accessor.Step()) return accessor.failure();
      if (stream) worker.Progress();  // An access to a mapping would never wait.
    }
    return Status();
  };
  Result<Measurement> result = Time(plan, stream, start, finish);
  if (!result.ok()) return result;
  if (Status status = SendWords<1>(server, kVerdictTag, {0}); !status.ok()) return status;
  return result;
}

Status ServeAccesses(Worker& worker, Endpoint& client, const Plan& plan) {
  const bool by_nic =
      plan.op == Op::kAtomic && (client.transport() == "rc" || client.transport() == "dc");
  const std::uint64_t slots = plan.verify ? plan.window : 1;
  const std::uint64_t size = plan.op == Op::kAtomic ? 8 : plan.size * slots;
  const RegionOptions options{.atomics_by = by_nic ? AtomicsBy::kNic : AtomicsBy::kCpu};
  cuda::Memory on_gpu;
  if (plan.memory == Place::kCuda) on_gpu = AllocateOnGpu(size, std::byte{0});
  const Result<Region> region = on_gpu == nullptr ? worker.Allocate(size, options)
                                                  : worker.Register({on_gpu.get(), size}, options);
  if (!region.ok()) return region.status();
  for (std::uint64_t slot = 0; plan.op != Op::kAtomic && slot < slots; ++slot) {
    FillWithPattern(region->bytes().subspan(slot * plan.size, plan.size), slot, plan.memory);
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
      window == 0 || window > kMaxWindow || offset > kAnyOffset) {
    return {Code::kInvalidArgument,
            "the test, operation, iterations, window or offset is out of range"};
  }
  if (op == Op::kAtomic && size != 4 && size != 8) {
    return {Code::kInvalidArgument, "--op atomic takes a --size of 4 or 8"};
  }
  if (one_sided() && (test == Test::kDuplex || cold)) {
    return {Code::kInvalidArgument, "--test duplex and --cold are for messages"};
  }
  if (cold && verify) return {Code::kInvalidArgument, "--verify would warm the buffers of --cold"};
  if (beside > kMaxMemory) {
    return {Code::kLimit, "--beside may be at most " + FormatSize(kMaxMemory)};
  }
  if (size > kMaxMemory / (verify ? window : 1)) {
    return {Code::kLimit,
            absl::StrFormat("--size%s may be at most %s",
                            verify && window > 1 ? " times --window, with --verify," : "",
                            FormatSize(kMaxMemory))};
  }
  return {};
}

Status Plan::CheckServer(std::uint64_t max_memory) const {
  const std::uint64_t directions = one_sided() || test == Test::kBandwidth ? 1 : 2;
  const std::uint64_t memory =
      (directions * std::max(size * (verify ? window : 1), cold ? kColdBytes : 0)) + beside;
  if (memory <= max_memory) return {};
  return {Code::kLimit, absl::StrFormat("this takes %s on the server, whose --max-memory is %s",
                                        FormatSize(memory), FormatSize(max_memory))};
}

Result<Measurement> RunAsClient(Worker& worker, Endpoint& server, const Plan& plan) try {
  if (Status status = SendPlan(server, plan); !status.ok()) return status;
  std::optional<Background> stream;
  if (plan.beside != 0) {
    stream.emplace(plan.beside,
                   [&server](Bytes data) { return server.Send(kBackgroundTag, data); });
  }
  const auto time_messages = IsPlain(plan) ? TimeMessages<true> : TimeMessages<false>;
  return (plan.one_sided() ? TimeAccesses : time_messages)(worker, server, plan, stream);
} catch (const std::runtime_error& from_cuda) {
  return Status(Code::kDevice, from_cuda.what());
}

Result<bool> RunAsServer(Worker& worker, Endpoint& client, std::uint64_t max_memory,
                         Place memory) try {
  const auto words = ReceiveWords<10>(client, kPlanTag);
  if (words.status().code() == Code::kPeerClosed) return false;
  if (!words.ok()) return words.status();
  const auto [test, op, size, iterations, window, verify, poll, cold, beside, offset] = *words;
  const Plan plan{static_cast<Test>(test),
                  static_cast<Op>(op),
                  size,
                  iterations,
                  window,
                  verify != 0,
                  poll != 0,
                  cold != 0,
                  beside,
                  offset,
                  false,
                  memory};
  if (Status status = plan.Check(); !status.ok()) return status;
  if (Status status = plan.CheckServer(max_memory); !status.ok()) return status;
  std::optional<Background> stream;
  if (plan.beside != 0) {
    stream.emplace(plan.beside, [&client](MutableBytes buffer) {
      return client.Receive(kBackgroundTag, buffer);
    });
  }
  const auto serve_messages = IsPlain(plan) ? ServeMessages<true> : ServeMessages<false>;
  const Status status = (plan.one_sided() ? ServeAccesses : serve_messages)(worker, client, plan);
  return status.ok() ? Result<bool>(true) : status;
} catch (const std::runtime_error& from_cuda) {
  return Status(Code::kDevice, from_cuda.what());
}

}  // namespace towline::cli
