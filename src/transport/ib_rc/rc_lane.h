#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "core/base/timer.h"
#include "core/lane/lane.h"
#include "transport/ib_common/cm_meeting.h"
#include "transport/ib_rc/connector.h"
#include "transport/ib_rc/initiator.h"
#include "transport/ib_rc/message_queue.h"
#include "transport/stream/packet_lane.h"

namespace towline::rc {

class Hub;
struct Due;

// One RC connection.
//
//   kDialing -> kOpen -Close-> kLingering -hang-up acknowledged-> kFlushing -> kDraining -> kDead
//                 \---Close, if broken or the peer has hung up--------/
class RcLane final : public stream::PacketLane<RcLane>,
                     public core::ListLink<Due>,
                     private Initiator::Owner {
 public:
  RcLane(Hub& hub, LinkId id, std::string peer_name);
  ~RcLane() override = default;

  // One of these three comes first.
  void Dial(const ib::Destination& to);
  Status Meet(const ip::SocketAddress& listener);
  void Open(Connection connection);

  Device device() override;
  std::string_view transport() const override { return "rc"; }
  std::string peer_name() const override { return peer_name_; }

  // For the Hub. All but the last three may call up.
  LinkId id() const { return id_; }
  bool dialing() const { return stage_ == Stage::kDialing; }
  bool lingering() const { return stage_ == Stage::kLingering; }
  void OnDialed(Result<Connection> connection);
  void OnRenewed(Result<Connection> connection);
  void OnPacket(const ibv_wc& completion);
  void OnSent(const ibv_wc& completion);
  void OnBulkDone(const ibv_wc& completion) { bulk_->OnCompletion(completion); }
  void OnDrained();
  // Returns whether anything happened.
  bool Service();
  // Every quarter of the peer timeout.
  void CheckLife();
  void Break(const Status& cause);
  // Stops waiting for credit for its last words.
  void Hurry();
  void Release(Bytes memory);
  // As Adapter::User::OnHalt.
  void Halt();

 private:
  friend PacketLane;
  friend StreamLane;

  enum class Stage : std::uint8_t {
    kDialing,
    kOpen,
    kLingering,  // Sending what it had taken, then the hang-up.
    kFlushing,   // In error, with a marker still to be posted.
    kDraining,   // Until the marker completes, and the device has let go of the shared receives.
    kDead,
  };

  void Close() override;

  void OnBulkBusy() override;
  void OnBulkLost(std::uint32_t queue_pair) override;
  void OnBulkFailed(const Status& cause) override;
  Status CauseOfFlush(std::uint32_t queue_pair) override;

  bool up() const { return (stage_ == Stage::kOpen || lingering()) && !broken_; }
  MutableBytes AddPacket(std::size_t least, std::size_t most) {
    return least <= kPacketBytes ? messages_->AddData(least, most) : MutableBytes();
  }
  void Commit();
  void Schedule();

  void OnMessageFailed(std::string_view what, ibv_wc_status status);
  void Probe();
  bool WriteSignals();
  bool ServiceOpen();
  void StartLingering();
  void ServiceClosed();
  void StartFlushing();
  void OnFlushTimeout();

  Hub& hub_;
  const LinkId id_;
  std::string peer_name_;
  Stage stage_ = Stage::kDialing;
  std::unique_ptr<ib::CmMeeting> meeting_;
  std::optional<MessageQueue> messages_;
  std::optional<Initiator> bulk_;
  std::shared_ptr<ibv_qp> responder_;
  core::Timer flush_timer_;
  Status failure_;  // To be reported at the next Service.

  // A caller wires its queue pair only once it has our reply, and until then cannot acknowledge.
  std::uint8_t checks_to_skip_ = 4;
  bool broken_ = false;  // Nothing more can reach the peer.
  bool hung_up_ = false;
  bool drained_ = false;
  bool owes_probe_ = false;
  bool bulk_waits_ = false;
};

}  // namespace towline::rc
