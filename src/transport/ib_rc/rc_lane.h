#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "transport/ib_rc/cm_resolver.h"
#include "transport/ib_rc/initiators.h"
#include "transport/ib_rc/read_server.h"

namespace towline::rc {

// One RC connection. Its frames are copied into packets, which are sends on a queue pair of their
// own, so the device never holds an application's buffer for them. RDMA work has its Initiators.
//
// A rendezvous uses both. The sender opens its buffer (ib::Memory) and names it in a frame. The
// receiver's core posts a get to device().access, and an ib::RdmaQueue adds RDMA reads to an
// Initiator. They complete through OnWorkCompleted, and a frame then tells the sender.
// served_reads.h has the same for regions that can have no memory window.
class RcLane final : public ib::Lane {
 public:
  RcLane(RcTransport& transport, ib::ConnectionId id);
  ~RcLane() override;

  // Asks that listener for its contact over rdma_cm, and then connects.
  Status Resolve(const ip::SocketAddress& listener);

  Device device() override {
    return {&initiators_, &transport_.adapter().memory(),
            initiators_.available() ? kLeastRead : SIZE_MAX};
  }
  bool PrefersWindow(Bytes run) override {
    return transport_.adapter().memory().PrefersWindow(run, choice_);
  }
  core::Registrar* ReadServerFor(Bytes run) override {
    const bool serves = transport_.adapter().memory().HasRegionWithoutWindows(run);
    return serves ? &transport_.served_windows() : nullptr;
  }
  ib::ReceiveQueue& receives() const { return *receives_; }
  std::string peer_name() const override { return url_.empty() ? Lane::peer_name() : url_; }

  // From the control thread.
  void Adopt(PacketQueuePair packets, std::shared_ptr<Targets> targets);
  void OnAttached(std::uint8_t index, const Status& status, Attachment initiator);
  void Serve(Attachment server);

  // For its ReadServer.
  void OnServerStopped(std::uint64_t serial);

  // From the device. The first two may make upcalls.
  void OnPacket(const ibv_wc& completion);
  void OnWorkCompleted(const ibv_wc& completion);
  void OnDrained();

  // Has an empty write posted, which the peer's device acknowledges by itself. So a process that is
  // stopped shows life, and one that has died is noticed sooner than by a keepalive.
  void Probe();
  // Every quarter of the peer timeout.
  void OnProbeTimer();

 private:
  // A queue pair that is destroyed takes the shared receives that it holds with it. So it is put in
  // error first, and kept until a last work request, the marker, has been flushed.
  enum class Teardown : std::uint8_t { kNotBegun, kOwesMarker, kAwaitsMarker, kTimedOut };

  MutableBytes NewPacket(std::size_t least, std::size_t most) override;
  void Commit() override;
  void OnOpened() override { peer_is_connected_ = events_ != nullptr; }
  void OnPeerSilent(const Status& cause) override;
  bool ResumeRdma() override;
  void SendCreditAndAcks() override;
  void OnClosed() override;
  bool has_work_in_flight() const override {
    return teardown_ == Teardown::kNotBegun && completed_ != posted_;
  }
  bool awaits_answer() const override {
    return initiators_.has_work() || (server_ != nullptr && server_->is_answering());
  }
  bool Drain() override;
  void OnHalt() override;

  bool HasRoom();
  ibv_send_wr& Add(ibv_wr_opcode opcode, const ibv_sge& data, unsigned flags);
  void AddSend(const ibv_sge& data, unsigned flags);
  bool PostProbe();
  void RetireUpTo(std::uint64_t work);
  void OnPacketFailed(std::string_view what, const ibv_wc& completion);
  void OnEmptyPacket(std::uint32_t immediate);
  void EndRdma();

  RcTransport& transport_;
  ib::ReceiveQueue* receives_ = &transport_.queues().receives;
  std::unique_ptr<ib::ReceiveQueue> own_receives_;
  ib::ReceiveBudget own_budget_{.ungranted = INT_MAX,
                                .unassigned = static_cast<int>(transport_.own_receives())};
  ib::RcQueuePair packets_;
  std::size_t max_packet_ = 0;
  ib::PacketCredit credit_;
  ib::PacketWindow window_;
  ib::PostedSlots slots_;
  // Ids of the work requests on packets_, which count them.
  std::uint64_t posted_ = 0;
  std::uint64_t signalled_ = 0;
  std::uint64_t completed_ = 0;
  ib::PacketNumber next_at_last_probe_ = ib::kFirstPacket;
  std::uint8_t given_back_ = 0;  // Credit that the peer has yet to hear of.
  bool wants_completion_ = false;
  bool owes_probe_ = false;
  // A caller connects its queue pairs only once it has our reply, and until then answers no probe.
  bool peer_is_connected_ = false;
  bool flushed_ = false;  // The device has flushed work, and no completion has told why.
  bool drained_ = false;
  Teardown teardown_ = Teardown::kNotBegun;
  core::Timer teardown_timer_;

  Initiators initiators_{transport_, *this};
  std::shared_ptr<Targets> targets_;
  std::unique_ptr<ReadServer> server_;
  std::uint32_t stop_notice_ = 0;  // That the peer has yet to get, as immediate data.
  ib::CopyOrRegister choice_;
  std::string url_;  // If it was dialled as rc://host:port.
  std::unique_ptr<CmResolver> resolver_;
};

}  // namespace towline::rc
