// What the provider offers.
#pragma once

#include <rdma/fabric.h>
#include <rdma/providers/fi_prov.h>

#include <cstddef>
#include <cstdint>
#include <limits>

namespace towline::provider {

inline constexpr std::size_t kMaxMessageSize = std::numeric_limits<ssize_t>::max();
inline constexpr std::size_t kMaxAtomicBytes = std::size_t{16} << 10;
inline constexpr std::size_t kInjectSize = 4096;
inline constexpr std::size_t kIovLimit = 64;
inline constexpr std::size_t kErrorTextBytes = 256;

inline constexpr std::uint64_t kConfirmingFlags =
    FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
// What may be an endpoint's default.
inline constexpr std::uint64_t kSendFlags =
    FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | kConfirmingFlags;
inline constexpr std::uint64_t kReceiveFlags = FI_COMPLETION | FI_MULTI_RECV;

// These cost large writes their overlap, so an endpoint keeps them only if it is asked to.
inline constexpr std::uint64_t kOrdersOfRma = FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR |
                                              FI_ORDER_WAW | FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW |
                                              FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW;

// FI_MR_BASIC and FI_MR_SCALABLE, which the headers of 2.x warn of.
inline constexpr int kBasicRegions = 1;
inline constexpr int kScalableRegions = 2;

template <typename Attributes>
Attributes OrNone(const Attributes* attributes) {
  return attributes == nullptr ? Attributes{} : *attributes;
}

fi_provider& Provider();

// Whether an endpoint can be what `hints` asks for. If not, libfabric's log has the reason.
bool CanOffer(const fi_info& hints);
// Those that it asks for, and those that follow from them.
std::uint64_t CapabilitiesFor(const fi_info& hints);

int GetInfo(std::uint32_t version, const char* node, const char* service, std::uint64_t flags,
            const fi_info* given, fi_info** info) noexcept;

}  // namespace towline::provider
