#pragma once

#include <list>
#include <memory>

#include "core/lane/lane.h"
#include "core/memory/copy_queue.h"

namespace towline::core {

struct SendOperation;

// What a send has if its data is on a GPU, or waits for a stream. Lanes see only host memory, so
// the data reaches them through staging buffers, unless the receiver can fetch it by itself.
class GpuSend final : private CopyQueue {
 public:
  GpuSend(SendOperation& send, GpuBuffers buffers);
  GpuSend(const GpuSend&) = delete;
  GpuSend& operator=(const GpuSend&) = delete;
  [[gnu::noinline, gnu::cold]] ~GpuSend() { Stop(); }  // Out of the way of host memory's sends.

  const GpuBuffers& buffers() const { return buffers_; }
  bool awaits_stream() { return !streams_.succeeded(); }

  // For an eager message. Has its whole payload copied, and returns whether that is done.
  bool StagePayload();
  Bytes staged_payload() const { return payload_.bytes; }

  // The rest is for a rendezvous, and works on SendOperation::unsent.
  void Start(bool takes_references);
  bool sends_references() const { return guard_ != nullptr; }
  // This and SendStaged return false if they must wait.
  bool SendReference(Bytes run);

  // From here to the end, all of the data passes through the pipeline.
  void BeginStaging();
  bool staging() const { return staging_; }
  // Keeps up to `bytes` in the pipeline, and returns how many there are.
  std::size_t StageAhead(std::size_t bytes);
  bool SendStaged();

  // The receiver has done with all references.
  void OnReceived() { has_sent_references_ = false; }
  // Afterwards nothing touches the buffers, and the lane has given back the stages.
  void Stop();

 private:
  // One buffer of the pipeline.
  struct Part final : SendToken {
    explicit Part(Staged staged) : staged(std::move(staged)), unsent(this->staged.bytes) {}
    void OnSent() override {
      if (--frames_in_lane == 0 && unsent.empty()) staged = {};
    }

    Staged staged;
    Bytes unsent;
    std::uint32_t frames_in_lane = 0;
    Copies copies;
  };

  void OnCopied() override;
  Status failure();

  SendOperation& send_;
  const GpuBuffers buffers_;
  Copies streams_;

  Staged payload_;
  Copies payload_copies_;

  std::shared_ptr<IpcGuard> guard_;
  bool has_sent_references_ = false;
  bool staging_ = false;
  Gather unstaged_;
  std::list<Part> unsent_;
  std::list<Part> sent_;
};

}  // namespace towline::core
