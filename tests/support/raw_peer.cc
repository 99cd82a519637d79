#include "support/raw_peer.h"

#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "transport/ip/socket_address.h"
#include "transport/stream/framing.h"

namespace towline::test {
namespace {

void Require(bool ok) {
  if (!ok) throw std::system_error(errno, std::generic_category(), "raw socket");
}

core::UniqueFd OpenSocket(int flags) {
  core::UniqueFd fd(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | flags, 0));
  const int on = 1;
  // Left to itself, the kernel buffers tens of MiB for a peer that does not read.
  const int receive_buffer = 64 << 10;
  Require(setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0 &&
          setsockopt(fd.get(), SOL_SOCKET, SO_RCVBUF, &receive_buffer, sizeof receive_buffer) == 0);
  return fd;
}

ip::SocketAddress Resolve(std::string_view address) {
  return Must(ip::ResolveHostPort(address, ip::Purpose::kListen)).front();
}

}  // namespace

RawListener::RawListener() : socket_(OpenSocket(SOCK_NONBLOCK)) {
  const ip::SocketAddress any = Resolve("127.0.0.1:0");
  sockaddr bound{};
  socklen_t size = sizeof bound;
  Require(bind(fd(), any.get(), any.size()) == 0 && listen(fd(), 8) == 0 &&
          getsockname(fd(), &bound, &size) == 0);
  address_ = ip::SocketAddress(&bound).ToString();
}

RawPeer::RawPeer(Testbed& bed, std::string_view host_port) : bed_(bed), socket_(OpenSocket(0)) {
  const ip::SocketAddress address = Resolve(host_port);
  Require(connect(socket_.get(), address.get(), address.size()) == 0);
}

RawPeer::RawPeer(Testbed& bed, const RawListener& accept_from) : bed_(bed) {
  bed_.RunUntil([&] {
    socket_ = core::UniqueFd(accept4(accept_from.fd(), nullptr, nullptr, SOCK_CLOEXEC));
    return socket_.valid();
  });
}

void RawPeer::Write(Bytes bytes) {
  bed_.RunUntil([&] {
    const ssize_t size =
        send(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (size < 0) return errno != EAGAIN;
    bytes = bytes.subspan(static_cast<std::size_t>(size));
    return bytes.empty();
  });
}

bool RawPeer::Read(MutableBytes bytes) {
  bed_.RunUntil([&] {
    if (bytes.empty()) return true;
    const ssize_t size = recv(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
    if (size <= 0) return size == 0 || errno != EAGAIN;
    bytes = bytes.subspan(static_cast<std::size_t>(size));
    return bytes.empty();
  });
  return bytes.empty();
}

std::optional<RawPeer::Frame> RawPeer::ReadFrame() {
  std::array<std::byte, sizeof(stream::Prefix)> start{};
  if (!Read(start)) return std::nullopt;
  const auto prefix = core::Load<stream::Prefix>(start.data());
  Frame frame{Buffer(stream::PreambleSize(prefix) - sizeof prefix),
              Buffer(stream::PayloadSize(prefix))};
  if (!Read(frame.header) || !Read(frame.payload)) return std::nullopt;
  frame.header.resize(stream::HeaderSize(prefix));
  return frame;
}

core::Hello RawPeer::ReadHello() {
  const std::optional<Frame> frame = ReadFrame();
  auto greeting = frame ? core::Hello::DecodeHeader(frame->header) : std::nullopt;
  if (!frame || !greeting || !greeting->DecodePayload(frame->payload)) {
    throw std::runtime_error("no greeting came");
  }
  return *std::move(greeting);
}

void RawPeer::AwaitHangUp() {
  while (ReadFrame()) {
  }
}

void RawPeer::Reset() {
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  Require(setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once) == 0);
  HangUp();
}

}  // namespace towline::test
