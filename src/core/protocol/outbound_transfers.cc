#include "core/protocol/outbound_transfers.h"

#include <algorithm>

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

void OutboundTransfers::Pump(std::size_t pending) {
  using enum SendOperation::Stage;
  while (SendOperation* send = queue_.front()) {
    if (send->stage == kPausing) {
      if (!send->Transmit(Control{.type = FrameType::kPaused, .id = send->header.id})) return;
      send->stage = kAwaitingCts;
    } else {
      if (!SendNextPart(*send, pending)) return;
      if (!send->unsent.empty()) continue;
      send->stage = kSent;
    }
    queue_.Remove(*send);
  }
}

// Returns false if it must wait for the lane, or for a window to be read.
bool OutboundTransfers::SendNextPart(SendOperation& send, std::size_t pending) {
  const Bytes run = send.unsent.empty() ? Bytes() : Gather(send.unsent).Next(SIZE_MAX);
  const Stripe window = send.may_register ? ChooseWindow(run.size(), pending) : Stripe();
  if (window.path != nullptr && window.path->lane->PrefersWindow(run.first(window.bytes))) {
    const std::size_t rails = std::clamp<std::size_t>(channel_.session().rails(), 1, kMaxPorts);
    return open_windows_ < rails * Registrar::kMaxWindows &&
           OpenWindowOn(send, *window.path, run.first(window.bytes));
  }
  const Gather chunk = send.unsent.First(channel_.session().ChunkBytesAt(run.data()));
  const Control header{.type = FrameType::kChunk, .id = send.header.id, .value = send.offset};
  if (!send.Transmit(header, chunk)) return false;
  send.unsent.Skip(chunk.size());
  send.offset += chunk.size();
  return true;
}

// Its path is null if the bytes cannot have one.
Stripe OutboundTransfers::ChooseWindow(std::size_t bytes, std::size_t pending) {
  Session& session = channel_.session();
  if (bytes < ReadWindow::kMinBytes || session.lane().device().registrar == nullptr) return {};
  Stripe stripe{session.primary(), bytes};
  if (session.has_rails()) {
    // The receiver could not read by a lane that it has yet to adopt.
    const auto usable = [&](const Path& path) {
      return path.confirmed || &path == session.primary();
    };
    const std::size_t behind = (pending - 1) * std::min(bytes, ReadWindow::kMaxBytes);
    stripe = NextStripe(session.paths(), bytes, behind, runtime_.clock->Now(), usable);
  }
  stripe.bytes = std::min(stripe.bytes, ReadWindow::kMaxBytes);
  return stripe;
}

// Each window has a key of its own, so that cancelling the send can revoke it (G2).
bool OutboundTransfers::OpenWindowOn(SendOperation& send, Path& path, Bytes run) {
  Registrar& device = *path.lane->device().registrar;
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
  auto& window = runtime_.pool.New<OpenWindow>(*std::move(registration), header.offset, path.id);
  send.windows.PushBack(window);
  ++open_windows_;
  if (channel_.session().has_rails()) {
    path.meter.OnPosted(window.metered_bytes = header.size, runtime_.clock->Now());
  }
  path.by_device.sent += run.size();
  channel_.session().CountBulk(run.size());
  send.unsent.Skip(run.size());
  send.offset += run.size();
  return true;
}

void OutboundTransfers::CloseWindow(OpenWindow& window, bool was_read) {
  if (Path* path = window.metered_bytes == 0 ? nullptr : channel_.session().FindPath(window.path)) {
    was_read ? path->meter.OnCompleted(window.metered_bytes, runtime_.clock->Now())
             : path->meter.OnAbandoned(window.metered_bytes);
  }
  --open_windows_;
  runtime_.pool.Delete(window);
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
    return CloseWindow(window, /*was_read=*/true);
  }
  channel_.Violation("the end of a read for which no window was open");
}

}  // namespace towline::core
