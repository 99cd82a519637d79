// A transport for tests: byte pipes within one process, on a virtual clock.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/worker/platform.h"

namespace towline::test {

// Its lanes use TCP's framing code. Each read and write moves a random number of bytes, so frames
// are cut at every kind of place. One thread drives all of its workers.
class MemoryNetwork {
 public:
  struct State;
  struct Connection {
    struct Direction {
      std::vector<std::byte> bytes;
      bool finished = false;
      int frames_read = 0;
    };

    Direction to_server;
    Direction to_client;
    bool reset = false;
    std::size_t client_host = 0;
    std::size_t server_host = 0;
    std::uint8_t link = 0;
    bool firewalled = false;
    bool joins = false;  // Its hello asks to join a session.
  };

  // `stream` selects the random cuts.
  explicit MemoryNetwork(std::uint64_t stream = 0);

  // Its clock, and a transport called "memory", whose listeners' addresses are "memory:PORT".
  // Workers that are given one number count as one host, for the faults below.
  core::Platform platform(std::size_t host = 0);

  // Time stands still between calls to Advance.
  Duration now() const;
  void Advance(Duration time);

  // Resets the connection that carries the n-th byte from now, just before that byte.
  void ResetAt(std::uint64_t n);
  // Resets each of the next `count` connections as soon as it is made.
  void ResetConnections(int count);
  void ResetNothing();
  void ResetAllOf(std::size_t host);
  // Nothing gets from it to another host, or back. A lane fails after its worker's peer_timeout.
  void Isolate(std::size_t host, bool isolated);

  // Every acceptor has a contact on each link, and a listener's address is on link 0.
  void SetLinks(std::uint8_t count);
  // It then carries nothing. A lane on it stalls, and fails after its worker's peer_timeout.
  void Cut(std::uint8_t link, bool cut);
  // For each direction of each connection.
  void Shape(std::uint8_t link, std::size_t bytes_per_millisecond);
  // What that host dials is never answered, as behind a firewall.
  void ForbidDialling(std::size_t host);
  // Resets the n-th of the connections whose loss must be survived, if there are any: all but those
  // that are still opening an endpoint.
  void ResetSurvivable(std::uint64_t n);

  // A connection whose one end is the test's. Accept returns null if nobody has called.
  std::shared_ptr<Connection> Dial(std::uint16_t port);
  void Listen(std::uint16_t port);
  std::shared_ptr<Connection> Accept();

  std::uint64_t bytes_carried() const;
  int connections_made() const;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace towline::test
