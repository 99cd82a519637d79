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
  bool available() const;
  bool has_work() const;
  bool CanExecute(const core::Work&) override { return available(); }
  void Commit() override;
  void Reclaim(const core::WorkToken& token) override;

  Initiator& operator[](std::size_t index) { return *all_[index]; }
  // As Initiator's.
  void Close();
  void OnCompletion(const ibv_wc& completion);
  // As ib::Lane::ResumeRdma.
  bool Resume();

 private:
  ib::RdmaQueue& current() { return all_[turn_]->rdma(); }
  void NextTurn();

  RcTransport& transport_;
  RcLane& lane_;
  std::vector<std::unique_ptr<Initiator>> all_;  // Empty before the first work.
  std::size_t turn_ = 0;
  std::size_t bytes_in_turn_ = 0;
};

}  // namespace towline::rc
