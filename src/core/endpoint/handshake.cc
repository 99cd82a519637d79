#include "core/endpoint/handshake.h"

#include <utility>

namespace towline::core {

std::optional<MutableBytes> Handshake::OnFrame(Bytes header, std::size_t payload_size) {
  std::optional<Hello> hello = Hello::DecodeHeader(header);
  if (state_ != State::kAwaitingFrame || !hello) return std::nullopt;
  incoming_ = *std::move(hello);
  // Another version's payload is skipped, so that both sides can still name the versions.
  if (!incoming_.compatible()) return MutableBytes();
  if (payload_size > Hello::kMaxPayload) return std::nullopt;
  payload_.resize(payload_size);
  return payload_;
}

std::optional<Hello> Handshake::OnPayloadEnd() {
  if (incoming_.compatible() && !incoming_.DecodePayload(payload_)) return std::nullopt;
  state_ = role_ == Role::kDialer ? State::kDone : State::kAnswering;
  return std::move(incoming_);
}

}  // namespace towline::core
