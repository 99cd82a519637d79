// libibverbs, owners for its objects, and the wording of their failures.
#pragma once

#include <infiniband/verbs.h>

#include <initializer_list>
#include <memory>
#include <string_view>

#include "core/base/event_loop.h"
#include "towline/status.h"
#include "transport/ib_common/shared_library.h"

namespace towline::ib {

// The data path is not here: <infiniband/verbs.h> has it inline, as calls through the context.
struct VerbsLibrary : SharedLibrary {
  VerbsLibrary() : SharedLibrary("libibverbs.so.1", "libibverbs1") {}

  TOWLINE_IMPORT(_ibv_query_gid_ex, "IBVERBS_1.11");
  TOWLINE_IMPORT(ibv_ack_async_event, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_ack_cq_events, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_alloc_pd, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_close_device, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_create_ah, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_create_comp_channel, "IBVERBS_1.0");
  TOWLINE_IMPORT(ibv_create_cq, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_create_qp, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_create_srq, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_dealloc_pd, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_dereg_mr, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_destroy_ah, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_destroy_comp_channel, "IBVERBS_1.0");
  TOWLINE_IMPORT(ibv_destroy_cq, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_destroy_qp, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_destroy_srq, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_event_type_str, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_fork_init, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_free_device_list, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_get_async_event, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_get_cq_event, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_get_device_list, "IBVERBS_1.1");
  TOWLINE_IMPORT_IF_PRESENT(ibv_is_fork_initialized, "IBVERBS_1.13");
  TOWLINE_IMPORT(ibv_modify_qp, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_open_device, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_qp_to_qp_ex, "IBVERBS_1.6");
  TOWLINE_IMPORT(ibv_query_device, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_query_pkey, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_query_port, "IBVERBS_1.1");
  TOWLINE_IMPORT(ibv_query_qp, "IBVERBS_1.1");
  TOWLINE_IMPORT_IF_PRESENT(ibv_reg_dmabuf_mr, "IBVERBS_1.12");
  TOWLINE_IMPORT(ibv_reg_mr_iova2, "IBVERBS_1.8");
  TOWLINE_IMPORT(ibv_wc_status_str, "IBVERBS_1.1");
};

// FindPorts loads it, so it is there for whoever has a port.
inline const VerbsLibrary& Verbs() { return OnDemand<VerbsLibrary>::Get(); }

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* object) const { (Verbs().*kDestroy)(object); }
};

// For the objects that have descriptors, which a forked child closes (G6).
struct DescriptorCloser {
  void operator()(ibv_context* context) const;
  void operator()(ibv_comp_channel* channel) const;
};

using AddressHandlePtr = std::unique_ptr<ibv_ah, Destroyer<&VerbsLibrary::ibv_destroy_ah>>;
using ChannelPtr = std::unique_ptr<ibv_comp_channel, DescriptorCloser>;
using ContextPtr = std::unique_ptr<ibv_context, DescriptorCloser>;
using CqPtr = std::unique_ptr<ibv_cq, Destroyer<&VerbsLibrary::ibv_destroy_cq>>;
using DomainPtr = std::unique_ptr<ibv_pd, Destroyer<&VerbsLibrary::ibv_dealloc_pd>>;
using MrPtr = std::unique_ptr<ibv_mr, Destroyer<&VerbsLibrary::ibv_dereg_mr>>;
using QpPtr = std::unique_ptr<ibv_qp, Destroyer<&VerbsLibrary::ibv_destroy_qp>>;
using SrqPtr = std::unique_ptr<ibv_srq, Destroyer<&VerbsLibrary::ibv_destroy_srq>>;

// Their descriptors are none of the standard three (G8), and reading events from them does not
// block. Null, with errno, on failure.
ContextPtr OpenContext(ibv_device* device);
ChannelPtr CreateChannel(ibv_context* context);

constexpr unsigned FlagIf(bool condition, unsigned flag) { return condition ? flag : 0; }

// Lowers the inline size in `attributes` until the device agrees, since no attribute of the device
// tells it, and leaves there what it has granted. Null, with errno, on failure.
QpPtr CreateWithInlineData(ibv_pd* domain, ibv_qp_init_attr& attributes);

// One ibv_modify_qp: the next state, and the mask of attributes that it takes.
struct Transition {
  ibv_qp_state state;
  int fields = 0;  // Without IBV_QP_STATE.
};
// Takes it through each in turn. Returns 0, or the errno of the first that fails.
int ModifyQueuePair(ibv_qp& qp, ibv_qp_attr attributes,
                    std::initializer_list<Transition> transitions);

// "cannot ACTION". If the limit on locked memory may be the cause, it is named, with the remedy.
Status VerbsFailure(std::string_view action, int error);

// Whether a call has failed only because the network does not reach the peer just now.
bool IsOutage(const Status& failure);

// For a work completion's status. `what` is the work: "an RDMA read". A flush is no cause, and says
// nothing about that work: Adapter::CauseOfFlush looks for the cause.
Status WorkFailure(std::string_view what, ibv_wc_status status, std::uint32_t vendor_error = 0);
inline Status WorkFailure(std::string_view what, const ibv_wc& completion) {
  return WorkFailure(what, completion.status, completion.vendor_err);
}

// Makes it non-blocking, and has forked children close it. False, with errno, if out of memory.
[[nodiscard]] bool AdoptEventDescriptor(const core::ForkLock& lock, int fd);
// Has the loop call `handler` whenever `fd` is readable, for as long as `watcher` lasts.
Status WatchInput(core::FdWatcher& watcher, core::EventLoop& loop, int fd,
                  core::FdWatcher::Handler handler);

}  // namespace towline::ib
