#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/lane/scheduler.h"
#include "transport/ib_common/connector.h"
#include "transport/ib_common/stall_detector.h"
#include "transport/stream/packet_lane.h"

namespace towline::ib {

struct AwaitsBuffers;

// The base of RC, UD and DC lanes: how one opens, fails and lingers. A derived class moves packets.
//
//   kConnecting -> kOpen -> kDisconnecting -> kEnded
//
// A lane that has been closed stays open until what it has yet to send fits in a kDisconnect, and
// ends when that is answered. So it lingers for as long as the peer shows life, however long the
// peer computes. It ends at once if the peer has gone, or if packets no longer reach it.
class Lane : public stream::PacketLane<Lane>,
             public core::Scheduled,
             public core::ListLink<Transport>,
             public core::ListLink<AwaitsBuffers>,
             public core::ListLink<StallDetector>,
             public core::ListLink<DatagramQueue> {
 public:
  Lane(Transport& transport, ConnectionId id);
  ~Lane() override = default;

  std::string_view transport() const final;
  std::string peer_name() const override { return peer_.address.port.ToString(); }
  void WatchForStalls() final { output_starts_ticks_ = true; }
  core::Link link() const final;
  bool LeadsTo(const core::Contact& contact) const final;
  Traffic traffic() const final { return {bytes_sent_, bytes_received_}; }

  ConnectionId id() const { return id_; }
  const Peer& peer() const { return peer_; }
  bool opened() const { return peer_.id != 0; }

  // None of the next four makes upcalls. Schedule has Service called before the worker next sleeps.
  inline void Schedule();
  void Connect(const Destination& to, Divertible divertible = Divertible::kNo);
  // The next Service reports it. Packets can still leave, so that the peer learns the cause.
  void Fail(const Status& cause);
  // The same, but nothing more can reach the peer.
  void Break(const Status& cause);

  // For the StallDetector: packets or RDMA work are being posted, and the device has completed
  // some.
  inline void NoteOutput();
  void NoteAnswer() { detector_.OnAnswer(); }
  // Returns whether it needs another.
  bool OnStallTick();

  // Events from the control thread. Only the first makes upcalls.
  void Open(Peer peer, TransportControl::Handover handover);
  void Reroute(Path path);
  void Renumber(std::uint32_t datagram_qp) { peer_.terms.qp = datagram_qp; }
  void OnPeerDisconnected(std::uint64_t offset, Bytes tail);
  void OnDisconnectAnswered();
  void OnPeerGone(const Status& cause);
  // Its control thread has not answered for the peer timeout.
  virtual void OnPeerSilent(const Status& cause) { OnPeerGone(cause); }
  // It has answered Connector::CheckPeer.
  virtual void OnPeerAlive() {}

  // For the Transport. Service returns whether anything happened.
  bool Service();
  // Whether a worker that is being destroyed should wait for it.
  bool lingering() const { return !broken_ && (stage_ != Stage::kEnded || has_work_in_flight()); }
  // As Transport::OnHalt.
  void Halt();

 protected:
  // As Device::least_read. Each piece takes a work request, which costs more than copying this
  // much.
  static constexpr std::size_t kLeastRead = 1024;

  // Whether it takes more of the stream.
  bool up() const { return stage_ == Stage::kOpen && !broken_; }
  bool broken() const { return broken_; }

  // Hands up the next bytes of the peer's stream. It may overwrite the kMaxPreamble before them.
  void Deliver(MutableBytes bytes) {
    bytes_received_ += bytes.size();
    NoteAnswer();
    if (has_output() || peer_tail_ != nullptr) Schedule();
    if (closed() || failure_.code() == Code::kProtocol) return;
    if (const Status read = Read(bytes); !read.ok()) [[unlikely]] {
      Fail(read);
    }
  }

 private:
  friend PacketLane;
  friend StreamLane;

  enum class Stage : std::uint8_t { kConnecting, kOpen, kDisconnecting, kEnded };

  // The end of the peer's stream, from its kDisconnect.
  struct Tail {
    std::uint64_t offset;
    std::vector<std::byte> bytes;  // After room for the reader.
  };

  // As PacketLane's AddPacket and Commit.
  virtual MutableBytes NewPacket(std::size_t least, std::size_t most) = 0;
  virtual void Commit() = 0;
  virtual void OnOpened() {}
  // In each Service while it is open: posts again the RDMA work that a stopped queue pair has left.
  // It may make upcalls. Returns whether the core waits to post more.
  virtual bool ResumeRdma() { return false; }
  // In each Service once it has opened: sends credit, acknowledgements and repeats.
  virtual void SendCreditAndAcks() = 0;
  // Once this returns, neither our RDMA work nor the peer's touches the application's memory (G2).
  virtual void OnClosed() = 0;
  // May put bytes that were sent, but may have been lost, in front of those of a kDisconnect.
  virtual void ExtendTail(std::vector<std::byte>& /*tail*/) {}
  // Whether our device has yet to send, or to see acknowledged, what was posted.
  virtual bool has_work_in_flight() const = 0;
  // Whether anything is under way that only an answer from the peer's side can end.
  virtual bool awaits_answer() const = 0;
  // In each Service once it has opened, closed and ended. Returns true once it may be deleted.
  virtual bool Drain() = 0;
  // Stops its timers and its queue pairs.
  virtual void OnHalt() = 0;

  MutableBytes AddPacket(std::size_t least, std::size_t most) {
    const MutableBytes packet = NewPacket(least, most);
    bytes_sent_ += packet.size();
    NoteOutput();
    return packet;
  }
  void Close() final;
  core::LinkState link_state() const;
  void ReadPeerTail();
  void Linger();

  Transport& transport_;
  const ConnectionId id_;
  Stage stage_ = Stage::kConnecting;
  bool broken_ = false;
  bool output_starts_ticks_ = false;  // It is watched, and gets no ticks just now.
  bool silent_ = false;
  core::LinkState reported_state_ = core::LinkState::kSound;
  StallDetector detector_;
  std::uint64_t bytes_sent_ = 0;
  std::uint64_t bytes_received_ = 0;
  std::unique_ptr<Tail> peer_tail_;  // Until the bytes before it have come.
  Status failure_;
  Peer peer_;
};

}  // namespace towline::ib
