#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "core/endpoint/channel.h"
#include "core/protocol/operation.h"
#include "towline/endpoint.h"

namespace towline::core {

// The sending half of an endpoint.
//
//   kWaiting --eager--------------------------------> kSent --left the lane, and if
//      \--offer--> kOffered --accept--> kStreaming --/        synchronous, received--> complete
//
// Messages are announced strictly in order (G3). Accepted offers then stream in chunks, or, if the
// lane has a device, as loans of memory that the receiver reads by itself.
class Sender final : public Channel::Outbound {
 public:
  // A one-sided operation, which flushes and the close wait for until it unlinks itself and calls
  // Settle.
  struct Hold : ListLink<Hold> {
    virtual void OnNotified(const Status& status) = 0;

    std::uint64_t id = 0;
    Operation* notice = nullptr;  // From Notify until OnNotified.

   protected:
    ~Hold() = default;
  };

  Sender(Context& context, Channel& channel) : context_(context), channel_(channel) {}

  // A short cut, for a plain message that the lane takes at once and that so needs no operation.
  // Returns false if it has done nothing.
  bool SendNow(Tag tag, Bytes data, std::uint32_t immediate) {
    const std::uint64_t cost = CreditCost(data.size());
    if (!refusal_.ok() || !waiting_.empty() || data.size() > context_.settings.eager_limit ||
        !channel_.credit().Covers(cost) ||
        !channel_.SendNow(MessageHeader{.immediate = immediate, .tag = tag}.Encode(), data)) {
      return false;
    }
    channel_.credit().Spend(cost);
    announced_any_ = true;
    Count(data.size());
    return true;
  }
  Operation& SendTagged(Tag tag, std::span<const Bytes> data, const SendOptions& options);
  Operation& SendActive(HandlerId handler, Bytes header, std::span<const Bytes> segments,
                        const SendOptions& options);
  Operation& Flush();
  // Completes when the channel ends; interrupting it aborts the channel.
  Operation& AwaitClose();

  // Fails if no more may be sent.
  Status Admit(Hold& hold);
  // Sends an empty message, even if sending has been shut down since Admit.
  void Notify(Hold& hold, Tag tag, std::uint32_t immediate);
  // A send or hold has failed with nobody to see it, so later flushes and closes must fail (G4).
  void OnDropped(std::uint64_t id) { first_drop_ = std::min(first_drop_, id); }

  // The channel has opened, or has gained room or credit.
  void OnSendable();
  // Takes no more sends, failing them with `refusal`, and tells the peer after the last.
  void Shutdown(const Status& refusal);
  // Once the channel is closing, also says when all sends are settled.
  void Settle();
  // The channel has ended.
  void Abandon();

  bool close_awaited() const { return !closes_.empty(); }

 private:
  struct Send;
  struct Confirmation;
  struct OpenLoan;
  struct InQueue;

  void OnAnswer(const Control& answer) override;

  void Count(std::uint64_t length) {
    ++channel_.counters().messages_sent;
    channel_.counters().bytes_sent += length;
  }
  Operation& Start(Send& send, const SendOptions& options);
  bool Announce(Send& send);
  void AnnounceWaiting();
  void StreamChunks();
  bool SendChunk(Send& send);
  bool Lend(Send& send, Registrar& device, Bytes run);
  void OnPulled(Send& send, const Control& answer);
  bool Transmit(Send& send, const EncodedHeader& header, Gather payload);
  void OnDecline(Send& send, DeclineReason reason);
  void OnDenied();
  void Withdraw(Send& send, Code why);
  void FinishIfSent(Send& send);
  bool Reclaim(Send& send);
  void Finish(Send& send);
  void Fail(Send& send, const Status& cause, Delivery delivery);
  void Complete(Send& send, const Status& status);
  void EndLoan(OpenLoan& loan);

  void OnFlushed(std::uint64_t id);
  Status Verdict(std::uint64_t id, bool confirmed) const;
  Status FinalVerdict(std::uint64_t id) const;

  Context& context_;
  Channel& channel_;
  std::uint64_t next_id_ = 1;
  IntrusiveList<Send, Sender> unsettled_;  // Every pending send, by id.
  IntrusiveList<Send, InQueue> waiting_;
  IntrusiveList<Send, InQueue> streaming_;
  absl::flat_hash_map<std::uint64_t, Send*> awaiting_answer_;
  IntrusiveList<Hold, Hold> holds_;  // By id.
  std::uint32_t open_loans_ = 0;
  bool denied_ = false;
  bool chunks_first_ = false;
  bool announced_any_ = false;
  Status refusal_;

  IntrusiveList<Confirmation, Sender> unsent_flushes_;  // Behind unsettled sends.
  IntrusiveList<Confirmation, Sender> sent_flushes_;
  IntrusiveList<Confirmation, Sender> closes_;
  // No flush or close after either of these may claim success.
  std::uint64_t first_loss_ = UINT64_MAX;  // A send lost to the peer's closing.
  std::uint64_t first_drop_ = UINT64_MAX;
};

}  // namespace towline::core
