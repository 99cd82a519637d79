// overlap server HOST:PORT | client HOST:PORT ROUNDS
//
// How long a 64 MiB message takes between two workers that have progress threads, while both
// applications wait for it and while both sleep. The client prints the two times of each round, in
// microseconds. A sleeper makes no call until the progress thread has told it of the end.
#include <towline/towline.h>

#include <chrono>
#include <future>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::size_t kBytes = std::size_t{64} << 20;
constexpr towline::Tag kReady = 1;
constexpr towline::Tag kData = 2;

template <typename Outcome>
Outcome Must(Outcome outcome) {
  if (outcome.ok()) return outcome;
  if constexpr (requires { outcome.status(); }) {
    throw std::runtime_error(outcome.status().ToString());
  } else {
    throw std::runtime_error(outcome.status.ToString());
  }
}

void Finish(towline::Request request, bool sleeps) {
  if (sleeps) {
    std::promise<void> end;
    const std::future<void> ended = end.get_future();
    request.OnComplete([end = std::move(end)](const auto&) mutable { end.set_value(); });
    ended.wait();
  }
  static_cast<void>(Must(request.Wait()));
}

void Serve(towline::Worker& worker, const std::string& address, towline::MutableBytes buffer) {
  towline::Endpoint client;
  const auto listener =
      Must(worker.Listen(address, [&](auto request) { client = request.Accept(); }));
  std::cout << "listening on " << listener->host_port() << '\n' << std::flush;
  while (!client) worker.Wait();
  for (towline::Completion asked; (asked = client.Receive(kReady).Wait()).ok();) {
    towline::Request receive = client.Receive(kData, buffer);
    Finish(client.Send(kReady), /*sleeps=*/false);
    Finish(std::move(receive), asked.envelope.immediate != 0);
  }
}

void Measure(towline::Endpoint server, int rounds, towline::Bytes data) {
  // The first round only warms up.
  for (int round = 0; round <= rounds; ++round) {
    for (const bool sleeps : {false, true}) {
      Finish(server.Send(kReady, towline::Bytes(), {.immediate = sleeps ? 1U : 0U}), false);
      Finish(server.Receive(kReady), false);
      const Clock::time_point start = Clock::now();
      Finish(server.Send(kData, data), sleeps);
      if (round != 0) std::cout << (Clock::now() - start) / 1us << (sleeps ? '\n' : ' ');
    }
  }
  Finish(server.Close(), false);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  std::vector<std::byte> buffer(kBytes, std::byte{1});
  towline::Worker worker = *Must(towline::Worker::Create({.progress_thread = true}));
  if (arguments.at(0) == "server") {
    Serve(worker, arguments.at(1), buffer);
  } else {
    Measure(*Must(worker.Connect(arguments.at(1))), std::stoi(arguments.at(2)), buffer);
  }
} catch (const std::exception& error) {
  std::cerr << "overlap: " << error.what() << '\n';
  return 1;
}
