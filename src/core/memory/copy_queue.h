// Moves bytes between the application's GPU memory and ours, or from a peer's.
#pragma once

#include <memory>
#include <vector>

#include "core/base/cursor.h"
#include "core/memory/copy_engine.h"
#include "core/memory/gpu_buffers.h"

namespace towline::core {

// Copies with one outcome. Once it is destroyed or cleared, none of them touches memory (G2).
class Copies {
 public:
  Copies() = default;
  Copies(const Copies&) = delete;
  Copies& operator=(const Copies&) = delete;
  ~Copies() { Clear(); }

  // Whether all have ended, or one has failed.
  bool done();
  bool succeeded() { return done() && status_.ok(); }
  // As of the last of those two calls. See CopyBatch::outcome.
  const Status& status() const { return status_; }
  void Await();
  void Clear();

 private:
  friend CopyQueue;

  std::vector<Ref<CopyBatch>> batches_;
  std::size_t ended_ = 0;
  Status status_;
};

// The base of whatever has copies made. It gathers them into batches, which start once they are
// full, at Submit, or else later in this round of progress. Destroy its Copies before it.
class CopyQueue : public ListLink<CopyEngine> {
 public:
  // The unit of a pipeline: large enough for the bus, and small enough to overlap with the network.
  static constexpr std::size_t kStageBytes = std::size_t{256} << 10;
  // What one user of a pipeline copies ahead of the network.
  static constexpr std::size_t kBytesAhead = std::size_t{4} << 20;

 protected:
  explicit CopyQueue(CopyEngine& engine) : engine_(engine) {}
  ~CopyQueue() = default;

  CopyEngine& engine() const { return engine_; }

  // `done` is done once the work that is queued on the buffers' streams has ended.
  void AwaitStreams(const GpuBuffers& buffers, Copies& done);

  Staged Stage(const GpuBuffers& buffers, std::size_t size) {
    return engine_.staging_.Take(buffers.any_gpu(), size);
  }
  // In these, the list is of `buffers`. Those of its pieces that are host memory are copied at
  // once.
  void Download(const GpuBuffers& buffers, Gather from, const Staged& to, Copies& done);
  void Upload(const GpuBuffers& buffers, const Staged& from, Scatter to, Copies& done);
  // Fails, having done nothing, if the peer's memory cannot be mapped.
  Status Pull(const GpuBuffers& buffers, const std::shared_ptr<IpcGuard>& guard,
              const IpcReference& from, Scatter to, Copies& done);

  void Submit();
  // Has OnCopied called, although nothing may have ended.
  void Notify() { engine_.Notify(*this); }

 private:
  friend CopyEngine;

  // Only while the worker polls. It may destroy this.
  virtual void OnCopied() = 0;

  struct Route {
    Gpu& gpu;
    Gpu::Direction direction;
    CopyBatch::Guarded guarded{};
  };

  void Add(const Route& route, std::byte* to, Bytes from, const std::shared_ptr<const void>& kept,
           Copies& done);
  CopyBatch& NewBatch(const Route& route, Copies& done);
  CopyBatch* open_batch() const;

  CopyEngine& engine_;
  IntrusiveList<CopyBatch, CopyQueue> batches_;  // Those that have not ended.
};

}  // namespace towline::core
