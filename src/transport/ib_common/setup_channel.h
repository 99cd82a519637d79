#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "core/base/clock.h"
#include "transport/ib_common/datagram_socket.h"

namespace towline::ib {

// Requests and replies over UD, for setting up connections with no TCP.
//
// Each packet has an explicit type, and the random id of its exchange. A request is repeated until
// its own reply arrives, and nothing else counts as one. The answering side keeps no state here:
// its client must answer a repeated request as it did the first. Whatever fits no exchange is
// dropped.
class SetupChannel {
 public:
  using Id = std::uint64_t;
  using Body = std::vector<std::byte>;

  static constexpr std::size_t kMaxBody = DatagramSocket::kMaxPacket - 32;

  class Client {
   public:
    // With no reply for now, the asker learns that we live, and asks again.
    virtual std::optional<Body> OnRequest(const DatagramAddress& from, Bytes request) = 0;
    // Once for each Ask that is not cancelled. Silence fails it with Code::kRefused.
    virtual void OnOutcome(Id id, const Result<Bytes>& reply) = 0;

   protected:
    ~Client() = default;
  };

  SetupChannel(DatagramSocket& socket, const core::Clock& clock, Duration patience, Client& client)
      : socket_(socket), clock_(clock), patience_(patience), client_(client) {}

  void Ask(Id id, const DatagramAddress& peer, Body request);
  void Cancel(Id id) { asking_.erase(id); }

  // Takes in packets and sends those that are due. Returns when it is next due.
  core::Instant Step();

 private:
  enum class Type : std::uint8_t { kRequest = 1, kReply = 2, kWait = 3 };

  struct Exchange {
    DatagramAddress peer;
    Body request;
    core::Instant due{};
    Duration interval{};
    Duration silence{};  // The sum of intervals, so that a stall of ours does not count (G6).
  };

  void OnPacket(Bytes packet, std::uint32_t sender_qp);
  Status Repeat(Id id, Exchange& exchange);
  void Send(const DatagramAddress& to, Type type, Id id, Bytes body);

  DatagramSocket& socket_;
  const core::Clock& clock_;
  const Duration patience_;
  Client& client_;
  std::map<Id, Exchange> asking_;
  core::Instant next_due_ = core::kNever;
};

}  // namespace towline::ib
