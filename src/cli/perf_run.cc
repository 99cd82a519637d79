#include "cli/perf_run.h"

#include <endian.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <deque>
#include <vector>

#include "absl/strings/str_format.h"

namespace towline::cli {
namespace {

using Clock = std::chrono::steady_clock;

// The client sends the plan. The server answers with a verdict when it is ready, and after the
// warm-up and the timed part: the number of messages that it found damaged.
enum : Tag { kPlanTag, kVerdictTag, kDataTag };
constexpr HandlerId kDataHandler = 1;

std::uint64_t WarmUp(const Plan& plan) { return (plan.iterations / 10) + 1; }

// As in other benchmarks, all messages share one buffer, unless their bytes are checked.
class Slots {
 public:
  explicit Slots(const Plan& plan)
      : size_(plan.size),
        stride_(plan.verify ? plan.size : 0),
        requests_(plan.window),
        memory_(std::max(size_, stride_ * plan.window), std::byte{1}) {}
  ~Slots() { requests_.clear(); }

  std::size_t window() const { return requests_.size(); }
  std::size_t After(std::size_t slot) const { return slot + 1 == window() ? 0 : slot + 1; }
  Request& request(std::size_t slot) { return requests_[slot]; }
  MutableBytes buffer(std::size_t slot) {
    return std::span(memory_).subspan(slot * stride_, size_);
  }

 private:
  std::size_t size_;
  std::size_t stride_;
  std::vector<Request> requests_;
  std::vector<std::byte> memory_;
};

// Differs from message to message and has no short period, so a misplaced chunk shows.
std::byte PatternByte(std::uint64_t message, std::uint64_t offset) {
  return static_cast<std::byte>(((offset + (message << 32) + message) * 0x9e3779b97f4a7c15) >> 56);
}

class Outbox {
 public:
  Outbox(Endpoint& peer, const Plan& plan) : peer_(peer), plan_(plan), slots_(plan) {}

  // First waits for the send a window ago.
  Status Send() {
    if (Status status = Reap(next_); !status.ok()) return status;
    const MutableBytes buffer = slots_.buffer(next_);
    if (plan_.verify) {
      for (std::size_t i = 0; i < buffer.size(); ++i) buffer[i] = PatternByte(sent_, i);
    }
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
    Request request = std::move(slots_.request(slot));
    return request ? request.Wait().status : Status();
  }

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
      worker_.Wait();
    }
    const Completion done = Request(std::move(slots_.request(oldest_))).Wait();
    if (!done.ok()) return done.status;
    if (done.message.length != plan_.size || (plan_.verify && !Intact(slots_.buffer(oldest_)))) {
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

  bool Intact(Bytes buffer) const {
    for (std::size_t i = 0; i < buffer.size(); ++i) {
      if (buffer[i] != PatternByte(received_, i)) return false;
    }
    return true;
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

// Times stretches of `stride` steps, so that reading the clock does not become the measurement.
class Stopwatch {
 public:
  explicit Stopwatch(const Plan& plan)
      : stride_(std::max(std::min(plan.window, plan.iterations), plan.iterations / kMaxSamples)),
        one_way_(plan.test == Test::kLatency ? 0.5 : 1) {
    samples_.reserve(plan.iterations / stride_);
    start_ = lap_ = Clock::now();
  }

  void Step() {
    if (++steps_in_lap_ < stride_) return;
    const Clock::time_point now = Clock::now();
    samples_.push_back(PerStep(now - std::exchange(lap_, now), std::exchange(steps_in_lap_, 0)));
  }

  Measurement Stop(std::uint64_t steps) {
    const double mean = PerStep(Clock::now() - start_, steps);
    std::ranges::sort(samples_);
    return {mean, samples_[samples_.size() / 2], samples_[samples_.size() * 99 / 100]};
  }

 private:
  static constexpr std::uint64_t kMaxSamples = 10'000'000;

  double PerStep(Clock::duration time, std::uint64_t steps) const {
    return one_way_ * std::chrono::duration<double, std::micro>(time).count() /
           static_cast<double>(steps);
  }

  std::uint64_t stride_;
  double one_way_;
  std::uint64_t steps_in_lap_ = 0;
  std::vector<double> samples_;
  Clock::time_point start_;
  Clock::time_point lap_;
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

Status AwaitVerdict(Endpoint& server) {
  const auto verdict = ReceiveWords<1>(server, kVerdictTag);
  return verdict.ok() ? Damage(verdict->front()) : verdict.status();
}

}  // namespace

Status Plan::Check() const {
  if (test > Test::kBandwidth || op > Op::kMessage || iterations == 0 ||
      iterations > kMaxIterations || window == 0 || window > kMaxWindow) {
    return {Code::kInvalidArgument, "the test, operation, iterations or window is out of range"};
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
  Outbox outbox(server, plan);
  std::optional<Inbox> inbox;
  if (plan.test == Test::kLatency) inbox.emplace(worker, server, plan);
  const auto run = [&](std::uint64_t steps, Stopwatch* stopwatch) {
    for (std::uint64_t i = 0; i < steps; ++i) {
      Status status = outbox.Send();
      if (status.ok() && inbox) status = inbox->Receive();
      if (!status.ok()) return status;
      if (stopwatch != nullptr) stopwatch->Step();
    }
    const Status drained = outbox.Drain();
    return drained.ok() ? AwaitVerdict(server) : drained;
  };

  Status status =
      SendWords<6>(server, kPlanTag,
                   {static_cast<std::uint64_t>(plan.test), static_cast<std::uint64_t>(plan.op),
                    plan.size, plan.iterations, plan.window, plan.verify ? 1U : 0U});
  if (status.ok()) status = AwaitVerdict(server);
  if (status.ok()) status = run(WarmUp(plan), nullptr);
  if (!status.ok()) return status;

  Stopwatch stopwatch(plan);
  status = run(plan.iterations, &stopwatch);
  if (status.ok() && inbox) status = Damage(inbox->damaged());
  if (!status.ok()) return status;
  return stopwatch.Stop(plan.iterations);
}

Result<bool> RunAsServer(Worker& worker, Endpoint& client) {
  const auto words = ReceiveWords<6>(client, kPlanTag);
  if (words.status().code() == Code::kPeerClosed) return false;
  if (!words.ok()) return words.status();
  const auto [test, op, size, iterations, window, verify] = *words;
  const Plan plan{
      static_cast<Test>(test), static_cast<Op>(op), size, iterations, window, verify != 0};
  if (Status status = plan.Check(); !status.ok()) return status;

  Inbox inbox(worker, client, plan);
  std::optional<Outbox> outbox;
  if (plan.test == Test::kLatency) outbox.emplace(client, plan);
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
