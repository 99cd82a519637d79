#pragma once

#include <cstdint>

#include "core/lane/remote_access.h"
#include "transport/shm/arena.h"
#include "transport/shm/ring.h"

namespace towline::shm {

// Opens the buffers of large sends to the peer's WindowReader, where that one copy is faster than
// the ring's two. For an allocated region it always is. For other memory the kernel must pin each
// page, which wins only between cores that share no cache, so both ways are measured.
class WindowTable final : public core::Registrar {
 public:
  // Its lane.
  class Owner {
   public:
    // Returns once the peer has ended `access`, as its segment names it, or cannot go on with it.
    virtual void StopAccess(std::uint64_t access) = 0;

   protected:
    ~Owner() = default;
  };

  WindowTable(Owner& owner, Segment& ours, const Segment& theirs, const Arena& arena,
              const RingWriter& ring)
      : owner_(owner), ours_(ours), theirs_(theirs), arena_(arena), ring_(ring) {}

  core::TransportId id() const override { return core::TransportId::kNone; }
  // As Lane's.
  bool PrefersWindow(Bytes run);
  Result<core::Registration> Register(MutableBytes memory, Rights rights, Lifetime lifetime,
                                      core::Gpu* gpu) override;

 private:
  // The way that seems slower gets this much now and then, so that its cost stays known.
  static constexpr std::uint64_t kTrialBytes = std::uint64_t{1} << 20;
  static constexpr std::uint64_t kMostBetweenTrials = std::uint64_t{128} << 20;
  // A ring that has become slow gets this much, in which its PieceCopier may find a faster way.
  static constexpr std::uint64_t kBytesToAdapt = std::uint64_t{32} << 20;

  void Revoke(void* handle) override;
  Arena::Location Locate(Bytes run) const {
    return theirs_.maps_regions != 0 ? arena_.Locate(run) : Arena::Location();
  }

  Owner& owner_;
  Segment& ours_;
  const Segment& theirs_;
  const Arena& arena_;
  const RingWriter& ring_;
  std::uint32_t serial_ = 0;
  std::uint64_t by_kernel_ = 0;  // Bytes. The next two count those of the ring too.
  std::uint64_t ring_won_at_ = 0;
  std::uint64_t next_trial_ = 4 * kTrialBytes;
};

}  // namespace towline::shm
