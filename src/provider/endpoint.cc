#include "provider/endpoint.h"

#include <poll.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_rma.h>

#include <algorithm>

#include "provider/info.h"

namespace towline::provider {
namespace {

constexpr std::uint64_t kOfAnyCall =
    FI_MSG | FI_TAGGED | FI_MORE | RdmEndpoint::kAddDefaults | RdmEndpoint::kSilent;

// Programs that probe for what fi_getinfo did not offer get an error, and no crash.
void RefuseTheRest(fid_ep& endpoint) {
  constexpr auto kNo = kUnsupported;
  static constinit fi_ops_rma rma = {sizeof rma, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo};
  static constinit fi_ops_atomic atomic = {sizeof atomic, kNo, kNo, kNo, kNo, kNo, kNo,
                                           kNo,           kNo, kNo, kNo, kNo, kNo, kNo};
  static constinit fi_ops_collective collective = {
      sizeof collective, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo};
  endpoint.rma = &rma;
  endpoint.atomic = &atomic;
  endpoint.collective = &collective;
}

}  // namespace

fi_ops* RdmEndpoint::Calls() {
  static constinit fi_ops table = {.size = sizeof table,
                                   .close =
                                       [](::fid* handle) {
                                         From(handle).Shut();
                                         return Close(handle);
                                       },
                                   .bind = Entry<&RdmEndpoint::Bind>::Call,
                                   .control = Entry<&RdmEndpoint::Control>::Call,
                                   .ops_open = kUnsupported};
  return &table;
}

RdmEndpoint::RdmEndpoint(Domain& domain, const fi_info& info, Worker worker, Address name,
                         void* context)
    : Object(FI_CLASS_EP, context, Calls()),
      domain_(domain),
      capabilities_(CapabilitiesFor(info.caps)),
      name_(std::move(name)),
      sends_{.defaults = info.tx_attr == nullptr ? 0 : info.tx_attr->op_flags},
      receives_{.defaults = info.rx_attr == nullptr ? 0 : info.rx_attr->op_flags},
      worker_(std::move(worker)) {
  static constinit fi_ops_ep table = {.size = sizeof table,
                                      .cancel = Entry<&RdmEndpoint::Cancel>::Call,
                                      .getopt = [](auto...) { return -FI_ENOPROTOOPT; },
                                      .setopt = [](auto...) { return -FI_ENOPROTOOPT; },
                                      .tx_ctx = kUnsupported,
                                      .rx_ctx = kUnsupported,
                                      .rx_size_left = kUnsupported,
                                      .tx_size_left = kUnsupported};
  static constinit fi_ops_cm naming = {.size = sizeof naming,
                                       .setname = kUnsupported,
                                       .getname = Entry<&RdmEndpoint::GetName>::Call,
                                       .getpeer = kUnsupported,
                                       .connect = kUnsupported,
                                       .listen = kUnsupported,
                                       .accept = kUnsupported,
                                       .reject = kUnsupported,
                                       .shutdown = kUnsupported,
                                       .join = kUnsupported};
  ops = &table;
  cm = &naming;
  msg = MessageCalls();
  tagged = TaggedCalls();
  RefuseTheRest(*this);
}

std::uint64_t RdmEndpoint::Direction::Effective(std::uint64_t flags) const {
  if ((flags & kAddDefaults) != 0) flags |= defaults;
  return selective || (flags & kSilent) != 0 ? flags : flags | FI_COMPLETION;
}

ssize_t RdmEndpoint::Send(const fi_msg_tagged& message, std::uint64_t flags) {
  if (!transfers_) return -FI_EOPBADSTATE;
  if ((flags & ~(kOfAnyCall | kSendFlags | FI_REMOTE_CQ_DATA)) != 0) return -FI_EBADFLAGS;
  return transfers_->Send(message, sends_.Effective(flags));
}

ssize_t RdmEndpoint::Receive(const fi_msg_tagged& message, std::uint64_t flags) {
  if (!transfers_) return -FI_EOPBADSTATE;
  const std::uint64_t probing = (flags & FI_TAGGED) != 0 ? FI_PEEK | FI_CLAIM | FI_DISCARD : 0;
  if ((flags & ~(kOfAnyCall | kReceiveFlags | probing)) != 0) return -FI_EBADFLAGS;
  return transfers_->Receive(message, receives_.Effective(flags));
}

int RdmEndpoint::Bind(::fid* other, std::uint64_t flags) {
  if (transfers_) return -FI_EOPBADSTATE;
  if (other->fclass == FI_CLASS_EQ) return 0;  // There will be no events.
  if (other->fclass == FI_CLASS_CQ) return BindQueue(CompletionQueue::From(other), flags);
  if (other->fclass != FI_CLASS_AV || peers_) return -FI_EINVAL;
  AddressVector& addresses = AddressVector::From(other);
  if (&addresses.domain() != &*domain_) return -FI_EDOMAIN;
  peers_.emplace(worker_, addresses);
  return 0;
}

int RdmEndpoint::BindQueue(CompletionQueue& queue, std::uint64_t flags) {
  const bool for_sends = (flags & FI_TRANSMIT) != 0;
  const bool for_receives = (flags & FI_RECV) != 0;
  if ((flags & ~(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)) != 0 ||
      !(for_sends || for_receives)) {
    return -FI_EBADFLAGS;
  }
  if (&queue.domain() != &*domain_) return -FI_EDOMAIN;
  if ((for_sends && sends_.queue) || (for_receives && receives_.queue)) return -FI_EINVAL;
  const auto bind = [&](Direction& direction) {
    direction.queue.emplace(queue);
    direction.selective = (flags & FI_SELECTIVE_COMPLETION) != 0;
  };
  if (for_sends) bind(sends_);
  if (for_receives) bind(receives_);
  return 0;
}

int RdmEndpoint::Control(int command, void* argument) {
  if (command == FI_ENABLE) return Enable();
  if (command != FI_GETOPSFLAG && command != FI_SETOPSFLAG) return -FI_ENOSYS;
  std::uint64_t& flags = *static_cast<std::uint64_t*>(argument);
  const std::uint64_t which = flags & (FI_TRANSMIT | FI_RECV);
  if (which != FI_TRANSMIT && which != FI_RECV) return -FI_EINVAL;
  std::uint64_t& defaults = which == FI_RECV ? receives_.defaults : sends_.defaults;
  if (command == FI_GETOPSFLAG) {
    flags = defaults;
    return 0;
  }
  if ((flags & ~which & ~(which == FI_RECV ? kReceiveFlags : kSendFlags)) != 0) {
    return -FI_EBADFLAGS;
  }
  defaults = flags & ~which;
  return 0;
}

int RdmEndpoint::Enable() {
  if (transfers_) return 0;
  if (!peers_) return -FI_ENOAV;
  const bool sends = (capabilities_ & FI_SEND) != 0;
  const bool receives = (capabilities_ & FI_RECV) != 0;
  if ((sends && !sends_.queue) || (receives && !receives_.queue)) return -FI_ENOCQ;
  for (CompletionQueue* queue : {sends_.queue_or_null(), receives_.queue_or_null()}) {
    if (queue == nullptr) continue;
    std::erase(queue->workers(), &worker_);
    queue->workers().push_back(&worker_);
  }
  domain_->workers().push_back(&worker_);
  transfers_.emplace(worker_, *peers_, capabilities_, sends ? sends_.queue_or_null() : nullptr,
                     receives ? receives_.queue_or_null() : nullptr);
  return 0;
}

int RdmEndpoint::GetName(void* name, std::size_t* size) {
  return CopyName(name_, name, size) ? 0 : -FI_ETOOSMALL;
}

ssize_t RdmEndpoint::Cancel(void* context) {
  if (!transfers_) return -FI_EOPBADSTATE;
  transfers_->Cancel(context);
  return 0;
}

// It needs no memory, and waits only without the domain's lock.
void RdmEndpoint::Shut() noexcept {
  {
    const auto lock = Lock();
    for (CompletionQueue* queue : {sends_.queue_or_null(), receives_.queue_or_null()}) {
      if (queue != nullptr) std::erase(queue->workers(), &worker_);
    }
    // In this order, so that senders learn that we have closed, and not that we have declined.
    if (peers_) peers_->CloseAll();
    if (transfers_) transfers_->Abandon();
  }
  if (transfers_) AwaitPeers();
  // First the worker, which may still hold injected bytes. Over RDMA this takes a round trip.
  worker_ = {};
  const auto lock = Lock();
  transfers_.reset();
  peers_.reset();
}

// Sends that have completed may still be on their way, so this waits until the peers hold them, for
// close_timeout at most. Afterwards no other thread can reach the worker.
void RdmEndpoint::AwaitPeers() {
  constexpr int kNapMs = 1;  // A peer may be in this very domain, and need our thread.
  while (true) {
    pollfd work{.fd = -1, .events = POLLIN};
    {
      const auto lock = Lock();
      worker_.Progress();
      if (peers_->Settled()) {
        std::erase(domain_->workers(), &worker_);
        return;
      }
      for (Worker* worker : domain_->workers()) worker->Progress();
      if (worker_.Arm()) work.fd = worker_.fd();
    }
    if (work.fd >= 0) poll(&work, 1, kNapMs);
  }
}

}  // namespace towline::provider
