#include "provider/info.h"

#include <rdma/fi_errno.h>
#include <rdma/providers/fi_log.h>

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include "provider/service_name.h"
#include "provider/tags.h"
#include "towline/host.h"

namespace towline::provider {
namespace {

constexpr std::uint64_t kMessages = FI_MSG | FI_TAGGED;
constexpr std::uint64_t kAccesses = FI_RMA | FI_ATOMIC;
constexpr std::uint64_t kOfMessages = FI_SEND | FI_RECV;
constexpr std::uint64_t kOfAccesses = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
constexpr std::uint64_t kReach = FI_LOCAL_COMM | FI_REMOTE_COMM;
constexpr std::uint64_t kOfTransmits =
    kMessages | kAccesses | FI_SEND | FI_READ | FI_WRITE | FI_HMEM;
constexpr std::uint64_t kOfReceives = kMessages | kAccesses | FI_RECV | FI_REMOTE_READ |
                                      FI_REMOTE_WRITE | FI_DIRECTED_RECV | FI_SOURCE |
                                      FI_MULTI_RECV | FI_RMA_EVENT | FI_HMEM;
constexpr std::uint64_t kCapabilities = kOfTransmits | kOfReceives | kReach;
// Those that cost nothing.
constexpr std::uint64_t kOrders = FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW |
                                  FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
constexpr std::size_t kKeySize = sizeof(std::uint64_t);
constexpr std::size_t kCqDataSize = sizeof(Envelope::immediate);
// Queues and tables grow, so any count is met. This one is for those who size their own by ours.
constexpr std::size_t kUsualCount = 16384;

// From API 2.0 on, a mem_tag_format up to this names a layout of all 64 bits, such as FI_TAG_MPI.
constexpr std::uint64_t kLastNamedTagFormat = 2;

bool Within(std::uint64_t asked, std::uint64_t offered) { return (asked & ~offered) == 0; }
bool NamesUs(const char* name) {
  return name == nullptr || Provider().name == std::string_view(name);
}

// Descriptors are how we learn where a buffer lies.
bool MayOfferHmem(const fi_info& hints) {
  return SupportsCuda() && (OrNone(hints.domain_attr).mr_mode & FI_MR_HMEM) != 0;
}

bool CanOfferQueue(const auto& hints, std::uint64_t flags) {
  return Within(hints.caps, kCapabilities) && Within(hints.op_flags, flags) &&
         Within(hints.msg_order, kOrders | kOrdersOfRma) && hints.comp_order == 0 &&
         hints.iov_limit <= kIovLimit;
}

// These two return the first thing asked for that is not offered, or null.
const char* LackOfAddresses(const fi_info& hints) {
  const std::uint32_t format = hints.addr_format;
  if (format > FI_SOCKADDR_IN6) return "address format";
  if (hints.src_addr != nullptr &&
      !ServiceName::Decode(BytesAt(hints.src_addr, hints.src_addrlen), format)) {
    return "source address, which is not of a node and service";
  }
  if (hints.dest_addr != nullptr && hints.dest_addrlen < Name::SizeIn(format)) {
    return "length of address";
  }
  return nullptr;
}

const char* Lack(const fi_info& hints) {
  const auto tx = OrNone(hints.tx_attr);
  const auto ep = OrNone(hints.ep_attr);
  const auto domain = OrNone(hints.domain_attr);
  if (!Within(hints.caps | domain.caps, kCapabilities | FI_REMOTE_CQ_DATA)) return "capabilities";
  if ((hints.caps & FI_HMEM) != 0 && !MayOfferHmem(hints)) {
    return "FI_HMEM, which needs a build with CUDA and FI_MR_HMEM";
  }
  if (const char* lack = LackOfAddresses(hints)) return lack;
  if (!CanOfferQueue(tx, kSendFlags) || tx.inject_size > kInjectSize ||
      tx.rma_iov_limit > kIovLimit) {
    return "transmit attributes";
  }
  if (!CanOfferQueue(OrNone(hints.rx_attr), kReceiveFlags)) return "receive attributes";
  if (ep.type != FI_EP_UNSPEC && ep.type != FI_EP_RDM) return "endpoint type";
  if (ep.protocol != FI_PROTO_UNSPEC) return "protocol";
  if (ep.max_msg_size > kMaxMessageSize) return "message size";
  if (!Within(ep.mem_tag_format, kTagBits)) return "tag of over 62 bits";
  if (std::max({ep.tx_ctx_cnt, ep.rx_ctx_cnt, domain.max_ep_tx_ctx, domain.max_ep_rx_ctx}) > 1 ||
      domain.max_ep_stx_ctx != 0 || domain.max_ep_srx_ctx != 0) {
    return "scalable or shared contexts";
  }
  if (ep.auth_key_size != 0 || domain.auth_key_size != 0) return "authorization keys";
  if (domain.data_progress == FI_PROGRESS_AUTO) return "automatic progress";
  if (domain.cq_data_size > kCqDataSize) return "size of CQ data";
  if (domain.mr_iov_limit > 1 || domain.mr_key_size > kKeySize) return "memory region attributes";
  if (domain.max_err_data > kErrorTextBytes) return "size of error data";
  if (!NamesUs(domain.name) || !NamesUs(OrNone(hints.fabric_attr).name)) return "name";
  return nullptr;
}

// What the application has chosen, or else our preference.
template <typename T>
T Chosen(T hint, T preference) {
  return hint == T{} ? preference : hint;
}

// Only a GPU's memory needs registering for local use. The two old modes must be given back.
int RegionMode(int hint, std::uint64_t caps) {
  if (hint == kBasicRegions || hint == kScalableRegions) return hint;
  return (caps & FI_HMEM) != 0 ? FI_MR_HMEM : 0;
}

fi_info* Describe(const fi_info& hints) {
  const std::uint64_t caps = CapabilitiesFor(hints);
  const auto tx_hints = OrNone(hints.tx_attr);
  const auto rx_hints = OrNone(hints.rx_attr);
  const auto domain_hints = OrNone(hints.domain_attr);
  const bool level_chosen = !Within(tx_hints.op_flags, FI_COMPLETION | FI_INJECT);
  const std::uint64_t order = kOrders | tx_hints.msg_order | rx_hints.msg_order;
  std::string name = Provider().name;

  fi_tx_attr tx{.caps = caps & kOfTransmits,
                .op_flags = tx_hints.op_flags | (level_chosen ? 0 : FI_INJECT_COMPLETE),
                .msg_order = order,
                .inject_size = kInjectSize,
                .size = std::max(tx_hints.size, kUsualCount),
                .iov_limit = kIovLimit,
                .rma_iov_limit = kIovLimit};
  fi_rx_attr rx{.caps = caps & kOfReceives,
                .op_flags = rx_hints.op_flags,
                .msg_order = order,
                .size = std::max(rx_hints.size, kUsualCount),
                .iov_limit = kIovLimit};
  fi_ep_attr ep{.type = FI_EP_RDM,
                .max_msg_size = kMaxMessageSize,
                .max_order_raw_size = kMaxMessageSize,
                .max_order_war_size = kMaxMessageSize,
                .max_order_waw_size = kMaxMessageSize,
                .mem_tag_format = Chosen<std::uint64_t>(OrNone(hints.ep_attr).mem_tag_format,
                                                        0xaaaa'aaaa'aaaa'aaaa & kTagBits),
                .tx_ctx_cnt = 1,
                .rx_ctx_cnt = 1};
  fi_domain_attr domain{.domain = domain_hints.domain,
                        .name = name.data(),
                        .threading = Chosen(domain_hints.threading, FI_THREAD_SAFE),
                        .control_progress = Chosen(domain_hints.control_progress, FI_PROGRESS_AUTO),
                        .data_progress = FI_PROGRESS_MANUAL,
                        .resource_mgmt = FI_RM_ENABLED,
                        .av_type = domain_hints.av_type,
                        .mr_mode = RegionMode(domain_hints.mr_mode, caps),
                        .mr_key_size = Chosen(domain_hints.mr_key_size, kKeySize),
                        .cq_data_size = kCqDataSize,
                        .cq_cnt = std::max(domain_hints.cq_cnt, kUsualCount),
                        .ep_cnt = std::max(domain_hints.ep_cnt, kUsualCount),
                        .tx_ctx_cnt = std::max(domain_hints.tx_ctx_cnt, kUsualCount),
                        .rx_ctx_cnt = std::max(domain_hints.rx_ctx_cnt, kUsualCount),
                        .max_ep_tx_ctx = 1,
                        .max_ep_rx_ctx = 1,
                        .cntr_cnt = std::max(domain_hints.cntr_cnt, kUsualCount),
                        .mr_iov_limit = 1,
                        .caps = kReach,
                        .max_err_data = kErrorTextBytes,
                        .mr_cnt = std::max(domain_hints.mr_cnt, kUsualCount)};
  fi_fabric_attr fabric{.fabric = OrNone(hints.fabric_attr).fabric,
                        .name = name.data(),
                        .prov_version = Provider().version};
  const fi_info info{.caps = caps,
                     .addr_format = hints.addr_format,
                     .src_addrlen = hints.src_addrlen,
                     .dest_addrlen = hints.dest_addr == nullptr ? 0 : hints.dest_addrlen,
                     .src_addr = hints.src_addr,
                     .dest_addr = hints.dest_addr,
                     .tx_attr = &tx,
                     .rx_attr = &rx,
                     .ep_attr = &ep,
                     .domain_attr = &domain,
                     .fabric_attr = &fabric};
  return fi_dupinfo(&info);
}

// Puts what `node` and `service` name into the hints, gives them a source if they have none, and
// settles FI_SOCKADDR on one family. They then refer to the two names. Returns whether it could.
bool SetAddresses(const char* node, const char* service, std::uint64_t flags, fi_info& hints,
                  Name& source, Name& destination) {
  std::uint32_t& format = hints.addr_format;
  const auto settle = [&format](const std::optional<ServiceName>& name) {
    if (name && format == FI_SOCKADDR) format = name->socket_format();
  };
  const auto set = [&](const char* node, const char* service, std::uint64_t flags) {
    const std::optional<ServiceName> named = ServiceName::Resolve(node, service, flags, format);
    if (!named) return false;
    settle(named);
    const bool is_source = (flags & FI_SOURCE) != 0;
    Name& name = is_source ? source : destination;
    name = named->Encode(format);
    (is_source ? hints.src_addr : hints.dest_addr) = name.storage.data();
    (is_source ? hints.src_addrlen : hints.dest_addrlen) = name.size;
    return true;
  };
  if (hints.src_addr != nullptr)
    settle(ServiceName::Decode(BytesAt(hints.src_addr, hints.src_addrlen), format));
  if (hints.dest_addr != nullptr)
    settle(ServiceName::Decode(BytesAt(hints.dest_addr, hints.dest_addrlen), format));
  if ((node != nullptr || service != nullptr) && !set(node, service, flags)) return false;
  return hints.src_addr != nullptr || set(nullptr, nullptr, FI_SOURCE);
}

bool Offers(const char* lack) {
  if (lack != nullptr)
    FI_INFO(&Provider(), FI_LOG_CORE, "cannot offer what the hints ask for: %s\n", lack);
  return lack == nullptr;
}

}  // namespace

bool CanOffer(const fi_info& hints) { return Offers(Lack(hints)); }

std::uint64_t CapabilitiesFor(const fi_info& hints) {
  std::uint64_t caps = hints.caps;
  if (caps == 0) return MayOfferHmem(hints) ? kCapabilities : kCapabilities & ~FI_HMEM;
  if ((caps & (kMessages | kAccesses)) == 0)
    caps |= (caps & kOfAccesses) != 0 ? kAccesses : kMessages;
  if ((caps & kMessages) != 0 && (caps & kOfMessages) == 0) caps |= kOfMessages;
  if ((caps & kAccesses) != 0 && (caps & kOfAccesses) == 0) caps |= kOfAccesses;
  return caps | kReach;
}

int GetInfo(std::uint32_t version, const char* node, const char* service, std::uint64_t flags,
            const fi_info* given, fi_info** info) noexcept try {
  // With no hints, all that there is is shown.
  fi_tx_attr in_order{.msg_order = kOrdersOfRma};
  fi_domain_attr with_hmem{.mr_mode = FI_MR_HMEM};
  fi_info hints =
      given != nullptr ? *given : fi_info{.tx_attr = &in_order, .domain_attr = &with_hmem};

  Name source;
  Name destination;
  const char* lack = SetAddresses(node, service, flags, hints, source, destination)
                         ? Lack(hints)
                         : "node or service";
  if (FI_VERSION_LT(version, FI_VERSION(1, 5))) lack = "API version, before 1.5";
  if (const std::uint64_t format = OrNone(hints.ep_attr).mem_tag_format;
      FI_VERSION_GE(version, FI_VERSION(2, 0)) && format != 0 && format <= kLastNamedTagFormat) {
    lack = "tag of over 62 bits";
  }
  if (!Offers(lack)) return -FI_ENODATA;
  *info = Describe(hints);
  return *info == nullptr ? -FI_ENOMEM : 0;
} catch (const std::bad_alloc&) {
  return -FI_ENOMEM;
}

}  // namespace towline::provider
