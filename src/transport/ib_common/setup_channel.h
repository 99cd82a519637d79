#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "core/base/clock.h"
#include "transport/ib_common/datagram_queue.h"

namespace towline::ib {

// Requests and replies over a small UD queue pair, for setting up connections with no TCP. It may
// block for a moment, so it belongs on a sideline.
//
// Each packet has an explicit type, and the random id of its exchange. A request is repeated until
// its own reply arrives, and nothing else counts as one. The answering side keeps no state here:
// its client must answer a repeated request as it did the first. Whatever fits no exchange is
// dropped.
class SetupChannel {
 public:
  using Id = std::uint64_t;
  using Body = std::vector<std::byte>;

  static constexpr std::size_t kMaxPacket = 256;  // The smallest MTU.
  static constexpr std::size_t kMaxBody = kMaxPacket - 32;

  class Client {
   public:
    // With no reply for now, the asker learns that we live, and asks again.
    virtual std::optional<Body> OnRequest(const DatagramAddress& from, Bytes request) = 0;
    // Once for each Ask that is not cancelled. Silence fails it with Code::kRefused and ETIMEDOUT.
    virtual void OnOutcome(Id id, const Result<Bytes>& reply) = 0;

   protected:
    ~Client() = default;
  };

  SetupChannel(const Device& device, std::launch launch, const core::Clock& clock,
               Duration patience, Client& client)
      : device_(device),
        clock_(clock),
        patience_(patience),
        client_(client),
        paths_(device, launch) {}

  // Must succeed before any other call.
  Status Open();
  // These two are for any thread.
  DatagramAddress address() const { return queue_->address(); }
  Paths& paths() { return paths_; }

  Id Ask(const DatagramAddress& peer, Body request);
  void Cancel(Id id);

  // Takes in packets and sends those that are due. Returns when it is next due.
  core::Instant Step();
  // Readable when it is due earlier.
  int fd() const { return queue_->cq().fd(); }

 private:
  enum class Type : std::uint8_t { kRequest = 1, kReply = 2, kWait = 3 };

  struct Exchange {
    DatagramAddress peer;
    Body request;
    core::Instant due{};
    Duration interval{};
    Duration silence{};  // The sum of intervals, so that a stall of ours does not count (G6).
  };

  void Receive();
  void OnPacket(Bytes packet, std::uint32_t sender_qp);
  Status Repeat(Id id, Exchange& exchange);
  void Send(const Path& path, std::uint32_t qp, Type type, Id id, Bytes body);

  const Device& device_;
  const core::Clock& clock_;
  const Duration patience_;
  Client& client_;
  Paths paths_;
  std::unique_ptr<DatagramQueue> queue_;
  std::map<Id, Exchange> asking_;
  std::set<std::pair<core::Instant, Id>> schedule_;
};

}  // namespace towline::ib
