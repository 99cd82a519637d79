#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/base/runtime.h"
#include "core/endpoint/close_handshake.h"
#include "core/endpoint/control_queue.h"
#include "core/endpoint/credits.h"
#include "core/endpoint/frames.h"
#include "core/endpoint/half_open_lane.h"
#include "core/endpoint/path_manager.h"
#include "core/session/session.h"

namespace towline::core {

using SharedText = std::shared_ptr<const std::string>;

// An endpoint's state below any message protocol: who the peer is, its Session, the credit in both
// directions, the control frames, and how it ends.
class Channel final : public CreditWindow::Owner {
 public:
  // What kAbort may carry of a fault's message.
  static constexpr std::size_t kMaxAbortReason = 256;

  // Its EndpointCore, which runs the protocols above it.
  class Owner {
   public:
    // The channel has opened, or has gained room or credit.
    virtual void OnSendable() = 0;
    // As CreditWindow::Owner.
    virtual void OnStarved() = 0;
    virtual void OnPeerClosing() = 0;
    // The path is about to be closed, and the session goes on. This must not call it.
    virtual void OnDeviceLost(const Path& path) = 0;
    // The last call. The lane is closed, and status() is final.
    virtual void OnEnded() = 0;

   protected:
    ~Owner() = default;
  };

  // `reader` gets the lane's upcalls, once there is a lane.
  Channel(Runtime& runtime, LocalNetwork& network, CreditBudget& budget, Owner& owner,
          LaneEvents& reader, EndpointId id, WorkerId peer, std::string peer_name);

  // Our half of the handshake.
  Hello Introduce(FrameType type) const;
  // `dialled` is how we reached the peer, unless it was the peer that dialled.
  void Open(NewLane first, const Hello& peer, SharedText transport_reason,
            std::optional<Route> dialled = std::nullopt);

  bool open() const { return session_.open(); }
  bool ended() const { return ended_; }
  // Ended other than by a close.
  bool failed() const { return ended_ && !close_.closing(); }
  const CloseHandshake& close() const { return close_; }
  // As Endpoint::status.
  const Status& status() const { return status_; }
  // Once ended: what cut it off. The same as status(), unless it was cut after a clean end.
  const Status& cause() const { return cause_; }
  // Once the peer has sent its last message: why a receive that has matched nothing fails.
  Status ExhaustedStatus() const;
  // Whether control frames wait for the lane. Data frames must not pass them.
  bool congested() const { return !controls_.empty(); }

  // As Session::SendData, while open.
  template <FrameHeader Header>
  Lane::SendResult SendData(const Header& header, const Gather& payload, SendToken& token,
                            Borrow borrow) {
    if (session_.CarriesPiggybacks(payload.size())) Piggyback();
    return congested() ? Lane::SendResult::kBusy
                       : session_.SendData(header, payload, token, borrow);
  }
  // Queues the frame if the lane is busy. Does nothing unless open.
  void SendControl(const Control& control) override;

  // The application has asked to close.
  void BeginClosing();
  // Our steps of the close. Each does nothing if it is not due, and SendEndAck says which it was.
  void SendEnd(bool with_gap);
  bool SendEndAck();
  void SendFin();
  // Ends now. Abort tells the peer, if that needs no wait.
  void Abort(const Status& cause);
  void Fail(const Status& cause);
  // The peer has sent `what`, which the protocol forbids.
  void Violation(std::string_view what);

  // What the lane and the peer's frames report. Those that return bool return false if the frame
  // breaks the protocol.
  void OnWritable();
  // No lane is to be had any more.
  void OnLaneFailed(const Status& cause);
  // The same, but the peer has said that it completed the close. Its last frames were lost.
  void OnPeerClosedUnheard(const Status& cause);
  // For its PathManager.
  void OnDeviceLost(const Path& path) { owner_.OnDeviceLost(path); }
  void OnPrimaryChosen();
  [[nodiscard]] bool OnCreditSpent(std::uint64_t cost) {
    return window_.Spend(cost, controls_.unsent_credit());
  }
  // A frame about credit or the close.
  [[nodiscard]] bool OnControl(const Control& control);
  // The peer has lost an operation by dropping its Request.
  void OnGap();

  // Returns `status` with the names of the peer and the transport.
  Status Attribute(const Status& status) const { return status.WithPeer(peer_name_, transport_); }

  // Whether an eager message has been sent since the last call.
  bool TakeSentEagerly() {
    // Each pending rendezvous makes this one too low.
    const auto eager =
        static_cast<std::int64_t>(counters_.messages_sent - counters_.rendezvous_sends);
    return std::exchange(eager_sends_, std::max(eager, eager_sends_)) < eager;
  }

  Session& session() { return session_; }
  // Null unless the session is or was resumable.
  PathManager* paths() const { return paths_.get(); }
  // As Registrar::id, of its first lane. No other transport's lane brings a device.
  TransportId device() const { return device_; }
  // As Endpoint::lanes.
  std::vector<LaneInfo> lanes();
  SendCredit& credit() { return credit_; }
  const SendCredit& credit() const { return credit_; }
  CreditWindow& window() { return window_; }
  Counters& counters() { return counters_; }

  EndpointId id() const { return id_; }
  WorkerId peer() const { return peer_; }
  std::uint64_t peer_incarnation() const { return peer_incarnation_; }
  // As Hello::features.
  std::uint64_t peer_features() const { return peer_features_; }
  const std::string& peer_name() const { return peer_name_; }
  std::string_view transport() const { return transport_; }
  std::string transport_reason() const { return transport_reason_ ? *transport_reason_ : ""; }

  template <typename... Args>
  void Log(LogLevel level, const absl::FormatSpec<Args...>& format, const Args&... args) const {
    runtime_.log.Compose(level, [&] {
      return Formatted("endpoint=%d %s", static_cast<std::uint64_t>(id_),
                       Formatted(format, args...));
    });
  }

 private:
  void OnStarved() override { owner_.OnStarved(); }
  void Piggyback();
  [[nodiscard]] bool OnEnd(std::uint32_t flags);
  [[nodiscard]] bool OnFin();
  void UpdateStatusForPeersClose();
  void EndIfClosed();
  void End(const Status& cause);

  Runtime& runtime_;
  Owner& owner_;
  LocalNetwork& network_;
  Session session_;
  ControlQueue controls_;
  Counters counters_;
  SendCredit credit_;
  CreditWindow window_;
  CloseHandshake close_;
  bool ended_ = false;
  bool inbound_gap_ = false;
  TransportId device_ = TransportId::kNone;
  std::int64_t eager_sends_ = 0;
  Status status_;
  Status cause_;

  const EndpointId id_;  // Also our incarnation: it tells this endpoint from earlier ones.
  WorkerId peer_;
  std::uint64_t peer_incarnation_ = 0;
  std::uint64_t peer_features_ = 0;
  std::string peer_name_;
  std::string_view transport_;
  SharedText transport_reason_;
  std::unique_ptr<PathManager> paths_;
};

}  // namespace towline::core
