#pragma once

#include <cstdint>
#include <vector>

#include "cli/perf_slots.h"

namespace towline::cli {

// Keeps a window of puts, gets or atomics going. The server's region has the shape of the slots,
// and for gets each slot there holds the pattern of its number.
class Accessor {
 public:
  Accessor(Worker& worker, Endpoint& server, const RemoteKey& key, const Plan& plan)
      : worker_(worker),
        server_(server),
        key_(key),
        plan_(plan),
        slots_(plan),
        patterns_(plan.window) {}

  MutableBytes memory() { return slots_.memory(); }
  std::uint64_t damaged() const { return damaged_; }

  // Those that return bool have set this if they return false.
  const Status& failure() const { return failure_; }

  // Starts one, after waiting for the one a window ago. For latency, it waits for this one instead.
  bool Step() {
    if (plan_.test == Test::kLatency) {
      Request request = Start();
      return Reap(request, 0);
    }
    Request& request = slots_.request(next_);
    if (request && !Reap(request, next_)) return false;
    request = Start();
    next_ = slots_.After(next_);
    return true;
  }

  bool Drain() {
    for (std::size_t slot = 0; slot < slots_.window(); ++slot) {
      Request request = std::exchange(slots_.request(slot), {});
      if (request && !Reap(request, slot)) return false;
    }
    // Each add has fetched another of the counter's values.
    if (plan_.op == Op::kAtomic && fetched_ != started_ * (started_ - 1) / 2) ++damaged_;
    return true;
  }

 private:
  Request Start() {
    ++started_;
    if (plan_.op == Op::kAtomic) {
      return plan_.size == 4 ? server_.Atomic32(key_, 0, AtomicOp::kAdd, 1)
                             : server_.Atomic64(key_, 0, AtomicOp::kAdd, 1);
    }
    const MutableBytes buffer = slots_.buffer(next_);
    if (plan_.verify) {
      patterns_[next_] = plan_.op == Op::kGet ? next_ : started_;
      FillWithPattern(buffer, plan_.op == Op::kGet ? ~next_ : started_, plan_.memory);
    }
    return plan_.op == Op::kPut ? server_.Put(key_, slots_.offset(next_), buffer)
                                : server_.Get(key_, slots_.offset(next_), buffer);
  }

  bool Reap(Request& request, std::size_t slot) {
    while (plan_.poll && !request.done()) worker_.Progress();
    const Completion done = request.Wait();
    fetched_ += done.fetched;
    if (!done.ok()) return Fail(done.status);
    return !plan_.verify || plan_.op == Op::kAtomic || Verify(slot);
  }

  [[gnu::noinline]] bool Verify(std::size_t slot) {
    const MutableBytes buffer = slots_.buffer(slot);
    if (plan_.op == Op::kPut) {
      FillWithPattern(buffer, ~patterns_[slot], plan_.memory);
      const Completion done = server_.Get(key_, slots_.offset(slot), buffer).Wait();
      if (!done.ok()) return Fail(done.status);
    }
    if (!HasPattern(buffer, patterns_[slot], plan_.memory)) ++damaged_;
    return true;
  }

  [[gnu::cold]] bool Fail(const Status& status) {
    failure_ = status;
    return false;
  }

  Worker& worker_;
  Endpoint& server_;
  const RemoteKey key_;
  const Plan& plan_;
  Slots slots_;
  std::vector<std::uint64_t> patterns_;
  std::size_t next_ = 0;
  std::uint64_t started_ = 0;
  std::uint64_t fetched_ = 0;
  std::uint64_t damaged_ = 0;
  Status failure_;
};

}  // namespace towline::cli
