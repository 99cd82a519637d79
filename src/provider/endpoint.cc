#include "provider/endpoint.h"

#include <poll.h>
#include <rdma/fi_collective.h>

#include <cstring>

#include "provider/info.h"
#include "provider/name_service.h"

namespace towline::provider {
namespace {

constexpr std::uint64_t kOfAnyCall = FI_MORE | kPlainCall | kSilentCall;
constexpr std::uint64_t kTransmitCallFlags = kOfAnyCall | kSendFlags | FI_REMOTE_CQ_DATA;

constexpr int kCudaApiPermitted = 10;  // FI_OPT_CUDA_API_PERMITTED, which the headers of 1.17 lack.

template <typename T>
int GiveOption(T option, void* value, std::size_t* size) {
  if (std::exchange(*size, sizeof option) < sizeof option) return -FI_ETOOSMALL;
  std::memcpy(value, &option, sizeof option);
  return 0;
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

RdmEndpoint::RdmEndpoint(Domain& domain, const fi_info& info, void* context)
    : Object(FI_CLASS_EP, context, Calls()),
      domain_(domain),
      capabilities_(CapabilitiesFor(info)),
      accesses_in_order_((OrNone(info.tx_attr).msg_order & kOrdersOfRma) != 0),
      transmits_{.defaults = OrNone(info.tx_attr).op_flags},
      receives_{.defaults = OrNone(info.rx_attr).op_flags} {
  static constinit fi_ops_ep table = {.size = sizeof table,
                                      .cancel = Entry<&RdmEndpoint::Cancel>::Call,
                                      .getopt = Entry<&RdmEndpoint::GetOption>::Call,
                                      .setopt = Entry<&RdmEndpoint::SetOption>::Call,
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
  // Programs that probe for what fi_getinfo did not offer get an error, and no crash.
  constexpr auto kNo = kUnsupported;
  static constinit fi_ops_collective none = {sizeof none, kNo, kNo, kNo, kNo, kNo,
                                             kNo,         kNo, kNo, kNo, kNo};
  ops = &table;
  cm = &naming;
  msg = MessageTable();
  tagged = TaggedTable();
  rma = RmaTable();
  atomic = AtomicTable();
  collective = &none;
}

Status RdmEndpoint::Open(const fi_info& info) {
  Result<Worker> worker = Worker::Create();
  const Result<Address> address = worker.ok() ? worker->Advertise() : worker.status();
  if (!address.ok()) return address.status();
  name_ = address->Compact();
  worker_ = *std::move(worker);
  const std::uint32_t format = domain_->address_format();
  service_ = info.src_addr == nullptr
                 ? ServiceName::Resolve(nullptr, nullptr, FI_SOURCE, format)
                 : ServiceName::Decode(BytesAt(info.src_addr, info.src_addrlen), format);
  if (!service_)
    return {Code::kInvalidArgument, "the source address is not in the domain's format"};
  if (format == FI_FORMAT_UNSPEC && service_->port() == 0) {
    service_.reset();
    return {};
  }
  // It will be the endpoint's name, so peers must be able to dial it.
  if (format != FI_FORMAT_UNSPEC && !service_->has_node()) {
    const Result<ServiceName> chosen = OnBestInterface(*service_);
    if (!chosen.ok()) return chosen.status();
    service_ = *chosen;
  }
  Result<Listener> listener = ServeName(worker_, *service_, name_);
  name_service_ = std::move(*listener);
  return listener.status();
}

RdmEndpoint::Enabled::Enabled(RdmEndpoint& owner, const Bindings& bindings)
    : completions(*owner.peers_, owner.capabilities_, bindings),
      staging(owner.worker_, owner.name_),
      transfers(owner.worker_, *owner.peers_, completions, staging, owner.capabilities_,
                owner.min_multi_receive_),
      accesses(*owner.peers_, completions, staging, owner.capabilities_, owner.accesses_in_order_),
      responder(*owner.domain_, owner.worker_, completions, staging, owner.capabilities_) {}

std::uint64_t RdmEndpoint::Direction::Effective(std::uint64_t flags) const {
  if ((flags & kPlainCall) != 0) flags |= defaults;
  return selective || (flags & kSilentCall) != 0 ? flags : flags | FI_COMPLETION;
}

ssize_t RdmEndpoint::Send(const fi_msg_tagged& message, std::uint64_t flags) {
  if (!enabled_) return -FI_EOPBADSTATE;
  if ((flags & ~(kTransmitCallFlags | FI_MSG | FI_TAGGED | FI_SEND)) != 0) return -FI_EBADFLAGS;
  return enabled_->transfers.Send(message, transmits_.Effective(flags));
}

// Programs give a receive the flags of their sends. Those say nothing about it.
ssize_t RdmEndpoint::Receive(const fi_msg_tagged& message, std::uint64_t flags) {
  if (!enabled_) return -FI_EOPBADSTATE;
  const std::uint64_t of_kind = (flags & FI_TAGGED) != 0
                                    ? FI_TAGGED | FI_PEEK | FI_CLAIM | FI_DISCARD
                                    : FI_MSG | FI_MULTI_RECV;
  if ((flags & ~(kOfAnyCall | kSendFlags | FI_RECV | of_kind)) != 0) return -FI_EBADFLAGS;
  return enabled_->transfers.Receive(message, receives_.Effective(flags));
}

ssize_t RdmEndpoint::Transfer(const fi_msg_rma& message, std::uint64_t flags) {
  if (!enabled_) return -FI_EOPBADSTATE;
  if ((flags & ~(kTransmitCallFlags | FI_RMA | FI_READ | FI_WRITE)) != 0) return -FI_EBADFLAGS;
  return enabled_->accesses.Transfer(message, transmits_.Effective(flags));
}

ssize_t RdmEndpoint::Atomic(const AtomicCall& call, std::uint64_t flags) {
  if (!enabled_) return -FI_EOPBADSTATE;
  if ((flags & ~(kTransmitCallFlags | FI_ATOMIC)) != 0) return -FI_EBADFLAGS;
  return enabled_->accesses.Atomic(call, transmits_.Effective(flags));
}

int RdmEndpoint::Bind(::fid* other, std::uint64_t flags) {
  if (enabled_) return -FI_EOPBADSTATE;
  if (other->fclass == FI_CLASS_EQ) return 0;  // There will be no events.
  if (other->fclass == FI_CLASS_CQ) return BindQueue(CompletionQueue::From(other), flags);
  if (other->fclass == FI_CLASS_CNTR) return BindCounter(Counter::From(other), flags);
  if (other->fclass != FI_CLASS_AV || peers_) return -FI_EINVAL;
  AddressVector& addresses = AddressVector::From(other);
  if (&addresses.domain() != &*domain_) return -FI_EDOMAIN;
  peers_.emplace(worker_, addresses, service_);
  return 0;
}

int RdmEndpoint::BindCounter(Counter& counter, std::uint64_t flags) {
  if (flags == 0 || (flags & ~Bindings::kCounted) != 0) return -FI_EBADFLAGS;
  if (&counter.domain() != &*domain_) return -FI_EDOMAIN;
  // Each round takes the lowest flag that is left.
  for (std::uint64_t left = flags; left != 0; left &= left - 1) {
    if (counters_[Bindings::CounterIndex(left)]) return -FI_EINVAL;
  }
  for (std::uint64_t left = flags; left != 0; left &= left - 1) {
    counters_[Bindings::CounterIndex(left)].emplace(counter);
  }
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
  if ((for_sends && transmits_.queue) || (for_receives && receives_.queue)) return -FI_EINVAL;
  const auto bind = [&](Direction& direction) {
    direction.queue.emplace(queue);
    direction.selective = (flags & FI_SELECTIVE_COMPLETION) != 0;
  };
  if (for_sends) bind(transmits_);
  if (for_receives) bind(receives_);
  return 0;
}

int RdmEndpoint::Control(int command, void* argument) {
  if (command == FI_ENABLE) return Enable();
  if (command != FI_GETOPSFLAG && command != FI_SETOPSFLAG) return -FI_ENOSYS;
  std::uint64_t& flags = *static_cast<std::uint64_t*>(argument);
  const std::uint64_t which = flags & (FI_TRANSMIT | FI_RECV);
  if (which != FI_TRANSMIT && which != FI_RECV) return -FI_EINVAL;
  std::uint64_t& defaults = which == FI_RECV ? receives_.defaults : transmits_.defaults;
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

// NOLINTNEXTLINE(*-function-const): Entry takes no const member.
int RdmEndpoint::GetOption(int level, int name, void* value, std::size_t* size) {
  if (level != FI_OPT_ENDPOINT) return -FI_ENOPROTOOPT;
  switch (name) {
    case FI_OPT_MIN_MULTI_RECV: return GiveOption(min_multi_receive_, value, size);
    case FI_OPT_FI_HMEM_P2P: return GiveOption<int>(FI_HMEM_P2P_ENABLED, value, size);
    case kCudaApiPermitted: return GiveOption(true, value, size);
    default: return -FI_ENOPROTOOPT;
  }
}

// Towline calls CUDA for a GPU's memory, and chooses by itself whether an adapter reads it.
int RdmEndpoint::SetOption(int level, int name, const void* value, std::size_t size) {
  if (level != FI_OPT_ENDPOINT) return -FI_ENOPROTOOPT;
  const auto read = [&](auto& option) {
    if (size == sizeof option) std::memcpy(&option, value, size);
    return size == sizeof option;
  };
  if (name == FI_OPT_MIN_MULTI_RECV) return read(min_multi_receive_) ? 0 : -FI_EINVAL;
  if (name == FI_OPT_FI_HMEM_P2P) {
    int mode = 0;
    if (!read(mode)) return -FI_EINVAL;
    return mode == FI_HMEM_P2P_ENABLED || mode == FI_HMEM_P2P_PREFERRED ? 0 : -FI_EOPNOTSUPP;
  }
  if (name != kCudaApiPermitted) return -FI_ENOPROTOOPT;
  bool permitted = false;
  if (!read(permitted)) return -FI_EINVAL;
  return permitted || (capabilities_ & FI_HMEM) == 0 ? 0 : -FI_EOPNOTSUPP;
}

absl::InlinedVector<WaitObject*, 2 + Bindings::kCounters> RdmEndpoint::WaitObjects() const {
  absl::InlinedVector<WaitObject*, 2 + Bindings::kCounters> objects;
  for (CompletionQueue* queue : {transmits_.queue_or_null(), receives_.queue_or_null()}) {
    if (queue != nullptr) objects.push_back(&queue->wait_object());
  }
  for (const auto& counter : counters_) {
    if (counter) objects.push_back(&(*counter)->wait_object());
  }
  return objects;
}

int RdmEndpoint::Enable() {
  if (enabled_) return 0;
  if (!peers_) return -FI_ENOAV;
  if (((capabilities_ & (FI_SEND | FI_READ | FI_WRITE)) != 0 && !transmits_.queue) ||
      ((capabilities_ & FI_RECV) != 0 && !receives_.queue)) {
    return -FI_ENOCQ;
  }
  for (WaitObject* object : WaitObjects()) {
    if (const int error = object->Watch(worker_); error != 0) return error;
  }
  if (const int error = domain_->Join(*this); error != 0) return error;
  Bindings bindings{transmits_.queue_or_null(), receives_.queue_or_null()};
  for (std::size_t i = 0; i < counters_.size(); ++i) {
    if (counters_[i]) bindings.counters[i] = &**counters_[i];
  }
  enabled_.emplace(*this, bindings);
  return 0;
}

int RdmEndpoint::GetName(void* name, std::size_t* size) {
  const std::uint32_t format = domain_->address_format();
  const Name socket = format == FI_FORMAT_UNSPEC ? Name() : service_->Encode(format);
  return CopyName(socket.size == 0 ? name_.bytes() : socket.bytes(), name, size) ? 0
                                                                                 : -FI_ETOOSMALL;
}

ssize_t RdmEndpoint::Cancel(void* context) {
  if (!enabled_) return -FI_EOPBADSTATE;
  enabled_->transfers.Cancel(context);
  return 0;
}

// It needs no memory, and waits only without the domain's lock.
void RdmEndpoint::Shut() noexcept {
  {
    const auto lock = Lock();
    for (WaitObject* object : WaitObjects()) object->Unwatch(worker_);
    name_service_ = {};
    // In this order, so that senders learn that we have closed, and not that we have declined.
    if (peers_) peers_->CloseAll();
    if (enabled_) {
      enabled_->completions.Abandon();
      enabled_->transfers.Abandon();
      enabled_->responder.Abandon();
    }
  }
  AwaitPeers();
  // First the worker, which may still hold injected bytes. Over RDMA this takes a round trip.
  worker_ = {};
  const auto lock = Lock();
  enabled_.reset();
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
      if (!peers_ || peers_->Settled()) return domain_->Leave(*this);
      for (Member* member : domain_->members()) domain_->Progress(member->worker());
      if (worker_.Arm()) work.fd = worker_.fd();
    }
    if (work.fd >= 0) poll(&work, 1, kNapMs);
  }
}

}  // namespace towline::provider
