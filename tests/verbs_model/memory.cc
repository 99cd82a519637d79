// Registrations, memory windows, and the keys to both.
#include <sys/mman.h>
#include <unistd.h>

#include "support/failing_allocations.h"
#include "verbs_model/allocation.h"
#include "verbs_model/timing.h"

namespace towline::model {
namespace {

constexpr std::uintptr_t kPage = 4096;
constexpr unsigned kRemote =
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

bool Covers(std::uint64_t start, std::size_t length, std::uint64_t address, std::size_t size) {
  return address - start <= length && size <= length - (address - start);
}

std::uint32_t IndexOfWindow(std::uint32_t key) { return (key & ~Mw::kKeyBit) >> 8; }

ibv_mw* AllocateWindow(ibv_pd* pd, ibv_mw_type type) {
  const test::SpareAllocations model;
  Nic& nic = Of(pd->context).nic();
  if (!nic.spec.driver.has_windows || type != IBV_MW_TYPE_1) return Refuse(EOPNOTSUPP);
  auto* mw = Allocate<Mw>();
  if (mw == nullptr) return nullptr;
  Spend(Costs::kCommand);
  const std::uint32_t index = LowestFree(nic.windows);
  static_cast<ibv_mw&>(*mw) = {pd->context, pd, Mw::kKeyBit | (index << 8), 0, type};
  nic.windows[index] = mw;
  ++UsersOf(pd);
  return mw;
}

void Rebind(Mw& mw, const ibv_mw_bind_info& to) {
  if (mw.bound.mr != nullptr) --static_cast<Mr*>(mw.bound.mr)->windows;
  mw.bound = to.length == 0 ? ibv_mw_bind_info{} : to;
  if (mw.bound.mr != nullptr) ++static_cast<Mr*>(mw.bound.mr)->windows;
}

int FreeWindow(ibv_mw* handle) {
  auto* mw = static_cast<Mw*>(handle);
  Rebind(*mw, {});
  Of(mw->context).nic().windows.erase(IndexOfWindow(mw->rkey));
  --UsersOf(mw->pd);
  return Free(mw);
}

int BindWindow(ibv_qp* handle, ibv_mw* window, ibv_mw_bind* bind) {
  const test::SpareAllocations model;
  Qp& qp = static_cast<Qp&>(*handle);
  const ibv_mw_bind_info& to = bind->bind_info;
  const auto* mr = static_cast<const Mr*>(to.mr);
  EXPECT_NE(mr, nullptr) << "irdma and soft-RoCE would crash";
  if (qp.nic().unplugged) return EIO;
  if (mr == nullptr || qp.kind != Qp::Kind::kRc || qp.state != IBV_QPS_RTS) return EINVAL;
  if (to.length > std::uint64_t{1} << 31) return EOPNOTSUPP;  // As mlx5.
  if (qp.occupied == qp.limits.max_send_wr) return ENOMEM;
  ++Current()->tally.binds;
  Spend(Costs::kBind);
  const bool changes = (to.mw_access_flags & ~unsigned{IBV_ACCESS_REMOTE_READ}) != 0;
  const bool allowed = (mr->access & IBV_ACCESS_MW_BIND) != 0 &&
                       (!changes || (mr->access & IBV_ACCESS_LOCAL_WRITE) != 0) &&
                       Covers(mr->iova, mr->length, to.addr, to.length);
  ibv_wc completion{};
  completion.wr_id = bind->wr_id;
  completion.status = allowed ? Current()->faults.binds : IBV_WC_MW_BIND_ERR;
  if (completion.status == IBV_WC_SUCCESS) {
    Rebind(static_cast<Mw&>(*window), to);
    window->rkey = ibv_inc_rkey(window->rkey);
  }
  ++qp.occupied;
  Push(qp.send_cq, {completion, &qp, 1, false});
  if (completion.status != IBV_WC_SUCCESS) EnterError(qp);
  return 0;
}

std::byte* ThroughWindow(const Qp& qp, std::uint32_t key, std::uint64_t address, std::size_t size,
                         unsigned access) {
  const auto found = qp.nic().windows.find(IndexOfWindow(key));
  if (found == qp.nic().windows.end()) return nullptr;
  const Mw& mw = *found->second;
  const auto* mr = static_cast<const Mr*>(mw.bound.mr);
  const bool ok = mr != nullptr && mw.rkey == key && mw.pd == qp.pd &&
                  (mw.bound.mw_access_flags & access) == access &&
                  (qp.nic().spec.soft ? Covers(mr->iova, mr->length, address, size)
                                      : Covers(mw.bound.addr, mw.bound.length, address, size));
  return ok ? mr->pages + (address - mr->iova) : nullptr;
}

}  // namespace

ibv_mr* Register(ibv_pd* pd, void* address, std::size_t size, std::uint64_t iova, unsigned access) {
  const auto& peer_memory = Current()->faults.peer_memory;
  if (void* on_bus = peer_memory ? peer_memory(address) : nullptr) address = on_bus;
  const auto start = reinterpret_cast<std::uintptr_t>(address);
  Nic& nic = Of(pd->context).nic();
  const unsigned changes = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
  if (size == 0 || (start - iova) % kPage != 0 ||
      ((access & IBV_ACCESS_LOCAL_WRITE) == 0 && (access & changes) != 0)) {
    return Refuse(EINVAL);
  }
  auto* mr = AllocatePinned<Mr>(pd->context, size);
  if (mr == nullptr) return nullptr;
  const bool writable = (access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)) != 0;
  if (madvise(static_cast<std::byte*>(address) - (start % kPage), (start % kPage) + size,
              writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) != 0) {
    Free(mr);
    return Refuse(EFAULT);
  }
  Spend(Costs::Registration(size));
  std::uint32_t key =
      nic.spec.first_key + (nic.spec.driver.reuses_keys_at_once ? 0 : nic.keys_made++);
  while (nic.registrations.contains(key)) ++key;
  static_cast<ibv_mr&>(*mr) = {pd->context, pd, address, size, 0, key, key};
  mr->pages = static_cast<std::byte*>(address);
  mr->iova = iova;
  mr->access = access;
  nic.registrations[key] = mr;
  mr->place = Current()->registrations.emplace(mr->pages, mr);
  Current()->longest_registration = std::max(Current()->longest_registration, mr->length);
  ++Current()->tally.registrations;
  if ((access & IBV_ACCESS_RELAXED_ORDERING) != 0) Current()->tally.relaxed_bytes += size;
  ++UsersOf(pd);
  return mr;
}

// The descriptor is as the CUDA model makes them.
ibv_mr* RegisterDmaBuf(ibv_pd* pd, std::uint64_t offset, std::size_t size, std::uint64_t iova,
                       int fd, int access) {
  if (!Current()->faults.takes_dma_bufs) return Refuse(EOPNOTSUPP);
  // As the kernel's uverbs_std_types_mr.c.
  const auto flags = static_cast<unsigned>(access);
  if ((flags & ~(kRemote | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING)) != 0)
    return Refuse(EINVAL);
  void* pages =
      mmap(nullptr, offset + size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, lseek(fd, 0, SEEK_CUR));
  if (pages == MAP_FAILED) return Refuse(EBADF);
  std::shared_ptr<void> mapping(pages,
                                [length = offset + size](void* start) { munmap(start, length); });
  auto* mr =
      static_cast<Mr*>(Register(pd, static_cast<std::byte*>(pages) + offset, size, iova, flags));
  if (mr != nullptr) mr->dma_buf = std::move(mapping);
  return mr;
}

int Deregister(ibv_mr* handle) {
  auto* mr = static_cast<Mr*>(handle);
  Of(mr->context).nic().registrations.erase(mr->lkey);
  Current()->registrations.erase(mr->place);
  if ((mr->access & IBV_ACCESS_RELAXED_ORDERING) != 0) Current()->tally.relaxed_bytes -= mr->length;
  --UsersOf(mr->pd);
  return Free(mr, mr->windows);
}

// A registration keeps its pages, whatever is mapped at their addresses afterwards.
void KeepPinnedPages(const void* address, std::size_t size) {
  const auto* start = static_cast<const std::byte*>(address);
  const auto& all = Current()->registrations;
  for (auto next = all.lower_bound(start + size); next != all.begin();) {
    const auto [registered_at, mr] = *--next;
    if (registered_at + Current()->longest_registration <= start) break;
    if (mr->pages >= start + size || mr->pages + mr->length <= start) continue;
    mr->unmapped_pages.assign(mr->pages, mr->pages + mr->length);
    mr->pages = mr->unmapped_pages.data();
  }
}

void InstallWindows(ibv_context_ops& operations) {
  operations.alloc_mw = AllocateWindow;
  operations.bind_mw = BindWindow;
  operations.dealloc_mw = FreeWindow;
}

std::byte* Translate(const Qp& qp, std::uint32_t key, std::uint64_t address, std::size_t size,
                     unsigned access) {
  const bool remote = (access & kRemote) != 0;
  if ((key & Mw::kKeyBit) != 0) {
    return remote ? ThroughWindow(qp, key, address, size, access) : nullptr;
  }
  const auto found = qp.nic().registrations.find(key);
  if (found == qp.nic().registrations.end()) return nullptr;
  const Mr& mr = *found->second;
  const std::uint64_t start = remote || qp.nic().spec.driver.local_work_uses_iova
                                  ? mr.iova
                                  : reinterpret_cast<std::uintptr_t>(mr.addr);
  const bool ok =
      mr.pd == qp.pd && (mr.access & access) == access && Covers(start, mr.length, address, size);
  return ok ? mr.pages + (address - start) : nullptr;
}

}  // namespace towline::model
