#pragma once

#include <cstdint>

#include "core/protocol/send.h"

namespace towline::core {

// Moves the data of an endpoint's rendezvous sends, once their receivers have cleared them to send.
// It travels in chunks. If the lane has a device, large runs of it may be registered instead,
// and announced as read windows, which the receiver's InboundTransfer reads by itself. What is on
// a GPU may also go by reference, and otherwise takes its GpuSend's pipeline.
class OutboundTransfers {
 public:
  OutboundTransfers(Runtime& runtime, Channel& channel) : runtime_(runtime), channel_(channel) {}

  // These three take effect in Pump. Resume is for one that may have been waiting for its stream.
  void Start(SendOperation& send, const Control& clear_to_send);
  void Resume(SendOperation& send);
  void Pause(SendOperation& send);
  // Sends no more of it, and revokes its windows. Does nothing if it is not here.
  void Stop(SendOperation& send) {
    Leave(send);
    if (send.gpu != nullptr) send.gpu->Stop();
  }
  // The same for good.
  void End(SendOperation& send) {
    Leave(send);
    send.gpu.reset();
  }

  // Sends what the lane and the limit on windows allow, oldest first. `pending` counts the
  // endpoint's sends that await an answer, these included.
  void Pump(std::size_t pending);
  void OnReadDone(SendOperation& send, const Control& read_done);

 private:
  void Leave(SendOperation& send) {
    queue_.Remove(send);
    for (OpenWindow& window : send.windows) CloseWindow(window, /*was_read=*/false);
  }
  void StageAhead(std::size_t pending);
  Stripe PlanForGpu(SendOperation& send, std::size_t pending);
  bool SendNextPart(SendOperation& send, std::size_t pending);
  Stripe ChooseWindow(std::size_t bytes, std::size_t pending);
  bool OpenWindowOn(SendOperation& send, Path& path, Registrar& registrar, Bytes run, Gpu* gpu);
  void CloseWindow(OpenWindow& window, bool was_read);

  Runtime& runtime_;
  Channel& channel_;
  IntrusiveList<SendOperation, AwaitingLane> queue_;
  std::uint32_t open_windows_ = 0;
};

}  // namespace towline::core
