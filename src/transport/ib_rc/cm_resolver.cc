#include "transport/ib_rc/cm_resolver.h"

#include <algorithm>
#include <array>
#include <cerrno>

#include "core/base/format.h"
#include "transport/ib_common/setup_format.h"

namespace towline::rc {
namespace {

struct CmLibrary : ib::SharedLibrary {
  CmLibrary() : SharedLibrary("librdmacm.so.1", "librdmacm1") {}

  TOWLINE_IMPORT(rdma_accept, "RDMACM_1.0");
  TOWLINE_IMPORT(rdma_ack_cm_event, "RDMACM_1.0");
  TOWLINE_IMPORT(rdma_bind_addr, "RDMACM_1.0");
  TOWLINE_IMPORT(rdma_connect, "RDMACM_1.0");
  TOWLINE_IMPORT(rdma_create_event_channel, "RDMACM_1.0");
  TOWLINE_IMPORT(rdma_create_id, "RDMACM_1.0");
  TOWLINE_IMPORT(rdma_destroy_event_channel, "RDMACM_1.0");
  TOWLINE_IMPORT(rdma_destroy_id, "RDMACM_1.0");
  TOWLINE_IMPORT(rdma_event_str, "RDMACM_1.0");
  TOWLINE_IMPORT(rdma_get_cm_event, "RDMACM_1.0");
  TOWLINE_IMPORT(rdma_listen, "RDMACM_1.0");
  TOWLINE_IMPORT(rdma_resolve_addr, "RDMACM_1.0");
  TOWLINE_IMPORT(rdma_resolve_route, "RDMACM_1.0");
};

// For calls of librdmacm, as `RdmaCm()->rdma_listen(...)`. Most take a lock of the whole library,
// and any that binds an id to a device may open that device. None waits, since ids have a channel.
//
// The library keeps such a device open for good, and a child's calls use it again. It has no queue
// pair and no port, so children may keep its descriptors.
struct RdmaCm {
  const CmLibrary* operator->() const { return &ib::OnDemand<CmLibrary>::Get(); }

  core::ForkLock lock;
  core::StandardDescriptorGuard guard;
};

constexpr std::uint32_t kResolverMagic = 'T' | ('W' << 8) | ('M' << 16) | (1 << 24);
constexpr int kResolutionMs = 4000;
constexpr int kResolverBacklog = 1024;
constexpr const char* kNotAnRdmaAddress = " (rc:// takes an address on an RDMA device's network)";

// rdma_cm takes addresses without const, and only reads them.
sockaddr* Writable(const ip::SocketAddress& address) {
  return const_cast<sockaddr*>(address.get());
}

// Private data arrives padded, so the contact follows its length.
Result<std::vector<std::byte>> UnwrapContact(Bytes data) {
  core::WireReader in(data);
  const auto magic = in.Get<std::uint32_t>();
  const Bytes contact = in.GetBytes(in.Get<std::uint8_t>());
  if (in.ok() && magic == kResolverMagic) return std::vector(contact.begin(), contact.end());
  return Status(Code::kRefused, "what answered is not a Towline listener");
}

}  // namespace

void CmResolver::Closer::operator()(rdma_event_channel* channel) const {
  const RdmaCm cm;
  cm.lock.KeepInChildren(channel->fd);
  cm->rdma_destroy_event_channel(channel);
}

void CmResolver::Closer::operator()(rdma_cm_id* id) const { RdmaCm()->rdma_destroy_id(id); }

bool CmResolver::CreateId() {
  const RdmaCm cm;
  channel_.reset(cm->rdma_create_event_channel());
  if (channel_ == nullptr || !ib::AdoptEventDescriptor(cm.lock, channel_->fd)) return false;
  rdma_cm_id* id = nullptr;
  if (cm->rdma_create_id(channel_.get(), &id, nullptr, RDMA_PS_UDP) != 0) return false;
  id_.reset(id);
  return true;
}

Result<std::unique_ptr<CmResolver>> CmResolver::Open(core::EventLoop& loop,
                                                     const ip::SocketAddress& address) {
  if (address.loopback()) {
    return Status(Code::kInvalidArgument,
                  core::Formatted("%s is loopback%s", address.host(), kNotAnRdmaAddress));
  }
  if (Status status = ib::OnDemand<CmLibrary>::Load(); !status.ok()) return status;
  auto resolver = std::make_unique<CmResolver>();
  if (!resolver->CreateId()) {
    return ib::VerbsFailure("use rdma_cm; is the module rdma_ucm loaded?", errno);
  }
  const Status status = ib::WatchInput(resolver->watcher_, loop, resolver->channel_->fd,
                                       [self = resolver.get()](auto) { self->OnReadable(); });
  if (!status.ok()) return status;
  return resolver;
}

Result<std::unique_ptr<CmResolver>> CmResolver::Listen(core::EventLoop& loop,
                                                       const ip::SocketAddress& address,
                                                       std::vector<std::byte> contact) {
  Result<std::unique_ptr<CmResolver>> resolver = Open(loop, address);
  if (!resolver.ok()) return resolver;
  (*resolver)->contact_ = std::move(contact);
  rdma_cm_id* id = (*resolver)->id_.get();
  if (const RdmaCm cm; cm->rdma_bind_addr(id, Writable(address)) == 0 &&
                       cm->rdma_listen(id, kResolverBacklog) == 0) {
    return resolver;
  }
  const int error = errno;
  return Status(Code::kUnavailable,
                core::Formatted("cannot listen on rc://%s%s", address.ToString(),
                                error == EADDRINUSE ? "" : kNotAnRdmaAddress),
                error);
}

Result<std::unique_ptr<CmResolver>> CmResolver::Ask(core::EventLoop& loop,
                                                    const ip::SocketAddress& address,
                                                    OnContact on_contact) {
  Result<std::unique_ptr<CmResolver>> resolver = Open(loop, address);
  if (!resolver.ok()) return resolver;
  (*resolver)->on_contact_ = std::move(on_contact);
  if (RdmaCm()->rdma_resolve_addr((*resolver)->id_.get(), nullptr, Writable(address),
                                  kResolutionMs) == 0) {
    return resolver;
  }
  const int error = errno;
  return Status(Code::kRefused, core::Formatted("cannot resolve it%s", kNotAnRdmaAddress), error);
}

ip::SocketAddress CmResolver::local_address() const {
  return ip::SocketAddress(rdma_get_local_addr(id_.get()));
}

std::string CmResolver::device() const {
  return id_->verbs == nullptr ? "" : id_->verbs->device->name;
}

void CmResolver::OnReadable() {
  rdma_cm_event* event = nullptr;
  if (RdmaCm()->rdma_get_cm_event(channel_.get(), &event) != 0) return;
  // All of it is gone once it is acknowledged, and an id cannot be destroyed before that.
  const rdma_cm_event_type type = event->event;
  const int status = event->status;
  rdma_cm_id* id = event->id;
  std::array<std::byte, UINT8_MAX> data{};  // No allocation may fail before the acknowledgement.
  const auto* sent = static_cast<const std::byte*>(event->param.ud.private_data);
  const std::size_t size = sent == nullptr ? 0 : event->param.ud.private_data_len;
  std::copy_n(sent, size, data.begin());
  RdmaCm()->rdma_ack_cm_event(event);

  if (type == RDMA_CM_EVENT_CONNECT_REQUEST) {
    const std::unique_ptr<rdma_cm_id, Closer> caller(id);
    Answer(*caller);
  } else if (on_contact_) {
    Advance(type, status, std::span(data).first(size));
  }
}

void CmResolver::Answer(rdma_cm_id& caller) const {
  const std::vector<std::byte> data =
      ib::Compose(kResolverMagic, static_cast<std::uint8_t>(contact_.size()), contact_);
  rdma_conn_param reply{};
  reply.private_data = data.data();
  reply.private_data_len = static_cast<std::uint8_t>(data.size());
  RdmaCm()->rdma_accept(&caller, &reply);  // If it fails, the caller asks again.
}

void CmResolver::Advance(rdma_cm_event_type event, int status, Bytes data) {
  const auto finish = [this](Result<std::vector<std::byte>> outcome) {
    std::exchange(on_contact_, nullptr)(std::move(outcome));
  };
  rdma_conn_param nothing{};
  switch (event) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
      if (RdmaCm()->rdma_resolve_route(id_.get(), kResolutionMs) == 0) return;
      return finish(ib::VerbsFailure("resolve a route", errno));
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
      if (RdmaCm()->rdma_connect(id_.get(), &nothing) == 0) return;
      return finish(ib::VerbsFailure("ask over rdma_cm", errno));
    case RDMA_CM_EVENT_ESTABLISHED: return finish(UnwrapContact(data));
    case RDMA_CM_EVENT_UNREACHABLE:
      // A status of the protocol's, not an errno, is the peer's own word that nobody listens.
      return finish(Status(Code::kRefused, "cannot connect", status < 0 ? -status : ECONNREFUSED));
    default:
      // Only a neighbour's answer may have been lost, which is worth another try.
      if (event == RDMA_CM_EVENT_ADDR_ERROR && status == -ETIMEDOUT) {
        return finish(Status(Code::kPeerLost, "rdma_cm cannot resolve the address", EHOSTUNREACH));
      }
      const char* description = RdmaCm()->rdma_event_str(event);
      return finish(Status(Code::kRefused, core::Formatted("%s%s", description, kNotAnRdmaAddress),
                           status < 0 ? -status : 0));
  }
}

}  // namespace towline::rc
