// overlap server HOST:PORT | client HOST:PORT ROUNDS
//
// How long a 64 MiB message takes between two workers that have progress threads, while both
// applications wait for it and while both sleep. The client prints the two times of each round, in
// microseconds. Each look of a sleeper takes the CPU from its progress thread. So the client first
// sleeps for as long as waiting took, and the server for twice that. This only adds to the figure.
#include <towline/towline.h>

#include <chrono>
#include <cstdint>
#include <iostream>
#include <stdexcept>
#include <string>
#include <thread>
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

// With no `nap`, it waits.
void Finish(towline::Request request, std::chrono::microseconds nap = {}) {
  for (; nap != 0us && !request.done(); nap = 50us) std::this_thread::sleep_for(nap);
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
    Finish(client.Send(kReady));
    Finish(std::move(receive), 2 * asked.envelope.immediate * 1us);
  }
}

void Measure(towline::Endpoint server, int rounds, towline::Bytes data) {
  // The first round only warms up.
  for (int round = 0; round <= rounds; ++round) {
    std::uint32_t nap_us = 0;
    for (const bool sleeps : {false, true}) {
      Finish(server.Send(kReady, towline::Bytes(), {.immediate = nap_us}));
      Finish(server.Receive(kReady));
      const Clock::time_point start = Clock::now();
      Finish(server.Send(kData, data), nap_us * 1us);
      const auto time_us = (Clock::now() - start) / 1us;
      nap_us = static_cast<std::uint32_t>(time_us);
      if (round != 0) std::cout << time_us << (sleeps ? '\n' : ' ');
    }
  }
  Finish(server.Close());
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
