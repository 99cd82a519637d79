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
    header().open = 0;
    Free(place_, 2 * footprint());
  }

  MutableBytes bytes() const override { return mapping_.bytes().subspan(PageSize(), size_); }
  std::uint64_t place() const override { return place_; }

  void Open(const core::RegionToken& token, Rights rights) override {
    header().token = token[1];
    header().size = size_;
    header().may_get = rights.get ? 1 : 0;
    header().may_put = rights.put ? 1 : 0;
    header().may_atomic = rights.atomic ? 1 : 0;
    header().open = token[0];
  }

  void Revoke() override {
    header().open = 0;
    if (header().visited != 0) MoveToRefuge();
  }

 private:
  // So that moving a region never takes much more memory than it had.
  static constexpr std::size_t kMovedAtOnce = std::size_t{16} << 20;

  RegionHeader& header() const { return mapping_.As<RegionHeader>(); }

  std::size_t footprint() const { return mapping_.bytes().size(); }

  // The arena keeps a second place free behind each region, which no peer maps. The pages are
  // copied there, but for their holes, and then take the others' address in one step, so other
  // threads may go on reading.
  void MoveToRefuge() {
    const int fd = arena_->fd();
    const auto seek = [&](std::size_t offset, int whence) {
      const off_t found = lseek(fd, static_cast<off_t>(place_ + offset), whence);
      return found < 0 ? footprint() : static_cast<std::size_t>(found) - place_;
    };
    const auto refuge = [&](std::size_t offset) {
      return static_cast<off_t>(place_ + footprint() + offset);
    };
    std::byte* const pages = mapping_.bytes().data();
    std::size_t data = 0;  // What is left of the last run of pages in use.
    std::size_t hole = 0;
    for (std::size_t start = PageSize(), end = 0; start < footprint(); start = end) {
      end = std::min(start + kMovedAtOnce, footprint());
      for (data = std::max(data, start); data < end;) {
        if (data >= hole) {
          data = seek(data, SEEK_DATA);
          hole = seek(data, SEEK_HOLE);
          continue;
        }
        const ssize_t copied = pwrite(fd, pages + data, std::min(hole, end) - data, refuge(data));
        if (copied <= 0) return;
        data += static_cast<std::size_t>(copied);
      }
      if (mmap(pages + start, end - start, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd,
               refuge(start)) == MAP_FAILED) {
        return;
      }
      Free(place_ + start, end - start);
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
  if (!Grow(fd(), end_ + (2 * footprint))) return nullptr;
  const std::uint64_t place = std::exchange(end_, end_ + (2 * footprint));
  Result<Mapping> mapping = Mapping::Create(fd(), place, footprint, Mapping::Mode::kReadWrite);
  if (!mapping.ok()) return nullptr;
  return std::make_unique<ArenaPages>(shared_from_this(), place, *std::move(mapping), size);
}

}  // namespace towline::shm
