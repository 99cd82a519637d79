// One process of a soak: verified random traffic with whoever is there.
#pragma once

#include <deque>
#include <list>
#include <map>

#include "support/random.h"
#include "support/testbed.h"

namespace towline::test {

class Talker {
 public:
  Talker(Worker& worker, std::uint64_t random_stream);

  // What the others need to know of it.
  std::string Card();
  void Learn(std::size_t rank, const std::string& card);

  // While it rests it closes every endpoint, and opens none.
  void Step(bool resting);
  bool idle() const { return talks_.empty() && worker_.counters().endpoints == 0; }

  std::uint64_t verified() const { return verified_; }
  std::uint64_t talks_ended() const { return talks_ended_; }
  std::size_t most_talks_at_once() const { return most_talks_; }

 private:
  struct Transfer {
    Buffer buffer;
    std::uint64_t offset = 0;
    Request request{};
  };
  // Each message has its number, so that a gap shows.
  struct Talk {
    Endpoint endpoint;
    std::uint32_t sent = 0;
    std::uint32_t received = 0;
    std::deque<Transfer> sends{};
    std::deque<Transfer> receives{};
    std::deque<Transfer> gets{};
    Request close{};
    bool was_refused = false;
  };
  struct Peer {
    Address address;
    RemoteKey key;
  };

  void Keep(Endpoint endpoint);
  void Speak(Talk& talk);
  // Returns whether it is over.
  bool Listen(Talk& talk);
  // They may end with `also`, or as any may.
  static void Reap(std::deque<Transfer>& transfers, Code also,
                   const std::function<void(const Transfer&, const Completion&)>& check);

  Worker& worker_;
  Random random_;
  Region region_;
  std::map<std::size_t, Peer> peers_;
  std::list<Talk> talks_;
  std::chrono::steady_clock::time_point next_call_;
  std::uint64_t verified_ = 0;
  std::uint64_t talks_ended_ = 0;
  std::size_t most_talks_ = 0;
};

}  // namespace towline::test
