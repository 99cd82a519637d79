#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <list>
#include <set>

#include "support/random.h"
#include "support/testbed.h"

namespace towline::test {

// Random operations of every kind, both ways over one link. Each must succeed, once, in its order
// and with the right bytes, and nothing may touch its memory afterwards.
class VerifiedTraffic {
 public:
  VerifiedTraffic(Worker& client, Worker& server, Testbed::Link& link, std::size_t largest,
                  std::uint64_t random_stream = 0);

  // From now on the server sends nothing of its own, so it may be slow to notice a silent link.
  void KeepToPutsOfTheClient() { only_puts_ = true; }
  // Starts one, unless many are pending.
  void Start();
  // Checks those that have completed. Returns whether that was all.
  bool Check();
  std::uint64_t completed() const { return completed_; }
  // Keeps it busy until `done`, or for that long.
  void RunUntil(Testbed& bed, const std::function<bool()>& done);
  void RunFor(Testbed& bed, Duration time);
  // Waits for the rest, and checks the totals.
  void Finish(Testbed& bed);

 private:
  static constexpr std::size_t kSlots = 8;

  enum class Kind : std::uint8_t { kTagged, kActive, kPut, kGet, kAtomic };

  struct Side {
    Worker* worker = nullptr;
    Endpoint* endpoint = nullptr;
    placed::Buffer on_gpu;  // If the Testbed has buffers there.
    Region region;          // `largest` bytes to get, then as many for each slot to put to.
    Region counter;
    std::set<std::size_t> busy_slots;
    std::set<std::uint64_t> fetched;
  };
  struct Pending {
    Kind kind{};
    std::size_t from = 0;
    std::uint32_t number = 0;
    std::size_t slot = 0;
    placed::Buffer source;
    placed::Buffer destination;
    Region around_source;  // Some messages are sent from one.
    Request request;
    Request receive;
  };

  void StartMessage(Pending& pending, std::size_t size);
  void StartAccess(Pending& pending, std::size_t size);
  void OnActive(std::size_t from, Message message);
  bool Verify(Pending& pending);
  MutableBytes Slot(const Side& owner, std::size_t slot) const;

  const std::size_t largest_;
  Random random_;
  std::array<Side, 2> sides_;
  std::array<std::deque<Pending*>, 2> active_;  // On their way to a handler, by sender.
  std::list<Pending> pending_;
  std::deque<placed::Buffer> retired_;  // Poisoned.
  bool only_puts_ = false;
  std::uint32_t started_ = 0;
  std::uint64_t completed_ = 0;
};

}  // namespace towline::test
