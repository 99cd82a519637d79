// A worker inside the application's own epoll loop, beside a timer. Other threads post work to it.
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <towline/towline.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <iostream>
#include <memory>
#include <thread>

namespace {

using towline::Completion;
using towline::Endpoint;
using towline::Status;
using towline::Worker;

constexpr towline::Tag kNumberTag = 1;
constexpr int kThreads = 4;
constexpr int kNumbersEach = 1000;

// The buffer must last until the send completes, so the callback owns it.
void SendNumber(Endpoint& peer, int value) {
  auto number = std::make_unique<int>(value);
  towline::Request send = peer.Send(kNumberTag, std::as_bytes(std::span(number.get(), 1)));
  send.OnComplete([number = std::move(number)](const Completion& sent) {
    if (!sent.ok())
      std::cerr << "event_loop: " << *number << " was not sent: " << sent.status << '\n';
  });
}

// Adds up what arrives. Each completion posts the next receive.
struct Adder {
  void Receive(Endpoint& peer) {
    peer.Receive(kNumberTag, std::as_writable_bytes(std::span(&number, 1)))
        .OnComplete([this, &peer](const Completion& got) {
          status = got.status;
          if (!got.ok()) return;
          sum += number;
          if (--awaited != 0) Receive(peer);
        });
  }

  int awaited = kThreads * kNumbersEach;
  int number = 0;
  int sum = 0;
  Status status;
};

bool Watch(int epoll, int fd) {
  epoll_event event{.events = EPOLLIN, .data = {.fd = fd}};
  return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) == 0;
}

Status Run() {
  Adder adder;  // Before the worker, so that its buffer outlives the receive.
  towline::Result<Worker> worker = Worker::Create();
  if (!worker.ok()) return worker.status();
  Endpoint incoming;
  const auto listener = worker->Listen("127.0.0.1:0", [&](towline::ConnectionRequest request) {
    incoming = request.Accept();
    adder.Receive(incoming);
  });
  if (!listener.ok()) return listener.status();
  towline::Result<Endpoint> outgoing = worker->Connect(listener->host_port());
  if (!outgoing.ok()) return outgoing.status();
  outgoing->OnEnd([&adder](const Status& end) { adder.status = end; });

  const int epoll = epoll_create1(EPOLL_CLOEXEC);
  const int timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
  const itimerspec each_second{{1, 0}, {1, 0}};
  if (timerfd_settime(timer, 0, &each_second, nullptr) != 0 || !Watch(epoll, timer) ||
      !Watch(epoll, worker->fd())) {
    return {towline::Code::kUnavailable, "cannot set up epoll", errno};
  }

  // Other threads touch nothing of the worker's but Post. They are joined before it is destroyed.
  std::array<std::jthread, kThreads> producers;
  for (std::jthread& producer : producers) {
    producer = std::jthread([&] {
      for (int i = 1; i <= kNumbersEach; ++i)
        worker->Post([&outgoing, i] { SendNumber(*outgoing, i); });
    });
  }

  for (worker->Progress(); adder.awaited != 0 && adder.status.ok(); worker->Progress()) {
    // Arm comes last before sleeping. If it fails there is work, so only glance at the other
    // events.
    epoll_event event{};
    if (epoll_wait(epoll, &event, 1, worker->Arm() ? -1 : 0) != 1 || event.data.fd != timer)
      continue;
    std::uint64_t ticks = 0;
    if (read(timer, &ticks, sizeof ticks) > 0) std::cerr << adder.awaited << " to go\n";
  }
  close(timer);
  close(epoll);
  if (!adder.status.ok()) return adder.status;
  std::cout << "the sum is " << adder.sum << '\n';
  return outgoing->Close().Wait().status;
}

}  // namespace

int main() {
  const Status status = Run();
  if (!status.ok()) std::cerr << "event_loop: " << status << '\n';
  return status.ok() ? 0 : 1;
}
