#pragma once

#include <memory>
#include <vector>

#include "transport/ib_rc/initiator.h"

namespace towline::rc {

// All of a lane's initiators, which take its RDMA work in turn. There is one unless a setting asks
// for more: a bonded port or a fabric with many paths chooses a path for each queue pair.
class Initiators final : public core::RemoteAccess {
 public:
  Initiators(RcTransport& transport, RcLane& lane) : transport_(transport), lane_(lane) {}

  std::size_t Post(const core::Work& work, core::WorkToken& token) override;
  // Whether it can read any kind of window.
  bool available() const { return can_do_rdma() && can_request(); }
  // Served reads do not count: they also wait while the peer computes.
  bool has_work() const;
  bool CanExecute(const core::Work& work) override {
    return IsServed(work) ? can_request() : can_do_rdma();
  }
  void Commit() override;
  void Reclaim(const core::WorkToken& token) override;

  Initiator& operator[](std::size_t index) {
    return index == kRequesterIndex ? *requester_ : *all_[index];
  }
  // As Initiator's.
  void Close();
  void OnCompletion(const ibv_wc& completion);
  void OnServerStopped(std::uint32_t serial);
  // As ib::Lane::ResumeRdma.
  bool Resume();

 private:
  ib::RdmaQueue& current() { return all_[turn_]->rdma(); }
  void NextTurn();
  bool can_do_rdma() const;
  bool can_request() const { return requester_ == nullptr || requester_->available(); }
  std::size_t Request(const core::Work& work, core::WorkToken& token);
  void ForEach(const auto& visit) {
    for (const auto& initiator : all_) visit(*initiator);
    if (requester_ != nullptr) visit(*requester_);
  }

  RcTransport& transport_;
  RcLane& lane_;
  std::vector<std::unique_ptr<Initiator>> all_;  // Empty before the first work.
  std::unique_ptr<Initiator> requester_;         // From the first served read.
  std::size_t turn_ = 0;
  std::size_t bytes_in_turn_ = 0;
};

}  // namespace towline::rc
