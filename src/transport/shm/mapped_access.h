#pragma once

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "transport/shm/arena.h"

namespace towline::shm {

// Executes puts, gets and atomics on a peer's arena, with our own CPU and none of the peer's.
class MappedAccess final : public core::RemoteAccess {
 public:
  // The header is the peer's to change, so what bounds our accesses is kept here.
  struct Region {
    Mapping mapping;
    core::RegionToken token{};
    std::uint64_t size = 0;
    Rights rights;
  };
  // By user and place. All lanes share one bounded table, as a process has only so many mappings.
  using Regions = absl::flat_hash_map<std::pair<const MappedAccess*, std::uint64_t>, Region>;

  // `on_posted` must have Report called before the worker next sleeps.
  MappedAccess(core::UniqueFd arena, Regions& regions, absl::AnyInvocable<void()> on_posted)
      : arena_(std::move(arena)), regions_(regions), on_posted_(std::move(on_posted)) {}

  std::size_t Post(const core::Work& work, core::WorkToken& token) override;
  void Commit() override { on_posted_(); }
  void Abandon(const core::WorkToken& token) override;

  // Calls up. Returns whether work was turned away since the last call.
  bool Report();
  // For good, even from within Report.
  void Close();

 private:
  struct Outcome {
    core::WorkToken* token;  // Null once abandoned.
    Status status;
    std::size_t size;
    std::uint64_t fetched;
  };

  Result<const Region*> Find(const core::Work& work);
  Status Execute(const core::Work& work, std::uint64_t& fetched);

  core::UniqueFd arena_;
  Regions& regions_;
  absl::AnyInvocable<void()> on_posted_;
  std::vector<Outcome> outcomes_;
  std::size_t spent_ = 0;  // Since the last report.
  bool turned_away_ = false;
};

}  // namespace towline::shm
