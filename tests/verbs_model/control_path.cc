// Making, changing and destroying verbs objects.
#include <dlfcn.h>
#include <endian.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "support/failing_allocations.h"
#include "verbs_model/allocation.h"
#include "verbs_model/timing.h"

namespace towline::model {
namespace {

constexpr int kVectors = 8;

void ExpectOnControlThread(const char* call) {
  EXPECT_TRUE(Current()->tasks.empty() || Current()->in_turn) << call << " may block a worker";
}

bool IsOwn(const Nic& nic, const ibv_ah_attr& path) {
  return nic.spec.infiniband
             ? path.dlid == nic.lid
             : std::ranges::equal(path.grh.dgid.raw, nic.gids[path.grh.sgid_index].raw);
}

ibv_device** GetDeviceList(int* count) {
  auto* list = new ibv_device*[Current()->nics.size() + 1]();
  *count = 0;
  const std::string& only = Current()->faults.only_listed;
  for (Nic& nic : Current()->nics) {
    if (only.empty() || nic.spec.name == only) list[(*count)++] = &nic;
  }
  return list;
}

void FreeDeviceList(ibv_device** list) { delete[] list; }

ibv_context* OpenDevice(ibv_device* device) {
  auto* context = Allocate<Context>();
  if (context == nullptr) return nullptr;
  context->device = device;
  context->cmd_fd = -1;
  context->async_fd = context->events.fd();
  context->num_comp_vectors = kVectors;
  InstallOperations(context->ops);
  InstallWindows(context->ops);
  Current()->tally.opened_devices.insert(device->name);
  context->nic().contexts.push_back(context);
  return context;
}

int CloseDevice(ibv_context* handle) {
  Context& context = Of(handle);
  std::erase(context.nic().contexts, &context);
  return Free(&context, context.users + context.unacknowledged);
}

int QueryDevice(ibv_context* context, ibv_device_attr* out) {
  const DeviceSpec& spec = Of(context).nic().spec;
  *out = {};
  out->vendor_id = spec.soft ? 0xffffff : spec.driver.vendor;
  out->node_guid = static_cast<__be64>(getpid());  // Other tests may run beside this one.
  out->max_cqe = spec.driver.max_cqe;
  out->max_srq = spec.driver.has_shared_receives ? 1024 : 0;
  out->max_qp_rd_atom = spec.responder_depth;
  out->max_qp_init_rd_atom = spec.initiator_depth;
  out->atomic_cap = spec.driver.has_atomics ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE;
  out->phys_port_cnt = 1;
  return 0;
}

int QueryPort(ibv_context* context, std::uint8_t port, _compat_ibv_port_attr* compatible) {
  const Nic& nic = Of(context).nic();
  auto& out = *reinterpret_cast<ibv_port_attr*>(compatible);
  out.state = nic.spec.up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  out.active_mtu = nic.spec.mtu;
  out.max_mtu = IBV_MTU_4096;
  out.active_width = 2;  // Four lanes.
  const std::map<int, std::uint8_t> speeds{{40, 4}, {100, 32}, {200, 64}, {400, 128}};
  out.active_speed = speeds.at(nic.spec.gigabits_per_second);
  out.flags = nic.spec.requires_grh ? IBV_QPF_GRH_REQUIRED : 0;
  out.pkey_tbl_len = 16;
  out.gid_tbl_len = 16;
  out.max_msg_sz = nic.spec.max_message;
  out.lid = nic.lid;
  out.link_layer = nic.spec.infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
  return port == 1 ? 0 : EINVAL;
}

int QueryGid(ibv_context* context, std::uint32_t index, ibv_gid_entry* out) {
  const Nic& nic = Of(context).nic();
  if (index >= nic.gids.size() || nic.spec.gids[index].address.empty()) return ENODATA;
  if (!nic.spec.gids[index].readable) return EINVAL;
  *out = {nic.gids[index], index, 1, nic.spec.gids[index].type, nic.spec.gids[index].interface};
  return 0;
}

int QueryPartition(ibv_context* context, int index, __be16* key) {
  const std::vector<std::uint16_t>& keys = Of(context).nic().spec.partitions;
  *key = index < std::ssize(keys) ? htobe16(keys[static_cast<std::size_t>(index)]) : 0;
  return 0;
}

ibv_fork_status AskAboutForks() {
  if (!Current()->faults.forks_share_pinned_pages) return IBV_FORK_UNNEEDED;
  return Current()->tally.fork_guards == 0 ? IBV_FORK_DISABLED : IBV_FORK_ENABLED;
}

int GuardForks() {
  ++Current()->tally.fork_guards;
  return Current()->tally.registrations == 0 ? 0 : EINVAL;
}

ibv_pd* AllocatePd(ibv_context* context) {
  auto* pd = Allocate<Pd>();
  if (pd == nullptr) return nullptr;
  pd->context = context;
  ++Of(context).users;
  return pd;
}

int FreePd(ibv_pd* pd) {
  --Of(pd->context).users;
  return Free(static_cast<Pd*>(pd), UsersOf(pd));
}

ibv_comp_channel* CreateChannel(ibv_context* context) {
  auto* channel = Allocate<Channel>();
  if (channel == nullptr) return nullptr;
  static_cast<ibv_comp_channel&>(*channel) = {context, channel->events.fd(), 0};
  ++Of(context).users;
  return channel;
}

int DestroyChannel(ibv_comp_channel* channel) {
  --Of(channel->context).users;
  return Free(static_cast<Channel*>(channel), channel->refcnt);
}

ibv_cq* CreateCq(ibv_context* context, int size, ibv_comp_channel* channel, int vector) {
  const Driver& driver = Of(context).nic().spec.driver;
  if (size > driver.max_cqe || vector >= kVectors) return Refuse(EINVAL);
  const auto ring = driver.completion_ring;
  auto* cq =
      AllocatePinned<Cq>(context, ring == nullptr ? 0 : ring(static_cast<std::size_t>(size)));
  if (cq == nullptr) return nullptr;
  Spend(Costs::kCommand);
  Current()->tally.completion_vectors.insert(vector);
  cq->channel = channel;
  cq->cqe = size;
  if (channel != nullptr) ++channel->refcnt;
  ++Of(context).users;
  return cq;
}

int DestroyCq(ibv_cq* handle) {
  auto* cq = static_cast<Cq*>(handle);
  if (auto* channel = static_cast<Channel*>(cq->channel)) {
    channel->events.Purge([cq](ibv_cq* event) { return event == cq; });
    --channel->refcnt;
  }
  --Of(cq->context).users;
  return Free(cq, cq->users + cq->unacknowledged);
}

int GetCqEvent(ibv_comp_channel* channel, ibv_cq** cq) {
  const std::optional<ibv_cq*> event = static_cast<Channel*>(channel)->events.Pop();
  errno = EAGAIN;
  if (!event) return -1;
  ++static_cast<Cq*>(*cq = *event)->unacknowledged;
  return 0;
}

void AcknowledgeCqEvents(ibv_cq* cq, unsigned count) {
  static_cast<Cq*>(cq)->unacknowledged -= static_cast<int>(count);
}

ibv_srq* CreateSrq(ibv_pd* pd, const ibv_srq_init_attr* wanted) {
  const Driver& driver = Of(pd->context).nic().spec.driver;
  if (!driver.has_shared_receives) return Refuse(EOPNOTSUPP);
  const auto ring = driver.shared_receive_ring;
  auto* srq = AllocatePinned<Srq>(pd->context, ring == nullptr ? 0 : ring(wanted->attr.max_wr));
  if (srq == nullptr) return nullptr;
  srq->pd = pd;
  srq->capacity = wanted->attr.max_wr;
  ++UsersOf(pd);
  return srq;
}

int DestroySrq(ibv_srq* srq) {
  --UsersOf(srq->pd);
  return Free(static_cast<Srq*>(srq), static_cast<Srq*>(srq)->users);
}

void CountUse(const Qp& qp, int change) {
  UsersOf(qp.pd) += change;
  static_cast<Cq*>(qp.send_cq)->users += change;
  static_cast<Cq*>(qp.recv_cq)->users += change;
  if (qp.srq != nullptr) static_cast<Srq*>(qp.srq)->users += change;
}

ibv_qp* CreateQp(ibv_pd* pd, ibv_qp_init_attr* wanted) {
  if (wanted->qp_type != IBV_QPT_RC && wanted->qp_type != IBV_QPT_UD) return Refuse(EINVAL);
  const DeviceSpec& spec = Of(pd->context).nic().spec;
  if (wanted->cap.max_inline_data > spec.max_inline) {
    using enum Driver::ExcessInline;
    if (spec.driver.excess_inline == kFailsWithoutErrno) return nullptr;
    if (spec.driver.excess_inline == kGrantsLess) wanted->cap.max_inline_data = spec.max_inline;
  }
  return AddQp(pd, *wanted, wanted->qp_type == IBV_QPT_RC ? Qp::Kind::kRc : Qp::Kind::kUd);
}

// Its work vanishes, and so do its completions that nobody has polled.
void Reset(Qp& qp) {
  for (ibv_cq* cq : {qp.send_cq, qp.recv_cq}) {
    std::erase_if(static_cast<Cq*>(cq)->entries, [&qp](const Cq::Entry& entry) {
      Current()->tally.lost_receives += entry.qp == &qp && entry.shared_receive ? 1 : 0;
      return entry.qp == &qp;
    });
  }
  std::erase(Current()->busy, &qp);
  std::erase(Current()->silent, &qp);
  qp.busy = false;
  if (std::exchange(qp.half_filled, std::nullopt)) ++Current()->tally.lost_receives;
  qp.sends.clear();
  qp.receives.clear();
  qp.occupied = qp.unsignalled = 0;
  qp.reads = 0;
  qp.attributes = {};
}

int DestroyQp(ibv_qp* handle) {
  Qp& qp = static_cast<Qp&>(*handle);
  Reset(qp);
  Of(qp.context).events.Purge([&qp](const ibv_async_event& event) {
    return event.element.qp == &qp;
  });
  qp.nic().queue_pairs.erase(qp.number);
  CountUse(qp, -1);
  Spend(Costs::kCommand);
  if (!Current()->in_turn) ++Current()->tally.destroyed_by_workers;
  --Current()->tally.queue_pairs;
  return Free(&qp);
}

int QueryQp(const ibv_qp* qp, ibv_qp_attr* attributes) {
  attributes->qp_state = qp->state;
  return 0;
}

int ModifyQp(ibv_qp* handle, const ibv_qp_attr* wanted, int mask) {
  Qp& qp = static_cast<Qp&>(*handle);
  if (qp.nic().unplugged) return EIO;
  SpendCommand(qp);
  if (wanted->qp_state == IBV_QPS_RESET && !qp.nic().spec.driver.resets) {
    EnterError(qp);
    return 0;
  }
  const bool to_itself = wanted->dest_qp_num == qp.number && IsValid(qp.nic(), wanted->ah_attr) &&
                         IsOwn(qp.nic(), wanted->ah_attr);
  if (qp.kind == Qp::Kind::kRc && (mask & IBV_QP_AV) != 0 && !to_itself) {
    ExpectOnControlThread("connecting a queue pair");
    if (const auto& unreachable = Current()->faults.unreachable; unreachable && unreachable()) {
      return ENETUNREACH;
    }
    ++Current()->tally.wirings;
  }
  if (const int error = SetAttributes(qp, *wanted, mask)) return error;
  if (wanted->qp_state == IBV_QPS_ERR) EnterError(qp);
  if (wanted->qp_state == IBV_QPS_RESET) Reset(qp);
  qp.state = wanted->qp_state;
  return 0;
}

ibv_ah* CreateAh(ibv_pd* pd, const ibv_ah_attr* path) {
  const Nic& nic = Of(pd->context).nic();
  if (!IsValid(nic, *path)) return Refuse(EINVAL);
  if (!IsOwn(nic, *path)) ExpectOnControlThread("making an address handle");
  if (!nic.spec.infiniband) Spend(Costs::kRoceAddressHandle);
  auto* ah = Allocate<Ah>();
  if (ah == nullptr) return nullptr;
  ah->context = pd->context;
  ah->pd = pd;
  ah->path = *path;
  if (const Nic* to = Route(nic, *path)) ah->mac = to->mac;
  ++UsersOf(pd);
  return ah;
}

int DestroyAh(ibv_ah* ah) {
  for (const auto* queue_pairs : {&Current()->busy, &Current()->silent}) {
    for (const Qp* qp : *queue_pairs) {
      for (const Qp::Work& work : qp->sends) EXPECT_NE(work.address.path, ah) << "it is in use";
    }
  }
  --UsersOf(ah->pd);
  return Free(static_cast<Ah*>(ah));
}

// An event does not name its context, so the model acknowledges the one that was got last.
Context*& LastToGetEvent() {
  static Context* context = nullptr;  // NOLINT(*-non-const-global-variables)
  return context;
}

int GetAsyncEvent(ibv_context* context, ibv_async_event* out) {
  const std::optional<ibv_async_event> event = Of(context).events.Pop();
  errno = EAGAIN;
  if (!event) return -1;
  *out = *event;
  ++(LastToGetEvent() = &Of(context))->unacknowledged;
  return 0;
}

void AcknowledgeAsyncEvent() { --LastToGetEvent()->unacknowledged; }

}  // namespace

std::atomic<int>& RealQueuePairs() {
  static std::atomic<int> count = 0;
  return count;
}

Qp* AddQp(ibv_pd* pd, const ibv_qp_init_attr& wanted, Qp::Kind kind) {
  Nic& nic = Of(pd->context).nic();
  if (wanted.cap.max_inline_data > nic.spec.max_inline || wanted.cap.max_send_sge > 1) {
    return Refuse(EINVAL);
  }
  const auto ring = nic.spec.driver.queue_pair_ring;
  auto* qp =
      AllocatePinned<Qp>(pd->context, ring == nullptr ? 0 : ring(wanted.cap, wanted.qp_type));
  if (qp == nullptr) return nullptr;
  SpendCommand(*qp);
  qp->pd = pd;
  qp->send_cq = wanted.send_cq;
  qp->recv_cq = wanted.recv_cq;
  qp->srq = wanted.srq;
  qp->qp_type = wanted.qp_type;
  qp->kind = kind;
  qp->number = LowestFree(nic.queue_pairs);
  qp->qp_num = kind == Qp::Kind::kDcTarget ? 0 : qp->number;
  qp->limits = wanted.cap;
  qp->signal_all = wanted.sq_sig_all != 0;
  nic.queue_pairs[qp->number] = qp;
  CountUse(*qp, 1);
  ++Current()->tally.queue_pairs;
  return qp;
}

namespace {

// What the library gets in place of one function of rdma-core. Each lambda makes a type of its own.
template <typename Function, typename Modelled>
struct StandIn;

template <typename Returned, typename... Parameters, typename Modelled>
struct StandIn<Returned(Parameters...), Modelled> {
  static Returned Call(Parameters... arguments) {
    const test::SpareAllocations model;
    if (Current() != nullptr) return Modelled()(arguments...);
    RealQueuePairs() += new_queue_pairs;
    return real(arguments...);
  }

  // NOLINTBEGIN(*-non-const-global-variables)
  static inline Returned (*real)(Parameters...) = nullptr;
  static inline int new_queue_pairs = 0;
  // NOLINTEND(*-non-const-global-variables)
};

struct ModelledCall {
  std::string_view name;
  void* (*interpose)(void* real, int new_queue_pairs);
  int new_queue_pairs = 0;
};

template <typename Function, typename Modelled>
constexpr auto Interposer(Modelled) {
  return +[](void* real, int new_queue_pairs) {
    using Ours = StandIn<Function, Modelled>;
    Ours::real = reinterpret_cast<Function*>(real);
    Ours::new_queue_pairs = new_queue_pairs;
    return reinterpret_cast<void*>(Ours::Call);
  };
}

// NOLINTBEGIN(*-macro-parentheses)
#define TOWLINE_MODEL(name, parameters, call) \
  #name, Interposer<decltype(::name)>([] parameters { return call; })
// NOLINTEND(*-macro-parentheses)

// clang-format off
constexpr auto kModelledCalls = std::to_array<ModelledCall>({
    {TOWLINE_MODEL(ibv_get_device_list, (auto count), GetDeviceList(count))},
    {TOWLINE_MODEL(ibv_free_device_list, (auto list), FreeDeviceList(list))},
    {TOWLINE_MODEL(ibv_open_device, (auto device), OpenDevice(device))},
    {TOWLINE_MODEL(ibv_close_device, (auto context), CloseDevice(context))},
    {TOWLINE_MODEL(ibv_query_device, (auto... all), QueryDevice(all...))},
    {TOWLINE_MODEL(ibv_query_port, (auto... all), QueryPort(all...))},
    {TOWLINE_MODEL(_ibv_query_gid_ex, (auto context, auto, auto index, auto out, auto...),
                   QueryGid(context, index, out))},
    {TOWLINE_MODEL(ibv_query_pkey, (auto context, auto, int index, auto key),
                   QueryPartition(context, index, key))},
    {TOWLINE_MODEL(ibv_is_fork_initialized, (), AskAboutForks())},
    {TOWLINE_MODEL(ibv_fork_init, (), GuardForks())},
    {TOWLINE_MODEL(ibv_alloc_pd, (auto context), AllocatePd(context))},
    {TOWLINE_MODEL(ibv_dealloc_pd, (auto pd), FreePd(pd))},
    {TOWLINE_MODEL(ibv_reg_mr_iova2, (auto... all), Register(all...))},
    {TOWLINE_MODEL(ibv_reg_dmabuf_mr, (auto... all), RegisterDmaBuf(all...))},
    {TOWLINE_MODEL(ibv_dereg_mr, (auto mr), Deregister(mr))},
    {TOWLINE_MODEL(ibv_create_comp_channel, (auto context), CreateChannel(context))},
    {TOWLINE_MODEL(ibv_destroy_comp_channel, (auto channel), DestroyChannel(channel))},
    {TOWLINE_MODEL(ibv_create_cq, (auto context, int size, void*, auto channel, int vector),
                   CreateCq(context, size, channel, vector))},
    {TOWLINE_MODEL(ibv_destroy_cq, (auto cq), DestroyCq(cq))},
    {TOWLINE_MODEL(ibv_get_cq_event, (auto channel, auto cq, auto), GetCqEvent(channel, cq))},
    {TOWLINE_MODEL(ibv_ack_cq_events, (auto... all), AcknowledgeCqEvents(all...))},
    {TOWLINE_MODEL(ibv_create_srq, (auto... all), CreateSrq(all...))},
    {TOWLINE_MODEL(ibv_destroy_srq, (auto srq), DestroySrq(srq))},
    {TOWLINE_MODEL(ibv_create_qp, (auto... all), CreateQp(all...)), 1},
    {TOWLINE_MODEL(ibv_modify_qp, (auto... all), ModifyQp(all...))},
    {TOWLINE_MODEL(ibv_query_qp, (auto qp, auto out, auto...), QueryQp(qp, out))},
    {TOWLINE_MODEL(ibv_destroy_qp, (auto qp), DestroyQp(qp)), -1},
    {TOWLINE_MODEL(ibv_create_ah, (auto... all), CreateAh(all...))},
    {TOWLINE_MODEL(ibv_destroy_ah, (auto ah), DestroyAh(ah))},
    {TOWLINE_MODEL(ibv_get_async_event, (auto... all), GetAsyncEvent(all...))},
    {TOWLINE_MODEL(ibv_ack_async_event, (auto), AcknowledgeAsyncEvent())},
    {TOWLINE_MODEL(ibv_qp_to_qp_ex, (auto qp), BuilderOf(qp))},
    {TOWLINE_MODEL(mlx5dv_is_supported, (auto device), IsMlx5(device))},
    {TOWLINE_MODEL(mlx5dv_create_qp, (auto, auto wanted, auto kind), CreateDcQp(*wanted, *kind)), 1},
    {TOWLINE_MODEL(mlx5dv_qp_ex_from_ibv_qp_ex, (auto builder), AddresserOf(builder))},
});
// clang-format on

void* Interpose(std::string_view name, void* real) {
  const auto* call = std::ranges::find(kModelledCalls, name, &ModelledCall::name);
  if (real == nullptr || call == kModelledCalls.end()) return real;
  return call->interpose(real, call->new_queue_pairs);
}

}  // namespace

// tests/CMakeLists.txt finds these lines, and has the linker wrap each name. The library finds
// rdma-core's functions with dlvsym.
// NOLINTBEGIN(*-reserved-identifier, *-macro-parentheses, *-internal-linkage)
#define TOWLINE_WRAP(name, Returned, parameters) \
  extern "C" Returned __real_##name parameters;  \
  extern "C" Returned __wrap_##name parameters

TOWLINE_WRAP(dlvsym, void*, (void* library, const char* name, const char* version)) {
  void* real = __real_dlvsym(library, name, version);
  // Clang's ASan looks functions up like this as it starts, before instrumented code can run.
  return library == RTLD_NEXT ? real : Interpose(name, real);
}

TOWLINE_WRAP(munmap, int, (void* address, std::size_t size)) {
  const test::SpareAllocations model;
  if (Current() != nullptr) KeepPinnedPages(address, size);
  return __real_munmap(address, size);
}
// NOLINTEND(*-reserved-identifier, *-macro-parentheses, *-internal-linkage)

}  // namespace towline::model
