#include "core/protocol/outbound_transfers.h"

#include "core/endpoint/access_frames.h"

namespace towline::core {

void OutboundTransfers::Start(SendOperation& send, std::uint64_t bytes) {
  send.stage = SendOperation::Stage::kStreaming;
  send.unsent = send.pieces.all();
  send.unsent.Skip(send.header.descriptor_bytes());
  send.unsent = send.unsent.First(bytes);
  send.offset = 0;
  queue_.PushBack(send);
}

void OutboundTransfers::Pause(SendOperation& send) {
  send.Reclaim();
  Stop(send);
  send.stage = SendOperation::Stage::kPausing;
  queue_.PushBack(send);
}

void OutboundTransfers::Pump() {
  using enum SendOperation::Stage;
  while (SendOperation* send = queue_.front()) {
    if (send->stage == kPausing) {
      if (!send->Transmit(Control{.type = FrameType::kPaused, .id = send->header.id})) return;
      send->stage = kAwaitingCts;
    } else {
      if (!SendNextPart(*send)) return;
      if (!send->unsent.empty()) continue;
      send->stage = kSent;
    }
    queue_.Remove(*send);
  }
}

// Returns false if it must wait for the lane, or for a window to be read.
bool OutboundTransfers::SendNextPart(SendOperation& send) {
  Lane& lane = channel_.session().lane();
  Registrar* device = lane.device().registrar;
  const Bytes run = send.unsent.empty() ? Bytes() : Gather(send.unsent).Next(ReadWindow::kMaxBytes);
  if (device != nullptr && send.may_register && run.size() >= ReadWindow::kMinBytes &&
      lane.PrefersWindow(run)) {
    return open_windows_ < ReadWindow::kMaxOpen && OpenWindowOn(send, *device, run);
  }
  const Gather chunk = send.unsent.First(channel_.session().ChunkBytesAt(run.data()));
  const Control header{.type = FrameType::kChunk, .id = send.header.id, .value = send.offset};
  if (!send.Transmit(header, chunk)) return false;
  send.unsent.Skip(chunk.size());
  send.offset += chunk.size();
  return true;
}

// Each window has a key of its own, so that cancelling the send can revoke it (G2).
bool OutboundTransfers::OpenWindowOn(SendOperation& send, Registrar& device, Bytes run) {
  Result<Registration> registration =
      device.Register({const_cast<std::byte*>(run.data()), run.size()}, {.get = true},
                      Registrar::Lifetime::kOperation);
  if (!registration.ok()) {
    channel_.Log(LogLevel::kDebug, "op=send copies its data: %s", registration.status().ToString());
    send.may_register = false;
    return true;
  }
  const ReadWindow header{send.header.id, send.offset, static_cast<std::uint32_t>(run.size()),
                          registration->key()};
  if (!send.Transmit(header)) {
    registration->OnPeerDone();  // It has never had the key.
    return false;
  }
  send.windows.PushBack(pool_.New<OpenWindow>(*std::move(registration), header.offset));
  ++open_windows_;
  send.unsent.Skip(run.size());
  send.offset += run.size();
  return true;
}

void OutboundTransfers::OnReadDone(SendOperation& send, const Control& read_done) {
  for (OpenWindow& window : send.windows) {
    if (window.offset != read_done.value) continue;
    if (read_done.detail != 0 && !window.registration.lapsed()) {
      return channel_.Abort(
          {Code::kDevice,
           "an RDMA read of a message met a remote access error, though its key was live"});
    }
    window.registration.OnPeerDone();
    return CloseWindow(window);
  }
  channel_.Violation("the end of a read for which no window was open");
}

}  // namespace towline::core
