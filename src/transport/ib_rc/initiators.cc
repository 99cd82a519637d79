#include "transport/ib_rc/initiators.h"

#include <algorithm>

#include "transport/ib_rc/rc_lane.h"

namespace towline::rc {
namespace {

// Small work stays together, so that it shares doorbells.
constexpr std::size_t kBytesPerTurn = std::size_t{64} << 10;

}  // namespace

std::size_t Initiators::Post(const core::Work& work, core::WorkToken& token) {
  if (IsServed(work)) return Request(work, token);
  while (std::ssize(all_) < transport_.runtime().settings.rc_queue_pairs) {
    all_.push_back(std::make_unique<Initiator>(transport_, lane_, all_.size()));
  }
  if (work.kind == core::Work::Kind::kFence) {
    const auto is_fenced = [&](const auto& initiator) {
      return !initiator->used() || initiator->rdma().Post(work, token) != 0;
    };
    return std::ranges::all_of(all_, is_fenced) ? work.size : 0;
  }
  if (bytes_in_turn_ >= kBytesPerTurn) NextTurn();
  for (std::size_t left = all_.size(); left != 0; --left, NextTurn()) {
    const std::size_t taken = current().Post(work, token);
    bytes_in_turn_ += taken;
    if (taken != 0) return taken;
  }
  return 0;
}

// It is posted at once, since all initiators build their work in one chain.
std::size_t Initiators::Request(const core::Work& work, core::WorkToken& token) {
  Commit();
  if (requester_ == nullptr) {
    requester_ = std::make_unique<Initiator>(transport_, lane_, kRequesterIndex);
  }
  const std::size_t taken = requester_->rdma().Post(work, token);
  requester_->rdma().Commit();
  return taken;
}

// All initiators build their work in one chain.
void Initiators::NextTurn() {
  Commit();
  turn_ = (turn_ + 1) % all_.size();
  bytes_in_turn_ = 0;
}

bool Initiators::can_do_rdma() const {
  return all_.empty() || std::ranges::any_of(all_, &Initiator::available);
}

bool Initiators::has_work() const {
  return std::ranges::any_of(all_, [](const auto& one) { return one->rdma().has_work(); });
}

void Initiators::Commit() {
  if (!all_.empty()) current().Commit();
}

void Initiators::Reclaim(const core::WorkToken& token) {
  ForEach([&token](Initiator& initiator) { initiator.rdma().Reclaim(token); });
}

void Initiators::Close() {
  ForEach([](Initiator& initiator) { initiator.Close(); });
}

void Initiators::OnCompletion(const ibv_wc& completion) {
  const auto found = std::ranges::find(all_, completion.qp_num, &Initiator::number);
  if (found != all_.end()) return (*found)->OnCompletion(completion);
  if (requester_ != nullptr && requester_->number() == completion.qp_num) {
    requester_->OnCompletion(completion);
  }
}

void Initiators::OnServerStopped(std::uint32_t serial) {
  if (requester_ != nullptr) requester_->OnServerStopped(serial);
}

bool Initiators::Resume() {
  bool core_waits = false;
  ForEach([&](Initiator& initiator) {
    if (!initiator.rdma().Resume()) transport_.AwaitBuffers(lane_);
    core_waits |= initiator.rdma().TakeCoreWaits();
  });
  return core_waits;
}

}  // namespace towline::rc
