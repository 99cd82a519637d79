// What the provider offers.
#pragma once

#include <rdma/fabric.h>
#include <rdma/providers/fi_prov.h>

#include <cstddef>
#include <cstdint>

namespace towline::provider {

inline constexpr std::size_t kInjectSize = 4096;
inline constexpr std::size_t kIovLimit = 64;
inline constexpr std::size_t kErrorTextBytes = 256;

// The two highest bits of Towline's tag are the provider's.
inline constexpr std::uint64_t kUntaggedBit = std::uint64_t{1} << 63;
inline constexpr std::uint64_t kHasDataBit = std::uint64_t{1} << 62;
inline constexpr std::uint64_t kTagBits = kHasDataBit - 1;

inline constexpr std::uint64_t kDeliveryFlags = FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
// What may be an endpoint's default.
inline constexpr std::uint64_t kSendFlags =
    FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | kDeliveryFlags;
inline constexpr std::uint64_t kReceiveFlags = FI_COMPLETION;

fi_provider& Provider();

// Whether an endpoint can be what `hints` asks for. If not, libfabric's log has the reason.
bool CanOffer(const fi_info& hints);
// With the capabilities that follow from those asked for.
std::uint64_t CapabilitiesFor(std::uint64_t asked);

int GetInfo(std::uint32_t version, const char* node, const char* service, std::uint64_t flags,
            const fi_info* hints, fi_info** info) noexcept;

}  // namespace towline::provider
