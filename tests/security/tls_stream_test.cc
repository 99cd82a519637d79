// TLS by itself, on a pair of sockets.
#include "security/tls_pair.h"
#include "support/random.h"

namespace towline::test {
namespace {

class Tls : public testing::Test, public TlsPair {};

TEST_F(Tls, AnotherKeyFailsTheHandshake) {
  EXPECT_FALSE(Open(KeyOf(1), KeyOf(2)));
  EXPECT_CONTAINS(server->failure().message(), "handshake of TLS has failed");
}

TEST_F(Tls, PiecesOfAnySizePassAFullSocketAndManyChangesOfKey) {
  ASSERT_TRUE(Open());
  Random random(0);
  Buffer data = Pattern(8 * kMiB);
  Buffer buffer(data.size());
  const auto cut = [&random](MutableBytes rest) {
    std::vector<iovec> vectors;
    while (!rest.empty() && vectors.size() < 40) {
      const std::size_t size = std::min<std::size_t>(1 + random.Skewed(100'000), rest.size());
      vectors.push_back({rest.data(), size});
      rest = rest.subspan(size);
    }
    return vectors;
  };
  std::size_t sent = 0;
  for (std::size_t received = 0; received < data.size();) {
    if (sent < data.size()) {
      const ssize_t size = client->Send(cut(std::span(data).subspan(sent)));
      ASSERT_TRUE(size > 0 || errno == EAGAIN) << client->failure();
      sent += static_cast<std::size_t>(std::max<ssize_t>(size, 0));
    }
    do {
      const ssize_t size =
          server->Receive(cut(std::span(buffer).subspan(received)), random.Skewed(kMiB));
      ASSERT_TRUE(size > 0 || errno == EAGAIN) << server->failure();
      received += static_cast<std::size_t>(std::max<ssize_t>(size, 0));
    } while (server->has_input());
  }
  EXPECT_TRUE(SameBytes(buffer, data));
}

TEST_F(Tls, ARecordThatIsRepeatedOrReflectedIsRefused) {
  ASSERT_TRUE(Open());
  ASSERT_EQ(Send(*client, Pattern(10)), 10);
  Buffer record(10 + tcp::RecordProtection::kOverhead);
  ASSERT_EQ(recv(sockets[1].get(), record.data(), record.size(), MSG_PEEK), std::ssize(record));
  Buffer received;
  ASSERT_TRUE(ReceiveAll(*server, received));
  for (const core::UniqueFd& socket : sockets) {
    ASSERT_EQ(send(socket.get(), record.data(), record.size(), 0), std::ssize(record));
  }
  EXPECT_FALSE(ReceiveAll(*server, received));
  EXPECT_FALSE(ReceiveAll(*client, received));
  EXPECT_TRUE(SameBytes(received, Pattern(10)));
}

}  // namespace
}  // namespace towline::test
