#pragma once

#include "core/base/timer.h"
#include "transport/ib_ud/engine/connection.h"
#include "transport/ib_ud/send_backoff.h"
#include "transport/ib_ud/ud_transport.h"

namespace towline::ud {

// Joins one Connection of the engine to the core above, and to the transport's queue pair below.
class UdLane final : public ib::Lane {
 public:
  UdLane(UdTransport& transport, ib::ConnectionId id);

  // May make upcalls. Returns false if the packet was of no use.
  bool OnPacket(const Header& header, MutableBytes payload, core::Instant now);
  void OnSendFault(const ibv_wc& completion);

 private:
  MutableBytes NewPacket(std::size_t least, std::size_t most) override;
  void Commit() override;
  void OnOpened() override { connection_.Open(peer().id); }
  void SendCreditAndAcks() override;
  void OnClosed() override;
  void ExtendTail(std::vector<std::byte>& tail) override;
  bool has_work_in_flight() const override { return transport_.datagrams().has_signalled_sends(); }
  bool awaits_answer() const override { return !connection_.outbound().idle(); }
  bool Drain() override { return broken() || connection_.outbound().idle(); }
  void OnHalt() override { timer_.Stop(); }

  core::Instant Now() const { return transport_.runtime().clock->Now(); }
  bool TransmitPackets();
  void Transmit(const Packet& packet);
  void ArmTimer();
  void OnTimer();

  UdTransport& transport_;
  Connection connection_;
  core::Timer timer_;
  core::Instant timer_due_ = core::kNever;
  SendBackoff backoff_;
};

}  // namespace towline::ud
