#pragma once

#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "core/endpoint/channel.h"
#include "core/protocol/arrival.h"
#include "core/protocol/receive.h"

namespace towline::core {

class EndpointCore;

// The receiving half of an endpoint. A plain message whose receive is posted lands straight in its
// buffer. Any other becomes an Arrival; if that is an offer, delivering it starts a transfer.
class Receiver final : public Channel::Inbound {
 public:
  Receiver(Context& context, Channel& channel, EndpointCore& endpoint)
      : context_(context), channel_(channel), endpoint_(endpoint) {}

  Context& context() const { return context_; }
  EndpointId id() const { return channel_.id(); }
  Envelope EnvelopeOf(const MessageHeader& header) const {
    return {header.tag, header.length, header.immediate, channel_.id(), channel_.peer()};
  }

  // Whether no further message can come, and why.
  bool exhausted() const { return channel_.ended() || channel_.close_state().inbound.ended; }
  Status ExhaustedStatus() const;

  bool holds_messages() const { return !arrivals_.empty(); }

  // A posted receive that names this source.
  void AddDirected(ReceiveOperation& receive) { directed_.PushBack(receive); }

  // These three may release the last reference to the endpoint, and with it this object.
  void Deliver(Arrival& arrival, ReceiveOperation& receive);
  void Dispatch(Arrival& arrival);
  // Destroys it. A sender that waits for it is told.
  void Discard(Arrival& arrival);

  // For a matched receive.
  void Interrupt(ReceiveOperation& receive, Code why);
  void OnPulled(Pull& pull, const Status& status);

  // The application is closing: turns away what would keep the peer waiting for a receive.
  void RefuseUnmatched();
  // The channel has ended.
  void Abandon();
  // Drops the messages that no handle owns.
  void DropUnclaimed();

 private:
  // Where the payload of the frame in progress goes: at most one of these.
  struct Landing {
    ReceiveOperation* whole = nullptr;
    ReceiveOperation* chunk = nullptr;
    Arrival* arrival = nullptr;
  };

  Scatter OnMessage(const MessageHeader& header) override;
  Scatter OnChunk(std::uint64_t id, std::uint64_t offset, std::size_t size) override;
  void OnPayloadEnd() override;
  bool TryDeliver(Tag tag, std::uint32_t immediate, Bytes data) override;
  void OnLoan(const Loan& loan) override;
  void OnWithdraw(std::uint64_t id) override;
  void OnLastMessage() override;
  bool settled() const override { return unanswered_.empty() && transfers_.empty(); }

  Scatter LandInArrival(const MessageHeader& header);
  ReceiveOperation* ContinueTransfer(std::uint64_t id, std::uint64_t offset, std::size_t size);
  void FinishIfTransferred(ReceiveOperation& receive);
  void EndPull(Pull& pull);
  void OnArrived(Arrival& arrival);
  void HandOver(Arrival& arrival, ReceiveOperation& claim);
  ReceiveOperation* FindPosted(Tag tag) {
    return static_cast<ReceiveOperation*>(context_.posted.Find(tag, id()));
  }
  void Count(std::uint64_t length) {
    ++channel_.counters().messages_received;
    channel_.counters().bytes_received += length;
  }
  void Finish(ReceiveOperation& receive, std::uint64_t id, bool synchronous);
  void Fail(ReceiveOperation& receive, const Status& cause);
  void Decline(std::uint64_t id, DeclineReason reason);
  void Refuse(Arrival& arrival);
  void Settle(Arrival& arrival, const Status& fate);
  void MarkAnswered(const Arrival& arrival);
  void Destroy(Arrival& arrival);

  Context& context_;
  Channel& channel_;
  EndpointCore& endpoint_;
  Landing landing_;
  IntrusiveList<ReceiveOperation, Receiver> directed_;
  IntrusiveList<Arrival, Receiver> arrivals_;  // Those that can still be received, oldest first.
  absl::flat_hash_map<std::uint64_t, Arrival*> unanswered_;
  absl::flat_hash_map<std::uint64_t, ReceiveOperation*> transfers_;
  IntrusiveList<ReceiveOperation, Receiver> transferring_;  // The same, oldest first.
  std::uint32_t pulls_ = 0;
  bool refusing_ = false;
  bool warned_unhandled_ = false;
};

}  // namespace towline::core
