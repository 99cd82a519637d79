#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "core/base/timer.h"
#include "core/lane/lane.h"
#include "transport/ib_common/cm_meeting.h"
#include "transport/ib_rc/bulk_queue.h"
#include "transport/ib_rc/connector.h"
#include "transport/ib_rc/message_queue.h"
#include "transport/stream/frame_reader.h"
#include "transport/stream/frame_writer.h"

namespace towline::rc {

class Hub;
struct Due;

// One RC connection. Frames form a byte stream, cut into packets: a frame that finds the lane idle
// is posted at once, and those of a burst share packets.
//
//   kDialing -> kOpen -Close-> kLingering -hang-up acknowledged-> kFlushing -> kDraining -> kDead
//                 \---Close, if broken or the peer has hung up--------/
class RcLane final : public core::Lane, public core::ListLink<Due>, private BulkQueue::Owner {
 public:
  RcLane(Hub& hub, LinkId id, std::string peer_name);
  ~RcLane() override = default;

  // One of these three comes first.
  void Dial(const Destination& to);
  Status Meet(const ip::SocketAddress& listener);
  void Open(Connection connection);

  SendResult Send(Bytes header, core::Gather payload, core::SendToken* token) override;
  bool Abandon(const core::SendToken& token) override { return writer_->Abandon(token); }
  std::size_t Redirect(core::Scatter replacement) override { return reader_.Redirect(replacement); }
  Device device() override;
  std::size_t chunk_bytes() const override { return std::size_t{64} << 10; }
  std::string_view transport() const override { return "rc"; }
  std::string peer_name() const override { return peer_name_; }

  // For the Hub. All but the last two may call up.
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
  void Probe();
  void Break(const Status& cause);
  // Stops waiting for credit for its last words.
  void Hurry();
  void Release(const ibv_mr& region);

 private:
  enum class Stage : std::uint8_t {
    kDialing,
    kOpen,
    kLingering,  // Sending what it had taken, then the hang-up.
    kFlushing,   // In error, with a marker still to be posted.
    kDraining,   // Until the marker completes, and the device has let go of the shared receives.
    kDead,
  };

  void Close() override;
  bool closed() const { return closed_; }

  void OnBulkBusy() override;
  void OnBulkLost(std::uint32_t queue_pair) override;
  void OnBulkFailed(const Status& cause) override;

  bool ShouldGather();
  bool SendWhole(Bytes header, core::Gather payload);
  bool Write();
  bool WriteSignals();
  void Commit();
  bool ReportSent();
  bool ServiceOpen();
  void ServiceClosed();
  void StartFlushing();
  void OnClosingTimeout();

  Hub& hub_;
  const LinkId id_;
  std::string peer_name_;
  Stage stage_ = Stage::kDialing;
  std::unique_ptr<ib::CmMeeting> meeting_;
  std::optional<MessageQueue> messages_;
  std::optional<BulkQueue> bulk_;
  std::shared_ptr<ibv_qp> responder_;
  stream::FrameReader reader_;
  std::unique_ptr<stream::FrameWriter>
      writer_;  // Only while there is something to write or report.
  core::Timer closing_timer_;
  Status failure_;  // To be reported at the next Service.

  bool closed_ = false;
  bool broken_ = false;  // Nothing more can reach the peer.
  bool hung_up_ = false;
  bool drained_ = false;
  bool owes_writable_ = false;
  bool owes_probe_ = false;
  bool bulk_waits_ = false;
  bool reading_ = false;
  // Of the current burst.
  std::uint64_t round_ = 0;
  std::uint32_t frames_in_round_ = 0;
  core::Instant last_frame_{};
};

}  // namespace towline::rc
