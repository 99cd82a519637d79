#include "transport/shm/arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <cstring>

namespace towline::shm {
namespace {

class ArenaPages final : public core::SharedPages {
 public:
  ArenaPages(std::shared_ptr<const Arena> arena, std::uint64_t place, Mapping mapping,
             std::size_t size)
      : arena_(std::move(arena)), place_(place), mapping_(std::move(mapping)), size_(size) {}
  ~ArenaPages() override {
    if (!moved_) header().open = 0;
    Free(place_, mapping_.bytes().size());
  }

  MutableBytes bytes() const override { return mapping_.bytes().subspan(PageSize(), size_); }
  std::uint64_t place() const override { return place_; }

  void Open(const core::RegionToken& token, core::Rights rights) override {
    header().token = token[1];
    header().size = size_;
    header().may_get = rights.get ? 1 : 0;
    header().may_put = rights.put ? 1 : 0;
    header().may_atomic = rights.atomic ? 1 : 0;
    header().open = token[0];
  }

  void Revoke() override {
    header().open = 0;
    if (header().visited != 0) MoveToPrivatePages();
  }

 private:
  // So that moving a region never takes much more memory than it had.
  static constexpr std::size_t kMovedAtOnce = std::size_t{16} << 20;

  RegionHeader& header() const { return mapping_.As<RegionHeader>(); }

  // Fresh pages take the place of the shared ones, and get what those held, but for their holes.
  void MoveToPrivatePages() {
    const MutableBytes all = mapping_.bytes();
    // Replacing a whole mapping needs no more of anything.
    moved_ = mmap(all.data(), all.size(), PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) != MAP_FAILED;
    const int fd = arena_->fd();
    const auto end = static_cast<off_t>(place_ + all.size());
    for (auto at = static_cast<off_t>(place_ + PageSize());
         moved_ && (at = lseek(fd, at, SEEK_DATA)) >= 0 && at < end;) {
      const off_t size = std::min({lseek(fd, at, SEEK_HOLE) - at, end - at, off_t{kMovedAtOnce}});
      const auto offset = static_cast<std::uint64_t>(at);
      const ssize_t read = pread(fd, &all[offset - place_], static_cast<std::size_t>(size), at);
      if (read <= 0) return;
      Free(offset, static_cast<std::size_t>(read));
      at += read;
    }
  }

  void Free(std::uint64_t offset, std::size_t size) const {
    fallocate(arena_->fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
              static_cast<off_t>(size));
  }

  const std::shared_ptr<const Arena> arena_;
  const std::uint64_t place_;
  const Mapping mapping_;
  const std::size_t size_;
  bool moved_ = false;
};

}  // namespace

Result<std::shared_ptr<Arena>> Arena::Create() {
  Result<core::UniqueFd> memory = CreateMemory("towline-regions", PageSize());
  if (!memory.ok()) return memory.status();
  Result<Mapping> header = Mapping::Create(memory->get(), 0, PageSize(), Mapping::Mode::kReadWrite);
  if (!header.ok()) return header.status();
  return std::make_shared<Arena>(*std::move(memory), *std::move(header));
}

std::unique_ptr<core::SharedPages> Arena::Allocate(std::size_t size) {
  // The kernel would grant any size, where for private memory it refuses the absurd.
  struct sysinfo host{};
  sysinfo(&host);
  if (size / host.mem_unit > host.totalram) return nullptr;
  const std::size_t page = PageSize();
  const std::size_t footprint = page + ((size + page - 1) / page * page);
  if (!Grow(fd(), end_ + footprint)) return nullptr;
  const std::uint64_t place = std::exchange(end_, end_ + footprint);
  Result<Mapping> mapping = Mapping::Create(fd(), place, footprint, Mapping::Mode::kReadWrite);
  if (!mapping.ok()) return nullptr;
  return std::make_unique<ArenaPages>(shared_from_this(), place, *std::move(mapping), size);
}

}  // namespace towline::shm
