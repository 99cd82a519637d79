#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "core/base/ref.h"
#include "core/endpoint/channel.h"
#include "core/protocol/frame_dispatcher.h"
#include "core/protocol/one_sided.h"
#include "core/protocol/receiver.h"
#include "core/protocol/sender.h"
#include "towline/callback.h"

namespace towline::core {

// What an Endpoint handle refers to: a channel and the protocols that run over it. It lives until
// it has ended and neither a handle nor an unreceived message is left.
class EndpointCore final : public RefCounted, public Task, private Channel::Owner {
 public:
  // The worker's EndpointTable.
  class Registry {
   public:
    virtual void OnEndpointEnded(EndpointCore& endpoint) = 0;

   protected:
    ~Registry() = default;
  };

  EndpointCore(Context& context, Registry& registry, EndpointId id, WorkerId peer,
               std::string peer_name);

  Context& context() const { return context_; }
  Channel& channel() { return channel_; }
  Sender& sender() { return sender_; }
  Receiver& receiver() { return receiver_; }
  OneSided& one_sided() {
    if (one_sided_ == nullptr) [[unlikely]] {
      one_sided_ = std::make_unique<OneSided>(context_, channel_, sender_);
    }
    return *one_sided_;
  }

  // These count the application's interest; a handle also holds a reference.
  void AddHandle() { ++handles_; }
  void DropHandle();

  Operation& CloseSend();
  Operation& Close();
  void Abort(const Status& cause);
  // The same for a worker that stops, which must work without memory too.
  void Terminate(const Status& cause, bool tell_peer) noexcept;
  void SetEndHandler(Callback<const Status&> handler);

 private:
  ~EndpointCore() override = default;

  void OnSendable() override;
  void OnStarved() override { receiver_.OnStarved(); }
  void OnPeerClosing() override { StopSending(); }
  void OnDeviceLost(const Path& path) override;
  void OnEnded() override;
  void StopSending();
  void DropOrphanedMessages();

  // As a task, it calls the end handler.
  void QueueEndHandler();
  void Run() override;
  void Discard() override;

  Context& context_;
  Registry& registry_;
  FrameDispatcher dispatcher_{*this};
  Sender sender_{context_, channel_};
  Receiver receiver_;
  Channel channel_;
  std::unique_ptr<OneSided> one_sided_;  // Made on first use.
  Callback<const Status&> end_handler_;
  std::uint32_t handles_ = 0;
  bool messages_first_ = false;
};

}  // namespace towline::core
