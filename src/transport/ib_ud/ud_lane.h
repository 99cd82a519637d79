#pragma once

#include <cstdint>
#include <string>

#include "core/base/timer.h"
#include "transport/ib_ud/engine/connection.h"
#include "transport/ib_ud/send_backoff.h"
#include "transport/ib_ud/sentry.h"
#include "transport/stream/packet_lane.h"

namespace towline::ud {

class Hub;
struct Due;
struct Queued;

// One connection of the engine, joined to the core above and the hub's queue pair below. Once it is
// closed it lingers to send what it has taken, for as long as the peer shows life.
class UdLane final : public stream::PacketLane<UdLane>,
                     public Connection,
                     public core::ListLink<UdLane>,
                     public core::ListLink<Due>,
                     public core::ListLink<Queued> {
 public:
  // `peer` names its sentry, and the service that is called, on whichever side that is.
  UdLane(Hub& hub, const ib::Destination& peer);
  ~UdLane() override = default;

  std::string_view transport() const override { return "ud"; }
  std::string peer_name() const override { return sentry_.port.ToString(); }

  // For the Hub. A lane that dials starts with the first, and one that answers with the second.
  void Locate();
  void SetDoor(ib::Path path, Sentry::Door door);

  // These three may call up.
  void OnDispatched();
  void OnNews(Sentry::News& news);
  // Returns whether anything happened.
  bool Service();

  void OnSendFault(ibv_wc_status status);
  void Break(const Status& cause);
  // Nobody needs it any more.
  bool dead() const { return closed() && state() == State::kEnded && !has_ack(); }

  // Has the peer's sentry take the last small packets.
  void RelayLastPackets(Duration delay);
  bool relaying() const { return relays_ != 0 && state() != State::kEnded; }

 private:
  friend PacketLane;
  friend StreamLane;

  void Close() override;

  bool up() const { return state() == State::kOpen; }
  MutableBytes AddPacket(std::size_t least, std::size_t most);
  void Commit();
  void Schedule();

  void ComeUp();
  void StartLingering();
  void Linger();
  Status CauseOfEnd() const;
  bool TransmitPackets();
  bool HasRoomInQueue();
  void Transmit(const Packet& packet);
  void ArmTimer();
  void OnTimer();

  Hub& hub_;
  ib::Path path_;
  const ib::DatagramAddress sentry_;
  Sentry::Door door_;
  core::Timer timer_;
  core::Instant timer_due_ = core::kNever;
  SendBackoff backoff_;
  Status failure_;  // Unless the connection's ending tells it.
  const ib::Service service_;
  std::uint8_t relays_ = 0;
  bool watched_ = false;
  bool came_up_ = false;
  bool never_waits_ = false;
};

}  // namespace towline::ud
