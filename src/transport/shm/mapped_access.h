#pragma once

#include <vector>

#include "transport/shm/guarded_access.h"
#include "transport/shm/peer_arena.h"
#include "transport/shm/segment.h"
#include "transport/shm/window_reader.h"

namespace towline::shm {

// Executes puts, gets and atomics on a peer's arena, and reads its windows, with our own CPU and
// none of the peer's.
class MappedAccess final : public core::RemoteAccess {
 public:
  // Its lane. Neither method makes an upcall.
  class Owner {
   public:
    // If it is not, the lane fails.
    virtual bool CheckPeerIsThere() = 0;
    // Report must be called before the worker next sleeps.
    virtual void OnPosted() = 0;

   protected:
    ~Owner() = default;
  };

  MappedAccess(Owner& owner, PeerArena& arena, ArenaHeader& our_header, Segment& ours,
               const Segment& theirs, int process)
      : owner_(owner),
        arena_(arena),
        ours_(ours),
        theirs_(theirs),
        windows_(arena, our_header, ours, theirs, process) {}

  Executed ExecuteNow(const core::Work& work, std::uint64_t& fetched) override;
  std::size_t Post(const core::Work& work, core::WorkToken& token) override;
  void Commit() override { owner_.OnPosted(); }
  void Reclaim(const core::WorkToken& token) override;

  // Makes upcalls. Returns whether work was turned away since the last call.
  bool Report();
  // For good, even from within Report.
  void Close() { outcomes_.clear(); }

 private:
  struct Outcome {
    core::WorkToken* token;  // Null once abandoned.
    Status status;
    std::size_t size;
    std::uint64_t fetched;
  };

  Status Execute(const core::Work& work, Stores stores, std::uint64_t& fetched);
  Guarded Touch(const PeerArena::Region& region, const core::Work& work, Stores stores,
                std::uint64_t& fetched);

  Owner& owner_;
  PeerArena& arena_;
  Segment& ours_;
  const Segment& theirs_;
  WindowReader windows_;
  std::vector<Outcome> outcomes_;
  std::size_t spent_ = 0;  // Since the last report.
  // The size of the latest access, and what is left of it, by which its next part is known.
  std::size_t whole_ = 0;
  std::size_t unposted_ = 0;
  bool turned_away_ = false;
};

}  // namespace towline::shm
