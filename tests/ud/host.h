// The real UD engine under a toy application, with the network and the clock left to the test.
#pragma once

#include <cstdint>
#include <deque>
#include <stdexcept>
#include <string>
#include <vector>

#include "transport/ib_ud/engine/connection.h"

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
};

// The connections of one queue pair. Each segment names its sender and its place in the stream, and
// one that is delivered twice, out of order or to the wrong connection throws.
class Host {
 public:
  struct Spec {
    std::uint32_t number = 0;  // Unlike any other host's.
    ud::Psn first_psn = 0;
    int buffers = 512;
  };

  struct End : ud::Connection {
    End(ud::Context& context, std::uint64_t id, Script script)
        : Connection(context, id), id(id), script(script) {}
    // All has been sent, acknowledged and received.
    bool finished() const {
      return sent == script.sends && outbound().idle() && received == script.expects;
    }

    const std::uint64_t id;
    const Script script;
    std::uint64_t peer = 0;
    std::uint32_t sent = 0;
    std::uint32_t received = 0;
  };

  static std::uint32_t NumberOf(std::uint64_t id) { return static_cast<std::uint32_t>(id >> 48); }
  // As the control threads would. Both sides begin to send.
  static void Connect(Host& one, Script ones, Host& other, Script others, core::Instant now);

  explicit Host(const Spec& spec);
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;

  void Receive(Wire wire, core::Instant now);
  core::Instant deadline() const;
  void OnTimeout(core::Instant now);
  std::vector<Wire> TakeOutput() { return std::exchange(output_, {}); }
  void ForgetConnections() { ends_.clear(); }

  const std::deque<End>& ends() const { return ends_; }
  const core::PacketCounters& counters() const { return counters_; }
  // Packets that wait for a gap to fill.
  int held() const { return (spec_.buffers / 4) - context_.may_hold; }

 private:
  End& AddEnd(Script script);
  void Service(End& end, core::Instant now);

  const Spec spec_;
  core::BlockPool pool_;
  core::PacketCounters counters_;
  ud::Context context_;
  std::uint64_t ends_made_ = 0;
  std::deque<End> ends_;
  std::vector<Wire> output_;
};

}  // namespace towline::test
