#pragma once

#include <vector>

#include "core/endpoint/authentication.h"

namespace towline::test {

// An acceptor's keys, with no worker behind them.
struct FixedGatekeeper final : core::Gatekeeper {
  std::variant<core::Key, core::Refusal> KeyFor(const core::Addressee& addressee) override {
    return addressee.worker == WorkerId::kNone ? core::Key() : key;
  }
  std::span<const core::Key> secrets() override { return accepted; }
  bool wants_encryption() const override { return encrypts; }
  bool IsFresh(std::uint64_t) override { return true; }

  core::Key key{};
  std::vector<core::Key> accepted;
  bool encrypts = false;
};

inline core::Key KeyOf(std::uint8_t byte) { return {std::byte{byte}}; }

}  // namespace towline::test
