// Read windows for regions that can have no memory window, because the device has none or they are
// read-only. Registering each message would cap a stream near 100 Gb/s, and the region's own key
// would open all of it. So the owner serves such a read, and neither side registers or copies:
//
//   The reader posts a receive of its buffer, and sends a ReadRequest   (ReadRequester)
//   The owner looks the window up                                       (ServedWindows)
//   and answers with a send, straight from the region                   (ReadServer)
//
// They have a pair of queue pairs to themselves, so that answers meet their receives in order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/base/settings.h"
#include "core/base/wire.h"
#include "core/lane/remote_access.h"
#include "transport/ib_common/rc_queue_pair.h"
#include "transport/ib_common/slots.h"

namespace towline::rc {

// Set in the address of a served window. No true address has it, and none that ib::Memory draws.
inline constexpr std::uint64_t kServedAddressBit = std::uint64_t{1} << 63;
// Of the initiator that asks for them, after those for RDMA work.
inline constexpr std::uint8_t kRequesterIndex = core::kMaxRcQueuePairs;
// That either side has in flight.
inline constexpr std::uint32_t kMaxServedReads = 16;

inline bool IsServed(const core::Work& work) {
  return work.kind == core::Work::Kind::kGet && work.region == core::RegionToken() &&
         (work.device.address & kServedAddressBit) != 0;
}

// An answer that is not of this size says that the window is not open.
struct ReadRequest {
  static constexpr std::size_t kBytes = 16;

  void EncodeTo(std::byte* to) const { core::StoreAll(to, address, key, size); }
  static ReadRequest Decode(const std::byte* from) {
    return {core::Load<std::uint64_t>(from), core::Load<std::uint32_t>(from + 8),
            core::Load<std::uint32_t>(from + 12)};
  }

  std::uint64_t address;
  std::uint32_t key;
  std::uint32_t size;
};

// These two return 0 or an errno. The send is signalled.
inline int PostSend(ibv_qp& qp, std::uint64_t id, ibv_sge data) {
  ibv_send_wr send{};
  send.wr_id = id;
  send.sg_list = &data;
  send.num_sge = data.length == 0 ? 0 : 1;  // To some devices a length of 0 means 2 GiB.
  send.opcode = IBV_WR_SEND;
  send.send_flags = IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  return ibv_post_send(&qp, &send, &refused);
}

inline int PostReceive(ibv_qp& qp, std::uint64_t id, ibv_sge buffer) {
  ibv_recv_wr receive{.wr_id = id, .next = nullptr, .sg_list = &buffer, .num_sge = 1};
  ibv_recv_wr* refused = nullptr;
  return ibv_post_recv(&qp, &receive, &refused);
}

// What the control thread makes for an initiator, or for a ReadServer.
struct Attachment {
  Status OpenForServedReads(const ib::Device& device, ibv_cq* cq) {
    const Status status = requests.Open(device, kMaxServedReads, ReadRequest::kBytes);
    return status.ok() ? pair.Open(device, {cq, nullptr, kMaxServedReads, kMaxServedReads})
                       : status;
  }

  ib::SlotArray requests;  // Only for served reads.
  ib::RcQueuePair pair;
  std::uint64_t serial = 0;  // As AttachRequest's.
};

}  // namespace towline::rc
