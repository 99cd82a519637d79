// Damaged frames between the two sides of a handshake that proves its keys, and any text as a
// secret.
#include "fuzz/targets.h"
#include "security/exchange.h"
#include "support/checks.h"
#include "support/fixed_system.h"

namespace towline::test {

void FuzzProofs(Bytes bytes) {
  const FixedSystem system;
  std::vector<HostInfo::Setting> report;
  ASSERT_OK(core::StartCryptography());
  const auto keyring = core::Keyring::Resolve({.secret = std::string(TextOf(bytes))}, report);
  EXPECT_TRUE(keyring.ok() || keyring.status().code() == Code::kInvalidArgument);

  Choices choices(bytes);
  Exchange exchange;
  exchange.traits.can_encrypt = choices.Flag();
  exchange.gatekeeper.encrypts = choices.Flag();
  exchange.credentials = {.addressee = {WorkerId{2}, choices.Byte() % 2U}, .key = KeyOf(1)};
  exchange.gatekeeper.key = KeyOf(1);
  if (choices.Flag())
    exchange.credentials.secrets = exchange.gatekeeper.accepted = {KeyOf(2), KeyOf(3)};
  if (exchange.credentials.addressee.is_join()) exchange.credentials.secrets.clear();
  const std::size_t victim = choices.Byte() % 4U;
  bool changed = false;
  const bool opened = exchange.Opens([&](std::size_t turn, const Buffer& frame) {
    if (turn != victim) return frame;
    Buffer damaged = choices.Damage(frame);
    changed = damaged.size() < frame.size() ||
              !std::ranges::equal(frame, Bytes(damaged).first(frame.size()));
    return damaged;
  });
  // A knock may become an open hello, which anybody may send, but its dialer takes no welcome.
  EXPECT_EQ(opened, !changed);
}

}  // namespace towline::test
