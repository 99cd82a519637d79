#pragma once

#include <cstdint>
#include <span>

#include "core/base/intrusive_list.h"
#include "transport/ib_common/transport.h"
#include "transport/ib_dc/back_end.h"
#include "transport/ib_dc/initiator_lock.h"
#include "transport/ib_dc/locked_completions.h"

namespace towline::dc {

// Work requests in one initiator at a time.
inline constexpr std::uint32_t kInitiatorDepth = 120;

class Borrower;

// The state of one send queue of the pool. The control thread uses only its lock.
struct Initiator : core::ListLink<Initiator> {
  std::size_t index() const { return InitiatorOf(posted); }
  bool drained() const { return done == posted; }

  InitiatorLock lock;
  Borrower* user = nullptr;
  WorkId posted = 0;
  WorkId done = 0;
  std::size_t spent = 0;  // Of its user's quota.
  bool failed = false;    // It is in error, and is reset once it has drained.
  bool refused = false;   // A post failed, so a later completion would vouch for work never done.
};

// A lane's place in the pool. When it is lent an initiator, the lane is scheduled, and must then
// add work or Yield.
class Borrower : public core::ListLink<Borrower> {
 protected:
  explicit Borrower(ib::Lane& lane) : lane_(lane) {}
  ~Borrower() = default;

  ib::Lane& lane_;
  std::uint32_t region_target_ = 0;  // As for BackEnd::Post.

 private:
  friend class InitiatorPool;

  // It stands for all work before it. After a failure it must Withdraw.
  virtual void OnCompletion(const ibv_wc& completion) = 0;

  Initiator* initiator_ = nullptr;
  bool attaching_ = false;
  std::uint8_t unused_attachments_ = 0;  // In a row.
};

// Lends initiators, each to one borrower at a time, so that a peer that is slow or dead holds up
// nobody else's work. A borrower keeps its own until all its work has completed, which keeps its
// order. While others wait it may add only a quota, and then goes to the back of the queue.
//
// With a back end that attaches, that queue is the back end's, and an idle initiator stays with
// its borrower until it is wanted elsewhere.
class InitiatorPool {
 public:
  InitiatorPool(LockedCompletions& completions, std::span<Initiator> initiators, BackEnd& back_end);

  // Whether it may add two work requests now. If not, an initiator or a completion will come. In
  // either case Post must come before any other call.
  bool Admit(Borrower& borrower) {
    // The control thread may exhaust the quota at any moment. Only work that has been added would
    // bring the borrower back then, so the first is judged just once, by Begin.
    return (adding_ == nullptr ? Begin(borrower) : !OverQuota(*adding_)) &&
           adding_->posted - adding_->done < kInitiatorDepth - 1;
  }
  [[gnu::always_inline]] ibv_send_wr& Add(ibv_wr_opcode opcode, const ibv_sge& data,
                                          unsigned flags) {
    if (chain_.full()) PostChain();
    adding_->spent += std::max<std::size_t>(data.length, kLeastCost);
    return chain_.Add(++adding_->posted, opcode, data, flags);
  }
  void Post() {
    if (adding_ != nullptr) End();
  }
  // It has added all that it can for now.
  void Yield(Borrower& borrower);
  // Stops its work at once, and takes it out of every queue.
  void Withdraw(Borrower& borrower);
  // As CompletionQueue::Await.
  bool Await(WorkId id);

  // For the transport. `borrower` is null if it is gone.
  void OnCompletion(const ibv_wc& completion);
  void OnAttached(Borrower* borrower, WorkId first);
  // Once the control thread has stopped: stops all work. Neither it nor a later Withdraw needs
  // memory.
  void Halt();

 private:
  // In bytes, of which small work counts for more than it has.
  static constexpr std::size_t kQuota = std::size_t{1} << 20;
  static constexpr std::size_t kLeastCost = 4096;

  bool OverQuota(const Initiator& initiator) const;
  bool Begin(Borrower& borrower);
  void PostChain();
  void End();
  bool Borrow(Borrower& borrower);
  void TakeBack(Initiator& initiator);
  void Reset(Initiator& initiator);
  void Return(Initiator& initiator);
  void PublishPolled();

  LockedCompletions& completions_;
  BackEnd& back_end_;
  const bool attaches_;
  const std::span<Initiator> initiators_;
  core::IntrusiveList<Initiator, Initiator> idle_;
  core::IntrusiveList<Borrower, Borrower> waiting_;
  Initiator* adding_ = nullptr;  // Between Admit and Post.
  ib::WorkChain chain_;
};

}  // namespace towline::dc
