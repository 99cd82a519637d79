// The real UD engine under a toy application, with the network and the clock left to the test.
#pragma once

#include <cstdint>
#include <deque>
#include <stdexcept>
#include <string>
#include <vector>

#include "transport/ib_ud/engine/dispatch.h"

namespace towline::test {

using Wire = std::vector<std::byte>;

Wire ToWire(const ud::Packet& packet);
ud::Header HeaderOf(const Wire& wire);
std::string Describe(const Wire& wire);

// An exception, so that whoever catches it can say how it came about.
inline void Require(bool holds, const char* broken) {
  if (!holds) throw std::logic_error(broken);
}

// What the application does with its end of a connection.
struct Script {
  std::uint32_t sends = 0;  // Segments.
  std::uint32_t expects = 0;
  bool hangs_up = false;  // Once it has done both.
};

// The connections of one queue pair. Each segment names its sender and its place in the stream, and
// one that is delivered twice, out of order or to the wrong connection throws.
class Host {
 public:
  struct Spec {
    std::uint32_t number = 0;  // Unlike any other host's.
    ud::Psn first_psn = 0;
    Script when_called{};
    int buffers = 512;
  };

  struct End : ud::Connection {
    End(ud::Commons& commons, ud::Incarnation id, ud::Psn first, Script script, bool dialled)
        : Connection(commons, id, first), script(script), dialled(dialled) {}
    bool ended() const { return state() == State::kEnded; }
    bool ended_as(Ending how) const { return ended() && ending() == how; }

    const Script script;
    const bool dialled;
    bool opened = false;
    std::uint32_t sent = 0;
    std::uint32_t received = 0;
  };

  static std::uint32_t NumberOf(ud::Incarnation id) {
    return static_cast<std::uint32_t>(static_cast<std::uint64_t>(id) >> 32);
  }

  explicit Host(const Spec& spec);
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;

  void Dial(Script script, core::Instant now);
  void Receive(Wire wire, core::Instant now);
  core::Instant deadline() const;
  void OnTimeout(core::Instant now);
  std::vector<Wire> TakeOutput() { return std::exchange(output_, {}); }

  const std::deque<End>& ends() const { return ends_; }
  const core::PacketCounters& counters() const { return counters_; }
  const ud::Commons& commons() const { return commons_; }
  // Datagrams that the engine has not given back.
  int held() const;

 private:
  struct Arrival : ud::Datagram {
    Wire wire;
    bool held = false;
  };

  End& AddEnd(Script script, bool dialled);
  void Service(End& end, core::Instant now);
  void ReleaseSpent();

  const Spec spec_;
  core::BlockPool pool_;
  core::PacketCounters counters_;
  ud::Commons commons_;
  std::deque<Arrival> arrivals_;
  std::vector<Arrival*> free_;
  std::deque<End> ends_;
  std::vector<Wire> output_;
};

}  // namespace towline::test
