#include "transport/ib_dc/resources.h"

#include "transport/ib_dc/formats.h"
#include "transport/stream/framing.h"

namespace towline::dc {
namespace {

// With the agent's, these pin 3.8 MiB at the largest MTU.
constexpr std::size_t kReceiveBuffers = 512;
constexpr std::size_t kSendSlots = 256;
constexpr std::size_t kSlotBytes = 4096;
constexpr ib::DatagramQueue::Shape kNoteQueue{
    .key = 0x54574c33, .sends = 64, .send_bytes = Note::kBytes, .receives = 128};

}  // namespace

Status Resources::Open(const core::Settings& settings, core::EventLoop& loop,
                       ib::Adapter& adapter) {
  device = &adapter.device();
  memory = &adapter.memory();
  gates.resize(static_cast<std::size_t>(settings.dc_initiators));

  // After an error all work completes. Some devices leave that in the queue even after a reset.
  const std::size_t places = kReceiveBuffers + (2 * gates.size() * kInitiatorDepth);
  auto cq = ib::CompletionQueue::Create(*device, static_cast<int>(places));
  if (!cq.ok()) return cq.status();
  if ((*cq)->size() < places) {
    return {
        Code::kUnavailable,
        device->port().device + "'s completion queues are too small; lower TOWLINE_DC_INITIATORS"};
  }
  completions.emplace(*std::move(cq), loop);

  auto shared = ib::ReceiveQueue::Create(
      *device, {kReceiveBuffers, device->port().mtu_bytes(), stream::kMaxPreamble});
  if (!shared.ok()) return shared.status();
  receives = *std::move(shared);

  auto array = ib::SlotArray::Create(*device, kSendSlots, kSlotBytes);
  if (!array.ok()) return array.status();
  slots.emplace(*std::move(array));

  auto queue = ib::DatagramQueue::Create(*device, kNoteQueue);
  if (!queue.ok()) return queue.status();
  notes = *std::move(queue);
  const Status status = completions->queue().WakeUp(loop);
  return status.ok() ? notes->cq().WakeUp(loop) : status;
}

}  // namespace towline::dc
