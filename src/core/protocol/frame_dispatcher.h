#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/endpoint/frames.h"
#include "core/lane/lane.h"

namespace towline::core {

class EndpointCore;

// Reads an open endpoint's lane. It decodes and checks each frame where the lane holds it, and
// passes it to the part of the endpoint that it concerns.
class FrameDispatcher final : public LaneEvents {
 public:
  explicit FrameDispatcher(EndpointCore& endpoint) : endpoint_(endpoint) {}

 private:
  // Who waits for the end of the current frame's payload.
  enum class Recipient : std::uint8_t { kReceiver, kResponder, kRequester, kAbort, kPaths };

  void OnReadable() override;
  void OnPayloadEnd() override;
  void OnWritable() override;
  void OnLaneFailed(const Status& cause) override;

  void OnMessage(const MessageHeader& header, const Frame& frame);
  void Dispatch(const Frame& frame);
  // Returns where the payload goes, or nothing if the frame breaks the protocol.
  std::optional<Scatter> Route(FrameType type, const Frame& frame);
  [[nodiscard]] bool OnControl(const Control& control);
  void EndFrame();
  void SendResponses();
  void OnAborted();

  EndpointCore& endpoint_;
  Recipient recipient_ = Recipient::kReceiver;
  bool has_responses_ = false;      // They wait for the end of the turn, so that they can merge.
  std::vector<std::byte> payload_;  // Of kAbort or kContacts.
};

}  // namespace towline::core
