#include "core/protocol/access.h"

#include <bit>

#include "core/protocol/regions.h"

namespace towline::core {

bool Access::Advance() {
  for (; work_.size == 0 && !more_.empty(); more_ = more_.subspan(1)) {
    work_.offset = more_.front().offset;
    work_.local = more_.front().buffer.data();
    work_.size = more_.front().buffer.size();
  }
  if (gpu_ != nullptr) work_.gpu = gpu_->GpuOf(work_.local) == nullptr ? nullptr : gpu_;
  return work_.size != 0;
}

void Access::RegisterGpuMemory(Registrar& port) {
  const auto add = [&](MutableBytes buffer) {
    Gpu* const gpu = gpu_->GpuOf(buffer.data());
    Registration registration =
        gpu == nullptr ? Registration() : port.RegisterForWork(buffer, *gpu);
    if (registration) registrations_.push_back(std::move(registration));
  };
  add({work_.local, work_.size});
  for (const Piece& piece : more_) add(piece.buffer);
}

void Access::BecomeFence() {
  work_ = {.kind = Work::Kind::kFence, .size = 1};
  more_ = {};
  gpu_ = nullptr;
  posted_ = done_ = 0;
}

void Access::Withdraw() {
  AccessQueue* queue = std::exchange(queue_, nullptr);
  Unlink();
  const bool served = queue != nullptr && queue->backend_ != nullptr;
  if (served && done_ != posted_) queue->backend_->Reclaim(*this);
  registrations_.clear();
  if (served && emulated_) queue->Pump();
}

void Access::Finish(const Status& status, std::uint64_t fetched) {
  Withdraw();
  OnFinished(status, fetched);
}

void Access::OnWorkDone(const Status& status, std::size_t size, std::uint64_t fetched) {
  done_ += size;
  if (!status.ok()) {
    // A wrong guess changes nothing, but another piece may have.
    return Finish(emulated_ || posted_ == size ? status : status.WithDelivery(Delivery::kUnknown),
                  0);
  }
  if (emulated_) return OnGuessed(fetched);
  if (done_ == posted_ && work_.size == 0) Finish({}, fetched);
}

unsigned Access::Shift() const {
  const bool high = (work_.offset % 8 != 0) == (std::endian::native == std::endian::little);
  return work_.size == 4 && high ? 32 : 0;
}

std::uint64_t Access::Field(std::uint64_t word) const {
  return work_.size == 4 ? (word >> Shift()) & UINT32_MAX : word;
}

Work Access::NextGuess() const {
  const std::uint64_t mask = work_.size == 4 ? std::uint64_t{UINT32_MAX} << Shift() : UINT64_MAX;
  Work swap = work_;
  swap.op = AtomicKind::kCompareSwap;
  swap.offset -= work_.offset % 8;
  swap.size = 8;
  swap.expected = guess_;
  swap.operand = (guess_ & ~mask) | ((Apply(work_, Field(guess_)) << Shift()) & mask);
  return swap;
}

void Access::OnGuessed(std::uint64_t word) {
  const bool swapped = std::exchange(guess_, word) == word;
  if (swapped || NextGuess().operand == word) return Finish({}, Field(word));
  queue_->Pump();
}

void AccessQueue::Start(Access& access) {
  if (!access.Advance()) return access.OnFinished({}, 0);
  const Work& work = access.work_;
  const bool device_has_it =
      work.size == 8 && (work.op == AtomicKind::kAdd || work.op == AtomicKind::kCompareSwap);
  access.emulated_ =
      work.kind == Work::Kind::kAtomic && atomics_ == Atomics::kOfADevice && !device_has_it;
  access.queue_ = this;
  const bool first = waiting_.empty();
  waiting_.PushBack(access);
  if (first) Pump();
}

void AccessQueue::Pump() {
  if (waiting_.empty() || backend_ == nullptr) return;
  while (Access* access = waiting_.front()) {
    // An emulated atomic holds up the rest, or a burst of them would spoil each other's guesses.
    if (access->emulated_ && access->done_ != access->posted_) break;
    Work& work = access->work_;
    if (!backend_->CanExecute(work)) [[unlikely]] {
      backend_->Commit();
      access->Finish(Status(Code::kUnavailable, "no lane reaches the NIC that must execute it")
                         .WithDelivery(Delivery::kNotDelivered),
                     0);
      continue;
    }
    if (access->emulated_) {
      access->posted_ += backend_->Post(access->NextGuess(), *access);
      break;
    }
    const std::size_t taken = backend_->Post(work, *access);
    if (taken == 0) break;
    if (work.kind == Work::Kind::kFence) {
      backend_->Commit();
      access->Finish({}, 0);
      continue;
    }
    access->posted_ += taken;
    work.Skip(taken);
    if (!access->Advance()) posted_.PushBack(*access);
  }
  backend_->Commit();
}

void AccessQueue::FailAll(const Status& cause) {
  backend_ = nullptr;
  posted_.Prepend(waiting_);
  while (Access* access = posted_.front()) {
    access->Finish(cause.WithDelivery(access->delivery()), 0);
  }
}

}  // namespace towline::core
