// The exchanges of `towline perf` with no library. The client runs on CPU 1, the server on CPU 0.
#pragma once

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <span>
#include <string_view>
#include <vector>

namespace floor_bench {

struct Plan {
  bool echo;
  std::size_t size;
  std::size_t count;
};

inline void Require(bool ok, const char* what) {
  if (ok) return;
  std::perror(what);
  _exit(1);
}

// Forks, and returns the client's microseconds per message, one way. `open(bool client)` gives each
// process its end, which has Send and Receive.
double Time(const Plan& plan, const auto& open) {
  std::vector<char> buffer(plan.size);
  const pid_t server = fork();
  Require(server >= 0, "floor: fork");
  const bool client = server != 0;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  cpu_set_t cpus{};
  CPU_SET(client ? 1U : 0U, &cpus);
  Require(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "floor: pin");
  buffer.assign(plan.size, 1);  // Each its own pages.
  auto end = open(client, client ? server : getppid());

  const auto move = [&](bool out, std::span<char> data) {
    out ? end.Send(data) : end.Receive(data);
  };
  // Returns once the server has confirmed the last message.
  const auto exchange = [&](std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      move(client, buffer);
      if (plan.echo) move(!client, buffer);
    }
    move(!client, std::span(buffer).first(1));
  };
  exchange((plan.count / 10) + 1);
  const auto start = std::chrono::steady_clock::now();
  exchange(plan.count);
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  if (!client) {
    for (;;) pause();  // The client may still be reading its memory.
  }
  kill(server, SIGKILL);
  waitpid(server, nullptr, 0);
  return time.count() / static_cast<double>(plan.echo ? 2 * plan.count : plan.count);
}

// Where the server's socket is: the path of a network namespace, and an IPv4 address there.
struct Place {
  const char* network = nullptr;
  const char* address = "127.0.0.1";
};

// Busy-polled sockets. An empty congestion control is the system's.
double TimeSockets(const Plan& plan, std::string_view congestion_control, const Place& server);
// One shared cache line each way, for up to 56 bytes.
double TimeCacheLine(const Plan& plan);
// Both sides copy, through a shared ring.
double TimeRing(const Plan& plan);
// The receiver copies once, by process_vm_readv.
double TimeReadv(const Plan& plan);

}  // namespace floor_bench
