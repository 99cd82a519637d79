// The exchanges of `towline perf` with no library: two processes on busy-polled loopback sockets.
//
//   floor latency|bandwidth SIZE ITERATIONS [CONGESTION_CONTROL]
//
// The client runs on CPU 1 and the server on CPU 0. Prints microseconds per message, one way.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <string_view>
#include <vector>

namespace {

void Require(bool ok, const char* what) {
  if (ok) return;
  std::perror(what);
  _exit(1);
}

template <typename Call>
void MoveAll(std::span<char> data, Call call) {
  while (!data.empty()) {
    const ssize_t size = call(data);
    Require(size > 0 || (size < 0 && errno == EAGAIN), "floor: transfer");
    if (size > 0) data = data.subspan(static_cast<std::size_t>(size));
  }
}

void Send(int fd, std::span<char> data) {
  MoveAll(data, [fd](auto rest) { return send(fd, rest.data(), rest.size(), MSG_DONTWAIT); });
}

void Receive(int fd, std::span<char> data) {
  MoveAll(data, [fd](auto rest) { return recv(fd, rest.data(), rest.size(), MSG_DONTWAIT); });
}

int Socket(std::string_view congestion_control) {
  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  const int on = 1;
  Require(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "floor: socket");
  Require(congestion_control.empty() ||
              setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, congestion_control.data(),
                         static_cast<socklen_t>(congestion_control.size())) == 0,
          "floor: congestion control");
  return fd;
}

void Pin(std::size_t cpu) {
  cpu_set_t cpus{};
  CPU_SET(cpu, &cpus);
  Require(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "floor: pin");
}

// Returns once the server has confirmed the last message.
void Exchange(int fd, bool client, bool echo, std::span<char> buffer, std::size_t count) {
  const auto first = client ? Send : Receive;
  const auto second = client ? Receive : Send;
  for (std::size_t i = 0; i < count; ++i) {
    first(fd, buffer);
    if (echo) second(fd, buffer);
  }
  second(fd, buffer.first(1));
}

}  // namespace

int main(int argc, char** argv) {
  const std::size_t size = argc < 4 ? 0 : std::strtoull(argv[2], nullptr, 10);
  const std::size_t count = argc < 4 ? 0 : std::strtoull(argv[3], nullptr, 10);
  if (size == 0 || count == 0) {
    std::fputs("usage: floor latency|bandwidth SIZE ITERATIONS [CONGESTION_CONTROL]\n", stderr);
    return 2;
  }
  const bool echo = std::string_view(argv[1]) == "latency";
  const char* congestion_control = argc > 4 ? argv[4] : "";

  sockaddr_in place{};
  place.sin_family = AF_INET;
  place.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* address = reinterpret_cast<sockaddr*>(&place);
  socklen_t length = sizeof place;
  const int listener = Socket(congestion_control);
  Require(bind(listener, address, length) == 0 && listen(listener, 1) == 0 &&
              getsockname(listener, address, &length) == 0,
          "floor: listen");
  const int client_end = Socket(congestion_control);
  Require(connect(client_end, address, length) == 0, "floor: connect");
  const int server_end = accept(listener, nullptr, nullptr);

  const pid_t server = fork();
  Require(server >= 0, "floor: fork");
  const bool client = server != 0;
  close(client ? server_end : client_end);
  const int fd = client ? client_end : server_end;
  Pin(client ? 1 : 0);
  std::vector<char> buffer(size, 1);

  Exchange(fd, client, echo, buffer, (count / 10) + 1);
  const auto start = std::chrono::steady_clock::now();
  Exchange(fd, client, echo, buffer, count);
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  if (!client) return 0;
  std::printf("%.4f\n", time.count() / static_cast<double>(echo ? 2 * count : count));
  waitpid(server, nullptr, 0);
}
