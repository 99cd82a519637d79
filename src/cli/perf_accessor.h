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

  // First waits for the one a window ago.
  Status Start() {
    if (Status status = Reap(next_); !status.ok()) return status;
    const MutableBytes buffer = slots_.buffer(next_);
    if (plan_.verify) {
      patterns_[next_] = plan_.op == Op::kGet ? next_ : started_;
      FillWithPattern(buffer, plan_.op == Op::kGet ? ~next_ : started_);
    }
    Request& request = slots_.request(next_);
    if (plan_.op == Op::kAtomic) {
      request = plan_.size == 4 ? server_.Atomic32(key_, 0, AtomicOp::kAdd, 1)
                                : server_.Atomic64(key_, 0, AtomicOp::kAdd, 1);
    } else {
      request = plan_.op == Op::kPut ? server_.Put(key_, slots_.offset(next_), buffer)
                                     : server_.Get(key_, slots_.offset(next_), buffer);
    }
    next_ = slots_.After(next_);
    ++started_;
    return {};
  }

  Status Drain() {
    for (std::size_t slot = 0; slot < slots_.window(); ++slot) {
      if (Status status = Reap(slot); !status.ok()) return status;
      slots_.request(slot) = {};
    }
    // Each add has fetched another of the counter's values.
    if (plan_.op == Op::kAtomic && fetched_ != started_ * (started_ - 1) / 2) ++damaged_;
    return {};
  }

 private:
  Status Reap(std::size_t slot) {
    Request& request = slots_.request(slot);
    if (!request) return {};
    while (plan_.poll && !request.done()) worker_.Progress();
    Completion done = request.Wait();
    fetched_ += done.fetched;
    if (!done.ok() || !plan_.verify || plan_.op == Op::kAtomic) return done.status;
    const MutableBytes buffer = slots_.buffer(slot);
    if (plan_.op == Op::kPut) {
      FillWithPattern(buffer, ~patterns_[slot]);
      done = server_.Get(key_, slots_.offset(slot), buffer).Wait();
    }
    if (!HasPattern(buffer, patterns_[slot])) ++damaged_;
    return done.status;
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
};

}  // namespace towline::cli
