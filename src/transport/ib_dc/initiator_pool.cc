#include "transport/ib_dc/initiator_pool.h"

#include <algorithm>
#include <chrono>

namespace towline::dc {
namespace {

// Short, since a worker that computes holds a target for that long. It doubles for a worker that is
// merely slow, which could otherwise lose every attachment before it has used it.
constexpr Duration kFirstGrace = std::chrono::milliseconds(10);
constexpr std::uint8_t kMostDoublings = 8;

}  // namespace

InitiatorPool::InitiatorPool(LockedCompletions& completions, std::span<Initiator> initiators,
                             BackEnd& back_end)
    : completions_(completions),
      back_end_(back_end),
      attaches_(!back_end.shares_target()),
      initiators_(initiators) {
  for (std::size_t index = 0; Initiator & initiator : initiators_) {
    initiator.posted = initiator.done = FirstWorkId(index++);
    if (!attaches_) initiator.lock.GrantAt(initiator.posted);
    Return(initiator);
  }
}

bool InitiatorPool::OverQuota(const Initiator& initiator) const {
  return initiator.spent >= kQuota && (!waiting_.empty() || initiator.lock.wanted());
}

bool InitiatorPool::Begin(Borrower& borrower) {
  while (borrower.initiator_ != nullptr || Borrow(borrower)) {
    Initiator& initiator = *borrower.initiator_;
    if (!OverQuota(initiator) && initiator.lock.TryLock(initiator.posted)) [[likely]] {
      adding_ = &initiator;
      return true;
    }
    if (!initiator.drained() || initiator.failed) break;
    TakeBack(initiator);
  }
  return false;
}

[[gnu::noinline]] bool InitiatorPool::Borrow(Borrower& borrower) {
  if (Initiator* initiator = idle_.PopFront()) {
    initiator->user = &borrower;
    borrower.initiator_ = initiator;
    return true;
  }
  if (!attaches_) {
    if (!waiting_.Linked(borrower)) waiting_.PushBack(borrower);
  } else if (!std::exchange(borrower.attaching_, true)) {
    back_end_.Attach(borrower.lane_.id(), borrower.lane_.peer(),
                     kFirstGrace * (1 << borrower.unused_attachments_));
  }
  return false;
}

void InitiatorPool::PostChain() {
  if (adding_->refused) [[unlikely]] {
    return chain_.Clear();
  }
  // Only a completion shows that the initiator is free again.
  chain_.back().send_flags |= IBV_SEND_SIGNALED;
  Borrower& user = *adding_->user;
  if (const int error = back_end_.Post(adding_->index(), chain_, user.lane_.peer(),
                                       user.region_target_)) [[unlikely]] {
    adding_->refused = true;
    user.lane_.Break({Code::kDevice, "cannot post work", error});
  }
}

void InitiatorPool::End() {
  if (!chain_.empty()) PostChain();
  adding_->lock.Unlock(adding_->posted);
  adding_ = nullptr;
}

void InitiatorPool::Yield(Borrower& borrower) {
  Initiator* initiator = borrower.initiator_;
  if (initiator == nullptr || !initiator->drained() || initiator->failed) return;
  if (!attaches_ || initiator->lock.wanted()) TakeBack(*initiator);
}

void InitiatorPool::Withdraw(Borrower& borrower) {
  waiting_.Remove(borrower);
  if (std::exchange(borrower.attaching_, false)) back_end_.Detach(borrower.lane_.id());
  Initiator* initiator = borrower.initiator_;
  if (initiator == nullptr) return;
  // One that has failed has stopped by itself.
  if (initiator->refused || (!initiator->failed && !initiator->drained())) Reset(*initiator);
  TakeBack(*initiator);
}

[[gnu::noinline]] void InitiatorPool::TakeBack(Initiator& initiator) {
  Borrower& user = *std::exchange(initiator.user, nullptr);
  user.initiator_ = nullptr;
  user.unused_attachments_ =
      std::exchange(initiator.spent, 0) != 0
          ? 0
          : std::min<std::uint8_t>(user.unused_attachments_ + 1, kMostDoublings);
  if (attaches_) back_end_.Detach(user.lane_.id());
  if (!initiator.failed) Return(initiator);
}

[[gnu::noinline]] void InitiatorPool::Reset(Initiator& initiator) {
  // If the lock is revoked, the control thread has seen the last of the work complete.
  if (initiator.lock.TryLock(initiator.posted)) {
    back_end_.Reset(initiator.index());
    initiator.lock.Unlock(initiator.posted);
    completions_.PollAll();  // So that resets cannot overrun the queue.
    PublishPolled();
  }
  initiator.done = initiator.posted;
  initiator.failed = initiator.refused = false;
}

// For the control thread, which cannot look there itself, and the worker may now compute for long.
void InitiatorPool::PublishPolled() {
  for (const ibv_wc& completion : completions_.queue().polled()) {
    if ((completion.wr_id & ib::ReceiveQueue::kIdBit) != 0) continue;
    Initiator& initiator = initiators_[InitiatorOf(completion.wr_id)];
    if (completion.wr_id > initiator.done) initiator.lock.MarkDone(completion.wr_id);
  }
}

void InitiatorPool::Return(Initiator& initiator) {
  if (attaches_) return;
  initiator.user = waiting_.PopFront();
  if (initiator.user == nullptr) return idle_.PushBack(initiator);
  initiator.user->initiator_ = &initiator;
  initiator.user->lane_.Schedule();
}

bool InitiatorPool::Await(WorkId id) {
  const Initiator& initiator = initiators_[InitiatorOf(id)];
  const auto outstanding = [&initiator](const ibv_wc& completion) {
    return completion.wr_id > initiator.done && completion.wr_id <= initiator.posted;
  };
  const bool done = completions_.Locked([&](auto& queue) { return queue.Await(id, outstanding); });
  PublishPolled();
  return done;
}

void InitiatorPool::OnCompletion(const ibv_wc& completion) {
  Initiator& initiator = initiators_[InitiatorOf(completion.wr_id)];
  if (completion.wr_id <= initiator.done) return;  // From before a reset.
  initiator.done = completion.wr_id;
  initiator.lock.MarkDone(initiator.done);
  initiator.failed |= completion.status != IBV_WC_SUCCESS;
  if (initiator.user != nullptr) initiator.user->OnCompletion(completion);
  if (initiator.failed && initiator.drained()) [[unlikely]] {
    Reset(initiator);
    Return(initiator);
  }
}

// All completions of its last user have been dealt with.
void InitiatorPool::OnAttached(Borrower* borrower, WorkId first) {
  Initiator& initiator = initiators_[InitiatorOf(first)];
  if (initiator.user != nullptr) TakeBack(initiator);
  initiator.posted = initiator.done = first;
  initiator.failed = false;
  if (borrower == nullptr || !std::exchange(borrower->attaching_, false)) return;
  initiator.user = borrower;
  borrower->initiator_ = &initiator;
  borrower->lane_.Schedule();
}

void InitiatorPool::Halt() {
  chain_.Clear();
  adding_ = nullptr;
  for (Initiator& initiator : initiators_) {
    if (!initiator.drained()) back_end_.Reset(initiator.index());
    initiator.done = initiator.posted;
    initiator.failed = initiator.refused = false;
  }
}

}  // namespace towline::dc
