#pragma once

#include "core/memory/copy_queue.h"

namespace towline::core {

class ReceiveOperation;

// What a receive has if its buffers are on a GPU, or wait for a stream. Its InboundTransfer hands
// it the bytes, and completes once they have landed.
class GpuReceive final : private CopyQueue {
 public:
  GpuReceive(ReceiveOperation& receive, GpuBuffers buffers);
  GpuReceive(const GpuReceive&) = delete;
  GpuReceive& operator=(const GpuReceive&) = delete;
  [[gnu::noinline,
    gnu::cold]] ~GpuReceive() = default;  // Out of the way of host memory's receives.

  const GpuBuffers& buffers() const { return buffers_; }
  bool awaits_stream() { return !streams_.succeeded(); }
  bool landed() { return landing_.succeeded(); }

  // Returns where a lane should put the bytes that are for `destination`.
  Scatter BeginChunk(Scatter destination);
  void EndChunk();
  // As CopyQueue::Pull.
  Status Fetch(const std::shared_ptr<IpcGuard>& guard, const IpcReference& from, Scatter to) {
    return Pull(buffers_, guard, from, to, landing_);
  }
  // No more is coming, so nothing is gained by gathering.
  using CopyQueue::Submit;

  // For a message that is whole in host memory, where it must stay until Stop. Only the first call
  // has an effect.
  void CopyWhole(Bytes message);
  // Returns whether there was one and it has landed.
  bool AwaitWhole();

  // Afterwards nothing touches the buffers. No lane may still be filling a chunk.
  void Stop();

 private:
  void OnCopied() override;

  ReceiveOperation& receive_;
  const GpuBuffers buffers_;
  Copies streams_;
  Staged chunk_;
  Scatter chunk_destination_;
  bool copying_whole_ = false;
  Copies landing_;
};

}  // namespace towline::core
