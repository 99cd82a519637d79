#pragma once

#include <functional>

#include "support/fixed_gatekeeper.h"
#include "support/framed.h"

namespace towline::test {

// A handshake between two state machines, by way of somebody who may change each frame.
struct Exchange {
  // Returns whether both sides have taken the other's hello.
  bool Opens(const std::function<Buffer(std::size_t turn, Buffer frame)>& meddle = {}) {
    core::Handshake dialer(credentials, traits);
    core::Handshake acceptor(gatekeeper, traits);
    std::optional next = dialer.Send({.type = core::FrameType::kHello,
                                      .worker = WorkerId{1},
                                      .data = {kPrivateData.begin(), kPrivateData.end()}});
    frames.clear();
    accepted = welcomed = {};
    for (std::size_t turn = 0; next; ++turn) {
      core::Handshake& reader = turn % 2 == 0 ? acceptor : dialer;
      const Buffer& frame = frames.emplace_back(Framed(*next));
      core::Handshake::Step step = Feed(reader, meddle ? meddle(turn, frame) : frame);
      next = std::move(step.send);
      encrypted = step.encrypt.has_value() || (turn != 0 && encrypted);
      if (step.encrypt && reader.is_dialer()) next = dialer.TakeHello();
      if (!step.hello) continue;
      (reader.is_dialer() ? welcomed : accepted) = step.hello;
      if (reader.is_dialer()) break;
      next = acceptor.Send(
          {.type = step.hello->compatible() ? core::FrameType::kWelcome : core::FrameType::kRefusal,
           .worker = WorkerId{2}});
    }
    session_keys = {dialer.session_key(), acceptor.session_key()};
    return accepted && welcomed && welcomed->type == core::FrameType::kWelcome;
  }

  static constexpr std::array kPrivateData{std::byte{'m'}, std::byte{'i'}, std::byte{'n'},
                                           std::byte{'e'}, std::byte{'!'}};

  core::Credentials credentials;
  FixedGatekeeper gatekeeper;
  core::Handshake::Traits traits;

  std::vector<Buffer> frames;  // As they were sent.
  std::optional<core::Hello> accepted;
  std::optional<core::Hello> welcomed;
  std::array<std::optional<core::Key>, 2> session_keys;
  bool encrypted = false;
};

inline bool Contains(Bytes all, Bytes part) { return !std::ranges::search(all, part).empty(); }

}  // namespace towline::test
