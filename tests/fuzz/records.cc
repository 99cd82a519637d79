// Damaged records of TLS, which arrive in any pieces.
#include "fuzz/targets.h"
#include "security/tls_pair.h"

namespace towline::test {

void FuzzRecords(Bytes bytes) {
  Choices choices(bytes);
  TlsPair pair;
  ASSERT_TRUE(pair.Open());
  const Buffer data = Pattern(std::min<std::size_t>(choices.Number(), 40'000) + 1);
  const std::size_t record = std::max<std::size_t>(choices.Byte(), data.size() / 20) + 1;
  for (std::size_t at = 0; at < data.size(); at += record) {
    ASSERT_GT(Send(*pair.client, Bytes(data).subspan(at, std::min(record, data.size() - at))), 0);
  }
  Buffer sound((2 * data.size()) + 1024);
  const ssize_t size = recv(pair.sockets[1].get(), sound.data(), sound.size(), 0);
  sound.resize(static_cast<std::size_t>(size));

  const std::size_t piece = std::max<std::size_t>(choices.Byte(), sound.size() / 200) + 1;
  const Buffer damaged = choices.Damage(sound);
  Buffer received;
  for (std::size_t at = 0; at < damaged.size(); at += piece) {
    ASSERT_GT(send(pair.sockets[0].get(), &damaged[at], std::min(piece, damaged.size() - at), 0),
              0);
    if (!ReceiveAll(*pair.server, received)) break;
  }
  // Nothing arrives from the first damaged byte on, and with none, all does.
  const auto intact = std::ranges::mismatch(sound, damaged).in1;
  ASSERT_LE(received.size(), data.size());
  EXPECT_TRUE(SameBytes(received, Bytes(data).first(received.size())));
  EXPECT_LE(std::ssize(received), intact - sound.begin());
  if (intact != sound.end()) EXPECT_LT(received.size(), data.size());
  if (damaged == sound) EXPECT_EQ(received.size(), data.size());
}

}  // namespace towline::test
