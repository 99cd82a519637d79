#include "transport/ib_rc/initiators.h"

#include <algorithm>

#include "transport/ib_rc/rc_lane.h"

namespace towline::rc {
namespace {

// Small work stays together, so that it shares doorbells.
constexpr std::size_t kBytesPerTurn = std::size_t{64} << 10;

}  // namespace

std::size_t Initiators::Post(const core::Work& work, core::WorkToken& token) {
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

// All initiators build their work in one chain.
void Initiators::NextTurn() {
  Commit();
  turn_ = (turn_ + 1) % all_.size();
  bytes_in_turn_ = 0;
}

bool Initiators::available() const {
  return all_.empty() || std::ranges::any_of(all_, &Initiator::available);
}

bool Initiators::has_work() const {
  return std::ranges::any_of(all_, [](const auto& one) { return one->rdma().has_work(); });
}

void Initiators::Commit() {
  if (!all_.empty()) current().Commit();
}

void Initiators::Reclaim(const core::WorkToken& token) {
  for (const auto& initiator : all_) initiator->rdma().Reclaim(token);
}

void Initiators::Close() {
  for (const auto& initiator : all_) initiator->Close();
}

void Initiators::OnCompletion(const ibv_wc& completion) {
  const auto found = std::ranges::find(all_, completion.qp_num, &Initiator::number);
  if (found != all_.end()) (*found)->OnCompletion(completion);
}

bool Initiators::Resume() {
  bool core_waits = false;
  for (const auto& initiator : all_) {
    if (!initiator->rdma().Resume()) transport_.AwaitBuffers(lane_);
    core_waits |= initiator->rdma().TakeCoreWaits();
  }
  return core_waits;
}

}  // namespace towline::rc
