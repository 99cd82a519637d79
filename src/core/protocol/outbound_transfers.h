#pragma once

#include <cstdint>

#include "core/protocol/send.h"

namespace towline::core {

// Moves the data of an endpoint's rendezvous sends, once their receivers have cleared them to send.
// It travels in chunks. If the lane has a device, large runs of it may be registered instead,
// and announced as read windows, which the receiver's InboundTransfer reads by itself.
class OutboundTransfers {
 public:
  OutboundTransfers(Runtime& runtime, Channel& channel) : runtime_(runtime), channel_(channel) {}

  // These two take effect in Pump. `bytes` is how much of the data the receiver has room for.
  void Start(SendOperation& send, std::uint64_t bytes);
  void Pause(SendOperation& send);
  // Sends no more of it, and revokes its windows. Does nothing if it is not here.
  void Stop(SendOperation& send) {
    queue_.Remove(send);
    for (OpenWindow& window : send.windows) CloseWindow(window, /*was_read=*/false);
  }

  // Sends what the lane and the limit on windows allow, oldest first. `pending` counts the
  // endpoint's sends that await an answer, these included.
  void Pump(std::size_t pending);
  void OnReadDone(SendOperation& send, const Control& read_done);

 private:
  bool SendNextPart(SendOperation& send, std::size_t pending);
  Stripe ChooseWindow(std::size_t bytes, std::size_t pending);
  bool OpenWindowOn(SendOperation& send, Path& path, Bytes run);
  void CloseWindow(OpenWindow& window, bool was_read);

  Runtime& runtime_;
  Channel& channel_;
  IntrusiveList<SendOperation, AwaitingLane> queue_;
  std::uint32_t open_windows_ = 0;
};

}  // namespace towline::core
