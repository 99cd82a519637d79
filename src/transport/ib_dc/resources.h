#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "core/base/runtime.h"
#include "transport/ib_common/adapter.h"
#include "transport/ib_common/datagram_queue.h"
#include "transport/ib_common/receive_queue.h"
#include "transport/ib_dc/completions.h"
#include "transport/ib_dc/gate.h"

namespace towline::dc {

// Work requests in one initiator at a time.
inline constexpr std::uint32_t kInitiatorDepth = 120;
// Of the receive buffers. The rest wait to be posted again, or are for packets that come twice.
inline constexpr int kPromisedReceives = 432;

// What DC needs of a device, on either back end. None of it grows with the number of peers.
struct Resources {
  Status Open(const core::Settings& settings, core::EventLoop& loop, ib::Adapter& adapter);

  const ib::Device* device = nullptr;
  ib::Memory* memory = nullptr;
  std::optional<Completions> completions;
  std::unique_ptr<ib::ReceiveQueue> receives;
  std::optional<ib::SlotPool> slots;
  std::unique_ptr<ib::DatagramQueue> notes;
  std::deque<Gate> gates;  // One for each initiator.
};

}  // namespace towline::dc
