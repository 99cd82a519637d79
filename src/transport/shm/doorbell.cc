#include "transport/shm/doorbell.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <climits>
#include <cstring>

#include "absl/strings/escaping.h"
#include "core/base/format.h"
#include "core/base/text.h"
#include "core/base/wire.h"
#include "core/lane/lane.h"
#include "transport/sockets/accept_loop.h"

namespace towline::shm {
namespace {

constexpr std::array<char, 4> kMagic{'T', 'W', 'H', 1};
// What a user namespace shows for every user that it does not map.
constexpr uid_t kOverflowUser = 65534;

struct UnixAddress {
  explicit UnixAddress(const SocketName& name) {
    const std::string text = "towline-" + absl::BytesToHexString(core::View(core::AsText(name)));
    text.copy(&raw.sun_path[1], text.size());
    size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + text.size());
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&raw); }

  sockaddr_un raw{AF_UNIX, {}};
  socklen_t size;
};

// The magic bytes, with room for two descriptors.
struct DescriptorMessage {
  DescriptorMessage() {
    header.msg_iov = &vector;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  DescriptorMessage(const DescriptorMessage&) = delete;

  std::array<char, kMagic.size()> text{};
  iovec vector{text.data(), text.size()};
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(2 * sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

Result<core::UniqueFd> ListenAt(const SocketName& name) {
  Result<core::UniqueFd> socket = sockets::OpenStream(AF_UNIX);
  const UnixAddress address(name);
  if (socket.ok() && (bind(socket->get(), address.get(), address.size) != 0 ||
                      listen(socket->get(), INT_MAX) != 0)) {
    return sockets::SystemFailure("cannot listen on a Unix socket", errno);
  }
  return socket;
}

Result<Doorbell> Doorbell::Connect(const SocketName& name) {
  Result<core::UniqueFd> socket = sockets::OpenStream(AF_UNIX);
  if (!socket.ok()) return socket.status();
  const UnixAddress address(name);
  if (connect(socket->get(), address.get(), address.size) != 0) {
    return Status(Code::kRefused, "cannot connect", errno);
  }
  return Adopt(*std::move(socket));
}

Result<Doorbell> Doorbell::Adopt(core::UniqueFd socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
      peer.uid != geteuid()) {
    return Status(Code::kRefused,
                  core::Formatted("shared memory is for one user, and the peer's is %d", peer.uid));
  }
  if (peer.uid == kOverflowUser) {
    return Status(Code::kRefused, "user 65534 may stand for any, and so gets no shared memory");
  }
  Doorbell doorbell;
  doorbell.socket_ = std::move(socket);
  doorbell.process_ = peer.pid;
  return doorbell;
}

int Doorbell::SendDescriptors(int segment, int arena) const {
  DescriptorMessage message;
  message.text = kMagic;
  const std::array descriptors{segment, arena};
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof descriptors);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), descriptors.data(), sizeof descriptors);
  return sendmsg(fd(), &message.header, MSG_NOSIGNAL) < 0 ? errno : 0;
}

std::optional<Result<Doorbell::Descriptors>> Doorbell::ReceiveDescriptors() const {
  DescriptorMessage message;
  const ssize_t size = recvmsg(fd(), &message.header, MSG_CMSG_CLOEXEC);
  if (size < 0 && errno == EAGAIN) return std::nullopt;
  if (size <= 0) return core::HungUp();
  std::array descriptors{-1, -1};
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&message.header)) {
    std::memcpy(descriptors.data(), CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
  }
  Descriptors taken{core::UniqueFd::Open([&] { return descriptors[0]; }),
                    core::UniqueFd::Open([&] { return descriptors[1]; })};
  if (message.text == kMagic && taken.arena.valid()) return Result(std::move(taken));
  if ((message.header.msg_flags & MSG_CTRUNC) != 0) {
    return sockets::SystemFailure("cannot take the peer's shared memory", EMFILE);
  }
  return Status(Code::kProtocol, "the other side does not speak Towline");
}

// If the socket is full, the peer has wake-ups enough.
bool Doorbell::Ring() const { return send(fd(), "", 1, MSG_NOSIGNAL) == 1 || errno != EPIPE; }

bool Doorbell::Drain() const {
  std::array<char, 64> rings;
  const ssize_t size = recv(fd(), rings.data(), rings.size(), 0);
  return size > 0 || (size < 0 && errno == EAGAIN);
}

bool Doorbell::HasHungUp() const {
  pollfd socket{.fd = fd(), .events = POLLRDHUP, .revents = 0};
  return poll(&socket, 1, 0) > 0;
}

void Doorbell::HangUp() {
  if (socket_.valid()) shutdown(fd(), SHUT_RDWR);
  socket_ = {};
}

}  // namespace towline::shm
