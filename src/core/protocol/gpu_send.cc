#include "core/protocol/gpu_send.h"

#include "core/protocol/send.h"
#include "core/protocol/sender.h"

namespace towline::core {

GpuSend::GpuSend(SendOperation& send, GpuBuffers buffers)
    : CopyQueue(*send.context().copy_engine), send_(send), buffers_(std::move(buffers)) {
  AwaitStreams(buffers_, streams_);
}

bool GpuSend::StagePayload() {
  if (awaits_stream()) return false;
  const Bytes descriptor = send_.descriptor.span();
  if (payload_.bytes.size() != descriptor.size() + send_.header.length) {
    payload_ = Stage(buffers_, descriptor.size() + send_.header.length);
    Copy(payload_.bytes.data(), descriptor);
    Download(buffers_, send_.data(), {payload_.owner, payload_.bytes.subspan(descriptor.size())},
             payload_copies_);
    Submit();
  }
  return payload_copies_.succeeded();
}

void GpuSend::Start(bool takes_references) {
  guard_ = takes_references ? send_.channel.session().lane().ipc_guard() : nullptr;
}

bool GpuSend::SendReference(Bytes run) {
  run = run.first(std::min(run.size(), IpcReference::kMaxReferencedBytes));
  const Result<IpcReference> reference = buffers_.Export(run, guard_->KeyFor(send_.header.id));
  if (!reference.ok()) {
    send_.channel.Log(LogLevel::kDebug, "op=send copies its data: %s",
                      reference.status().ToString());
    BeginStaging();
    return true;
  }
  const Control header{FrameType::kReference, static_cast<std::uint32_t>(run.size()),
                       send_.header.id, send_.offset};
  if (!send_.Transmit(header, Gather(Bytes(reference->Encode())))) return false;
  engine().LogOnce(CopyEngine::Way::kIpc, send_.channel.transport());
  has_sent_references_ = true;
  send_.Advance(run.size());
  return true;
}

void GpuSend::BeginStaging() {
  engine().LogOnce(CopyEngine::Way::kStaged, send_.channel.transport());
  staging_ = true;
  unstaged_ = send_.unsent;
}

std::size_t GpuSend::StageAhead(std::size_t bytes) {
  const auto staged = [this] { return send_.unsent.size() - unstaged_.size(); };
  while (staged() < bytes && !unstaged_.empty()) {
    Part& part = unsent_.emplace_back(Stage(buffers_, std::min(unstaged_.size(), kStageBytes)));
    Download(buffers_, unstaged_.Take(part.unsent.size()), part.staged, part.copies);
    Submit();
  }
  return staged();
}

bool GpuSend::SendStaged() {
  while (!sent_.empty() && sent_.front().frames_in_lane == 0) sent_.pop_front();
  StageAhead(kBytesAhead);
  Part& part = unsent_.front();
  if (!part.copies.succeeded()) return false;

  Channel& channel = send_.channel;
  const Gather chunk =
      Gather(part.unsent).First(channel.session().ChunkBytesAt(part.unsent.data()));
  const Control header{.type = FrameType::kChunk, .id = send_.header.id, .value = send_.offset};
  const Lane::SendResult result = channel.SendData(header, chunk, part, Borrow::kUntilAcknowledged);
  if (result == Lane::SendResult::kBusy) return false;
  if (result == Lane::SendResult::kPending) ++part.frames_in_lane;
  send_.Advance(chunk.size());
  part.unsent = part.unsent.subspan(chunk.size());
  if (part.unsent.empty()) sent_.splice(sent_.end(), unsent_, unsent_.begin());
  return true;
}

void GpuSend::Stop() {
  if (std::exchange(has_sent_references_, false)) guard_->Revoke(send_.header.id);
  staging_ = false;
  sent_.splice(sent_.end(), unsent_);
  for (; !sent_.empty(); sent_.pop_back()) {
    if (sent_.back().frames_in_lane != 0 && send_.channel.open()) {
      send_.channel.session().Reclaim(sent_.back());
    }
  }
}

Status GpuSend::failure() {
  for (Copies* copies : {&streams_, &payload_copies_}) {
    if (copies->done() && !copies->status().ok()) return copies->status();
  }
  for (Part& part : unsent_) {
    if (part.copies.done() && !part.copies.status().ok()) return part.copies.status();
  }
  return {};
}

void GpuSend::OnCopied() { send_.sender.OnGpuProgress(send_, failure()); }

}  // namespace towline::core
