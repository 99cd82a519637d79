#pragma once

#include <cstdint>

#include "core/base/event_loop.h"
#include "core/base/timer.h"
#include "transport/ip/socket_address.h"
#include "transport/tcp/lane_set.h"
#include "transport/tcp/liveness.h"

namespace towline::tcp {

// One TCP connection, in clear or under TLS.
class TcpLane final : public stream::StreamLane<TcpLane>,
                      public core::Scheduled,
                      public core::ListLink<LaneSet>,
                      public core::ListLink<AwaitsTurn> {
 public:
  static Result<core::LanePtr> Dial(LaneSet& lanes, const ip::SocketAddress& peer);
  static Result<core::LanePtr> Adopt(LaneSet& lanes, core::UniqueFd socket,
                                     const ip::SocketAddress& peer);
  static Result<core::LanePtr> Attach(LaneSet& lanes, core::DetachedLane& detached);

  ~TcpLane() override = default;

  std::size_t chunk_bytes() const override { return kBytesPerTurn; }
  std::size_t ChunkBytesAt(const std::byte* source) const override;
  std::string_view transport() const override { return "tcp"; }
  std::string peer_name() const override { return peer_.ToString(); }
  core::Link link() const override { return link_; }
  bool TakeLinkWasFull() override { return std::exchange(link_was_full_, false); }
  bool AwaitsLink() const override;
  bool LeadsTo(const core::Contact& contact) const override;
  Traffic traffic() const override { return traffic_; }
  void EndHandshake() override { in_handshake_ = false; }
  bool has_deferred_input() const override { return core::ListLink<AwaitsTurn>::linked(); }
  std::unique_ptr<core::DetachedLane> Detach() override;
  bool can_encrypt() const override { return true; }
  Status Encrypt(const core::Key& key, bool dialled) override;
  bool encrypted() const override { return tls_ != nullptr && tls_->established(); }

  // For the LaneSet, while the worker polls. Both return whether anything happened.
  bool Read();
  bool Service();
  // Whether the event loop reports input. If not, only Read finds it.
  void WatchInput(bool watched);
  void SetLinkDown(bool down) { Note(link_down_, down); }

 private:
  friend StreamLane;

  // Half as much for each write costs a tenth of the rate. Twice as much gains little, and doubles
  // the time that a small message waits beside a stream.
  static constexpr std::size_t kBytesPerTurn = std::size_t{512} << 10;
  static constexpr stream::BatchPolicy kPolicy{
      .max_inline_payload = stream::FrameWriter::kMaxCopiedPiece,
      .batch_bytes = kBytesPerTurn,
      .bulk_per_round = kBytesPerTurn,
      .frames_before_burst = 1};

  enum class Output : std::uint8_t {
    kConnecting,
    kReady,
    kBlocked,  // The socket is full.
    kBroken,   // A write failed. Reading goes on: the peer's last frames may say why.
  };

  TcpLane(LaneSet& lanes, core::UniqueFd socket, const ip::SocketAddress& peer, Output output);
  static Result<core::LanePtr> Start(LaneSet& lanes, core::UniqueFd socket,
                                     const ip::SocketAddress& peer, Output output);

  void Close() override;

  // For StreamLane. A socket has no memory to build a frame in.
  bool up() const { return output_ == Output::kReady || output_ == Output::kBlocked; }
  bool congested() const { return output_ != Output::kReady; }
  bool WriteBatch();
  void Schedule() { lanes_.Schedule(*this); }
  static std::byte* ReserveUnbatched(std::size_t) { return nullptr; }
  static void CommitUnbatched() {}

  void OnReady(core::FdWatcher::Ready ready);
  void OnConnectOutcome();
  core::LinkState link_state() const;
  // For link_down_ or silent_. The next Service reports a change.
  void Note(bool& reason, bool holds);
  void WatchLiveness();
  void OnLivenessCheck();
  bool has_tls_output() const { return tls_ != nullptr && tls_->has_output(); }
  void WatchRecords();
  void OnRecordOverdue();
  void SetOutput(Output output);
  void RefuseLeftoversInClear();
  void FailRead(int error);
  void Fail(const Status& cause);

  LaneSet& lanes_;
  const ip::SocketAddress peer_;
  core::UniqueFd socket_;
  std::unique_ptr<TlsStream> tls_;
  core::FdWatcher watcher_;
  core::Timer liveness_;
  core::Timer record_wait_;
  LivenessMonitor monitor_;
  core::Instant next_verdict_{};
  core::Link link_;
  Traffic traffic_;
  Output output_;
  int write_error_ = 0;
  bool input_watched_ = true;
  bool in_handshake_ = true;
  bool awaits_tls_ = false;  // To report OnWritable.
  bool link_was_full_ = false;
  bool link_down_ = false;
  bool silent_ = false;
  core::LinkState reported_state_ = core::LinkState::kSound;
};

}  // namespace towline::tcp
