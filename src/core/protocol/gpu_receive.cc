#include "core/protocol/gpu_receive.h"

#include "core/protocol/inbound_transfer.h"
#include "core/protocol/receive.h"

namespace towline::core {

GpuReceive::GpuReceive(ReceiveOperation& receive, GpuBuffers buffers)
    : CopyQueue(*receive.context().copy_engine), receive_(receive), buffers_(std::move(buffers)) {
  AwaitStreams(buffers_, streams_);
}

Scatter GpuReceive::BeginChunk(Scatter destination) {
  chunk_ = Stage(buffers_, destination.size());
  chunk_destination_ = destination;
  return Scatter(chunk_.bytes);
}

void GpuReceive::EndChunk() {
  Upload(buffers_, std::exchange(chunk_, {}), chunk_destination_, landing_);
}

// A driver stages ordinary memory by itself, which for one small copy is as good.
void GpuReceive::CopyWhole(Bytes message) {
  if (std::exchange(copying_whole_, true)) return;
  Upload(buffers_, {nullptr, {const_cast<std::byte*>(message.data()), message.size()}},
         receive_.buffers.all(), landing_);
  Submit();
}

bool GpuReceive::AwaitWhole() {
  if (!copying_whole_) return false;
  landing_.Await();
  return landed();
}

void GpuReceive::Stop() {
  landing_.Clear();
  chunk_ = {};
  copying_whole_ = false;
}

void GpuReceive::OnCopied() {
  if (receive_.done()) return;
  if (streams_.done() && !streams_.status().ok()) return receive_.Fail(streams_.status());
  if (receive_.transfer == nullptr) return;
  const Status landing = landing_.done() ? landing_.status() : Status();
  if (landing.ok()) return receive_.transfer->Advance();
  const bool revoked = landing.code() == Code::kUnavailable && !copying_whole_;
  revoked ? receive_.transfer->RefuseReferences(landing) : receive_.Fail(landing);
}

}  // namespace towline::core
