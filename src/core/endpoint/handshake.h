#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/endpoint/hello.h"

namespace towline::core {

// One side's state in the handshake of one lane. It does no I/O.
//
//   Dialer:     kConnecting --sends hello--> kAwaitingFrame --gets reply--> kDone
//   Acceptor:   kAwaitingFrame --gets hello--> kAnswering --sends reply--> kDone
class Handshake {
 public:
  enum class Role : std::uint8_t { kDialer, kAcceptor };
  enum class State : std::uint8_t { kConnecting, kAwaitingFrame, kAnswering, kDone };

  explicit Handshake(Role role)
      : role_(role), state_(role == Role::kDialer ? State::kConnecting : State::kAwaitingFrame) {}

  State state() const { return state_; }

  void OnSent() { state_ = role_ == Role::kDialer ? State::kAwaitingFrame : State::kDone; }

  // These two return nothing if the frame is malformed or untimely. The first returns where its
  // payload goes. A hello that is not compatible() has only its type and version set.
  std::optional<MutableBytes> OnFrame(Bytes header, std::size_t payload_size);
  std::optional<Hello> OnPayloadEnd();

 private:
  Role role_;
  State state_;
  Hello incoming_;
  std::vector<std::byte> payload_;
};

}  // namespace towline::core
