#pragma once

#include <cstdint>

#include "transport/ib_dc/send_queue.h"

namespace towline::dc {

// One DC connection: numbered packets, and the credit for them.
class DcLane final : public ib::Lane {
 public:
  DcLane(DcTransport& transport, ib::ConnectionId id);

  Device device() override { return {&queue_.rdma(), &transport_.adapter().memory(), kLeastRead}; }
  bool PrefersWindow(Bytes run) override {
    return transport_.adapter().memory().PrefersWindow(run, choice_);
  }
  SendQueue& send_queue() { return queue_; }
  // Whether room in the send queue would let it do more.
  bool has_more() const { return has_unwritten() || closed(); }

  // May make upcalls.
  void OnPacket(const PacketHeader& header, MutableBytes data);
  // For one that arrived after `earliest`.
  void OnCreditUpdate(const CreditUpdate& update, core::Instant earliest, core::Instant now);

 private:
  MutableBytes NewPacket(std::size_t least, std::size_t most) override;
  void Commit() override;
  void OnOpened() override;
  void OnPeerAlive() override { queue_.OnPeerAlive(); }
  bool ResumeRdma() override;
  void SendCreditAndAcks() override;
  void OnClosed() override;
  bool has_work_in_flight() const override { return queue_.has_unconfirmed_packets(); }
  bool awaits_answer() const override { return queue_.awaits_answer(); }
  bool Drain() override;
  void OnHalt() override;

  std::size_t packet_capacity() const { return peer().terms.mtu_bytes() - PacketHeader::kBytes; }
  void AskForCredit();
  void SendCreditUpdates();
  bool SendCreditUpdate(CreditUpdate update);

  DcTransport& transport_;
  SendQueue queue_{transport_, *this};
  LeasedCredit credit_;
  CreditGrant grant_{transport_.credit_pool(), *this};
  ib::CopyOrRegister choice_;
  core::Timer ask_timer_;
  std::uint8_t asks_ = 0;  // Since a packet last left.
  bool owes_request_ = false;
};

}  // namespace towline::dc
