// A transport for tests: byte pipes within one process, on a virtual clock.
#pragma once

#include <cstdint>
#include <memory>

#include "core/worker/platform.h"

namespace towline::test {

// Its lanes use TCP's framing code. Each read and write moves a random number of bytes, so frames
// are cut at every kind of place. One thread drives all of its workers.
class MemoryNetwork {
 public:
  struct State;

  // `stream` selects the random cuts.
  explicit MemoryNetwork(std::uint64_t stream = 0);

  // Its clock, and a transport called "memory", whose listeners' addresses are "memory:PORT".
  core::Platform platform();

  // Time stands still between calls to Advance.
  Duration now() const;
  void Advance(Duration time);

  // Resets the connection that carries the n-th byte from now, just before that byte.
  void ResetAt(std::uint64_t n);
  // Resets each of the next `count` connections as soon as it is made.
  void ResetConnections(int count);

  std::uint64_t bytes_carried() const;
  int connections_made() const;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace towline::test
