#pragma once

#include <cstdint>
#include <span>

#include "towline/detail/handle.h"
#include "towline/request.h"
#include "towline/types.h"

namespace towline {

// A message that waits to be told where its bytes go: a claimed tagged message, or an active
// message. Receive it now or later. Until the handle is destroyed it counts against the worker's
// budget; destroying it unreceived declines it.
class Message {
 public:
  Message() = default;

  explicit operator bool() const { return message_ != nullptr; }

  Envelope envelope() const;
  // Empty for a tagged message. Both stay valid as long as the handle.
  Bytes header() const;
  std::span<const std::uint64_t> segment_sizes() const;

  // Puts all bytes, back to back, into `buffer`. A message can be received once; after a cancel it
  // is still here.
  Request Receive(MutableBytes buffer, const ReceiveOptions& options = {});
  // A tagged message is scattered over `buffers`. An active message takes one buffer for each
  // segment, at least as large; otherwise this fails with Code::kInvalidArgument and may be called
  // again. The list is copied.
  Request Receive(std::span<const MutableBytes> buffers, const ReceiveOptions& options = {});
  // For {} as the buffer, which fits both of the above.
  Request Receive(std::nullptr_t, const ReceiveOptions& options = {}) {
    return Receive(MutableBytes(), options);
  }

  // Undoes a claim, and empties the handle: the message goes to the next receive that matches, as
  // after a cancel. For an active message, or once it is being received, this is the same as
  // Decline.
  void PutBack();
  // Drops the message and empties the handle. A send still waiting fails with Code::kDeclined.
  void Decline() { message_.reset(); }

 private:
  friend core::Handles;

  core::Handle<core::UnexpectedMessage> message_;
};

}  // namespace towline
