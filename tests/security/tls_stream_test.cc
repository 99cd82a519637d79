// TLS by itself, on a pair of sockets.
#include "transport/tcp/tls_stream.h"

#include <sys/socket.h>

#include "support/fixed_gatekeeper.h"
#include "support/random.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

class Tls : public testing::Test {
 protected:
  // Returns whether the handshake has succeeded.
  bool Open(const core::Key& clients, const core::Key& servers) {
    std::array<int, 2> ends{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
    sockets = {core::UniqueFd(ends[0]), core::UniqueFd(ends[1])};
    client = Must(tcp::TlsStream::Start(*context, ends[0], clients, /*is_client=*/true));
    server = Must(tcp::TlsStream::Start(*context, ends[1], servers, /*is_client=*/false));
    for (tcp::TlsStream* side : {server.get(), client.get(), server.get()}) side->Receive({}, 0);
    return client->established() && server->established();
  }

  std::unique_ptr<tcp::TlsContext> context = Must(tcp::TlsContext::Create(/*records_per_key=*/7));
  std::array<core::UniqueFd, 2> sockets;
  std::unique_ptr<tcp::TlsStream> client;
  std::unique_ptr<tcp::TlsStream> server;
};

TEST_F(Tls, AnotherKeyFailsTheHandshake) {
  EXPECT_FALSE(Open(KeyOf(1), KeyOf(2)));
  EXPECT_CONTAINS(server->failure().message(), "handshake of TLS has failed");
}

TEST_F(Tls, PiecesOfAnySizePassAFullSocketAndManyChangesOfKey) {
  ASSERT_TRUE(Open(KeyOf(1), KeyOf(1)));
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

}  // namespace
}  // namespace towline::test
