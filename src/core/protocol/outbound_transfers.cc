#include "core/protocol/outbound_transfers.h"

#include <algorithm>

#include "core/endpoint/access_frames.h"

namespace towline::core {

namespace {

Bytes NextRun(const SendOperation& send) {
  return send.unsent.empty() ? Bytes() : Gather(send.unsent).Next();
}

// For a window on host memory. Null if it is better off copied.
Registrar* ChooseRegistrar(const SendOperation& send, Lane& lane, Bytes run) {
  if (Registrar* server = send.may_serve ? lane.ReadServerFor(run) : nullptr) return server;
  return lane.PrefersWindow(run) ? lane.device().registrar : nullptr;
}

}  // namespace

void OutboundTransfers::Start(SendOperation& send, const Control& clear_to_send) {
  send.stage = SendOperation::Stage::kStreaming;
  send.unsent = send.data().First(clear_to_send.value);
  send.offset = 0;
  if ((clear_to_send.detail & ClearFlags::kNoWindows) != 0) send.may_register = false;
  send.may_serve = (clear_to_send.detail & ClearFlags::kNoServedWindows) == 0;
  if (send.gpu != nullptr)
    send.gpu->Start((clear_to_send.detail & ClearFlags::kTakesReferences) != 0);
  Resume(send);
}

// Meanwhile it stays out of the queue, where it would hold up the others.
void OutboundTransfers::Resume(SendOperation& send) {
  if (send.stage != SendOperation::Stage::kStreaming || queue_.Linked(send)) return;
  if (send.gpu == nullptr || !send.gpu->awaits_stream()) queue_.PushBack(send);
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
      if (!SendNextPart(*send, pending)) {
        if (send->gpu != nullptr) StageAhead(pending);
        return;
      }
      if (!send->unsent.empty()) continue;
      send->stage = kSent;
    }
    queue_.Remove(*send);
  }
}

// So that the pipeline does not run dry between two messages.
void OutboundTransfers::StageAhead(std::size_t pending) {
  std::size_t room = CopyQueue::kBytesAhead;
  for (SendOperation& send : queue_) {
    if (send.gpu == nullptr || send.stage != SendOperation::Stage::kStreaming) return;
    PlanForGpu(send, pending);
    if (!send.gpu->staging()) return;
    const std::size_t staged = std::max(send.gpu->StageAhead(room), CopyQueue::kStageBytes);
    if (staged >= room) return;
    room -= staged;
  }
}

// If the next run is on a GPU, it gets a window, or goes by reference, or begins the staging.
Stripe OutboundTransfers::PlanForGpu(SendOperation& send, std::size_t pending) {
  const Bytes run = NextRun(send);
  Gpu* const gpu = run.empty() ? nullptr : send.gpu->buffers().GpuOf(run.data());
  if (gpu == nullptr || send.gpu->staging() || send.gpu->sends_references()) return {};
  const Stripe usual = send.may_register ? ChooseWindow(run.size(), pending) : Stripe();
  if (usual.path != nullptr) {
    // That rail's port may be too far from the GPU.
    for (Path* path : {usual.path, channel_.session().primary()}) {
      Registrar* const port = path->lane->device().registrar;
      const std::size_t bytes = port == nullptr ? 0 : port->GpuWindowBytes(run, *gpu, usual.bytes);
      if (bytes != 0) return {path, bytes};
    }
  }
  send.gpu->BeginStaging();
  return {};
}

// Returns false if it must wait for the lane, for a copy, or for a window to be read.
bool OutboundTransfers::SendNextPart(SendOperation& send, std::size_t pending) {
  const Bytes run = NextRun(send);
  std::size_t chunk_bytes = SIZE_MAX;
  if (send.gpu != nullptr && !run.empty()) {
    const Stripe window = PlanForGpu(send, pending);
    if (send.gpu->staging()) return send.gpu->SendStaged();
    if (Gpu* gpu = send.gpu->buffers().GpuOf(run.data())) {
      return window.path == nullptr
                 ? send.gpu->SendReference(run)
                 : OpenWindowOn(send, *window.path, *window.path->lane->device().registrar,
                                run.first(window.bytes), gpu);
    }
    if (send.gpu->buffers().has_gpu_memory()) chunk_bytes = run.size();
  }
  const Stripe window = send.may_register ? ChooseWindow(run.size(), pending) : Stripe();
  if (window.path != nullptr) {
    const Bytes part = run.first(window.bytes);
    if (Registrar* registrar = ChooseRegistrar(send, *window.path->lane, part)) {
      return OpenWindowOn(send, *window.path, *registrar, part, nullptr);
    }
  }
  const Gather chunk =
      send.unsent.First(std::min(chunk_bytes, channel_.session().ChunkBytesAt(run.data())));
  const Control header{.type = FrameType::kChunk, .id = send.header.id, .value = send.offset};
  if (!send.Transmit(header, chunk)) return false;
  send.Advance(chunk.size());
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
bool OutboundTransfers::OpenWindowOn(SendOperation& send, Path& path, Registrar& registrar,
                                     Bytes run, Gpu* gpu) {
  const std::size_t rails = std::clamp<std::size_t>(channel_.session().rails(), 1, kMaxPorts);
  const auto weight = static_cast<std::uint32_t>(((run.size() - 1) / ReadWindow::kMaxBytes) + 1);
  if (open_windows_ + weight > rails * Registrar::kMaxWindows) return false;
  Result<Registration> registration =
      registrar.Register({const_cast<std::byte*>(run.data()), run.size()}, {.get = true},
                         Registrar::Lifetime::kOperation, gpu);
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
  auto& window =
      runtime_.pool.New<OpenWindow>(*std::move(registration), header.offset, path.id, weight);
  send.windows.PushBack(window);
  open_windows_ += weight;
  if (channel_.session().has_rails()) {
    path.meter.OnPosted(window.metered_bytes = header.size, runtime_.clock->Now());
  }
  path.by_device.sent += run.size();
  channel_.session().CountBulk(run.size());
  if (gpu != nullptr) {
    send.context().copy_engine->LogOnce(CopyEngine::Way::kRdma, channel_.transport());
  }
  send.Advance(run.size());
  return true;
}

void OutboundTransfers::CloseWindow(OpenWindow& window, bool was_read) {
  if (Path* path = window.metered_bytes == 0 ? nullptr : channel_.session().FindPath(window.path)) {
    was_read ? path->meter.OnCompleted(window.metered_bytes, runtime_.clock->Now())
             : path->meter.OnAbandoned(window.metered_bytes);
  }
  open_windows_ -= window.weight;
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
