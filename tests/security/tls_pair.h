#pragma once

#include <sys/socket.h>

#include <array>
#include <memory>

#include "core/base/unique_fd.h"
#include "support/checks.h"
#include "support/fixed_gatekeeper.h"
#include "transport/tcp/tls_stream.h"

namespace towline::test {

// The two ends of TLS, on a pair of sockets. Their keys change every few records.
struct TlsPair {
  TlsPair() {
    std::array<int, 2> ends{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
    sockets = {core::UniqueFd(ends[0]), core::UniqueFd(ends[1])};
  }

  // Returns whether the handshake has succeeded.
  bool Open(const core::Key& clients = KeyOf(1), const core::Key& servers = KeyOf(1)) {
    client = Must(tcp::TlsStream::Start(*context, sockets[0].get(), clients, /*is_client=*/true));
    server = Must(tcp::TlsStream::Start(*context, sockets[1].get(), servers, /*is_client=*/false));
    for (tcp::TlsStream* side : {server.get(), client.get(), server.get()}) side->Receive({}, 0);
    return client->established() && server->established();
  }

  std::unique_ptr<tcp::TlsContext> context = Must(tcp::TlsContext::Create(/*records_per_key=*/7));
  std::array<core::UniqueFd, 2> sockets;
  std::unique_ptr<tcp::TlsStream> client;
  std::unique_ptr<tcp::TlsStream> server;
};

inline ssize_t Send(tcp::TlsStream& stream, Bytes data) {
  return stream.Send(std::array{iovec{const_cast<std::byte*>(data.data()), data.size()}});
}

// Appends what has arrived. Returns false if TLS has failed.
inline bool ReceiveAll(tcp::TlsStream& stream, Buffer& received) {
  std::array<std::byte, 5000> piece{};
  for (;;) {
    const ssize_t size =
        stream.Receive(std::array{iovec{piece.data(), piece.size()}}, piece.size());
    if (size <= 0) return stream.failure().ok();
    received.insert(received.end(), piece.begin(), piece.begin() + size);
  }
}

}  // namespace towline::test
