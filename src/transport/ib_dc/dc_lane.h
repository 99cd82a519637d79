#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "transport/ib_dc/connector.h"
#include "transport/ib_dc/credit.h"
#include "transport/ib_dc/outflow.h"
#include "transport/stream/packet_lane.h"

namespace towline::dc {

struct Due;
struct Queued;

// One DC connection. It owns no queue pair and no buffer. Once it is closed it lingers to send what
// it has taken, for as long as the peer shows life.
class DcLane final : public stream::PacketLane<DcLane>,
                     public Outflow,
                     public Promise,
                     public core::ListLink<Due>,
                     public core::ListLink<Queued> {
 public:
  DcLane(Hub& hub, ConnectionId id, const ib::DatagramAddress& agent);
  ~DcLane() override = default;

  Device device() override;
  std::string_view transport() const override { return "dc"; }
  std::string peer_name() const override { return peer_.agent.port.ToString(); }

  // For the Hub. These may call up, but for the last three.
  void Open(Peer peer);
  void OnPacket(const PacketHeader& header, MutableBytes data);
  void OnNote(const Note& note, core::Instant earliest, core::Instant now);
  void OnFarewell(PacketNumber end, Bytes last_words);
  // Returns whether anything happened.
  bool Service();
  void OnFarewellOver();
  void OnPeerGone(const Status& cause);
  // As Adapter::User::OnHalt.
  void Halt();

  // Work in flight would still need the old path.
  void Reroute(ib::Path path) {
    if (allowance_.next() == kFirstPacket) peer_.path = std::move(path);
  }

  bool calling() const { return stage_ == Stage::kCalling; }
  // Nobody needs it any more.
  bool dead() const { return closed() && stage_ == Stage::kOver && unconfirmed_packets() == 0; }

 private:
  friend PacketLane;
  friend StreamLane;

  enum class Stage : std::uint8_t { kCalling, kOpen, kSayingFarewell, kOver };

  struct Farewell {
    PacketNumber end;
    std::vector<std::byte> last_words;  // After room for the reader.
  };

  void Close() override;

  bool up() const { return stage_ == Stage::kOpen; }
  MutableBytes AddPacket(std::size_t least, std::size_t most);
  void Commit();

  void Schedule() override;
  void AwaitSlots() override;
  bool has_more() const override { return has_unwritten() || closed(); }
  void OnRdmaFailed(const Status& cause) override { Fail(cause); }
  void OnBroken(const Status& cause) override;
  void OnNoteOwed() override { Schedule(); }

  std::size_t packet_capacity() const {
    return (std::size_t{128} << peer_.terms.mtu) - PacketHeader::kBytes;
  }
  void Take(MutableBytes data);
  void Fail(const Status& cause);
  void HearFarewell();
  void StartLingering();
  void Linger();
  void SayFarewell(PacketNumber end, Bytes last_words);
  void AskForCredit();
  void OnAskTimer();
  void SendNotes();
  bool SendNote(Note note);

  Allowance allowance_;
  core::Timer ask_timer_;
  Status failure_;                      // To be reported at the next Service.
  std::unique_ptr<Farewell> farewell_;  // The peer's, until the packets before it have come.
  Stage stage_ = Stage::kCalling;
  std::uint8_t asks_ = 0;  // Since a packet last left.
  bool genuine_ = false;   // We have dialled it, or a packet has come.
  bool owes_want_ = false;
  bool broken_ = false;
};

}  // namespace towline::dc
