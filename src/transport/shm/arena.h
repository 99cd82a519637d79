#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "core/lane/remote_access.h"
#include "transport/shm/mapping.h"

namespace towline::shm {

// The first page of an arena.
struct ArenaHeader {
  // Set by whoever has rung a bell, so that an owner that is awake need not ask the kernel.
  std::atomic<std::uint32_t> rung;
};

// The page in front of each region of an arena.
struct RegionHeader {
  // Either side writes its own word and then reads the other's. So an owner that finds a region
  // unvisited knows that every later visitor finds it revoked.
  std::atomic<std::uint64_t> open;  // The token's first word, which is cleared to revoke it.
  std::atomic<std::uint64_t> visited;
  std::uint64_t token;  // Its second word.
  std::uint64_t size;
  std::uint8_t may_get;
  std::uint8_t may_put;
  std::uint8_t may_atomic;
};

// One shared memory that holds all of a worker's allocated regions, so that they take no
// descriptors, and a peer maps one without asking. No place in it is used twice.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  static Result<std::shared_ptr<Arena>> Create();
  Arena(core::UniqueFd memory, Mapping header)
      : memory_(std::move(memory)), header_(std::move(header)) {}

  int fd() const { return memory_.get(); }
  ArenaHeader& header() const { return header_.As<ArenaHeader>(); }
  // Null on failure.
  std::unique_ptr<core::SharedPages> Allocate(std::size_t size);

 private:
  const core::UniqueFd memory_;
  const Mapping header_;
  std::uint64_t end_ = PageSize();
};

}  // namespace towline::shm
