#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "core/base/intrusive_list.h"
#include "core/base/ref.h"
#include "core/base/runtime.h"
#include "core/memory/gpu.h"
#include "core/memory/import_cache.h"
#include "core/memory/ipc_guard.h"
#include "core/memory/staging_pool.h"

namespace towline::core {

class CopyEngine;
class CopyQueue;

// Copies that go to the driver in one call and have one outcome, or a wait for one of the
// application's streams. Dropping it drops what has not been started, and waits for the rest.
class CopyBatch final : public RefCounted, public ListLink<CopyEngine>, public ListLink<CopyQueue> {
 public:
  // Of one that reads a peer's memory.
  struct Guarded {
    bool operator==(const Guarded&) const = default;

    std::shared_ptr<IpcGuard> guard;
    IpcKey key;
  };

  CopyBatch(CopyEngine& engine, CopyQueue& queue, Gpu& gpu, Gpu::Direction direction,
            Guarded guarded);

  // None until it has ended. Code::kUnavailable means that its key was revoked.
  const std::optional<Status>& outcome() const { return outcome_; }
  // Afterwards it touches no memory. It does not wait for a stream of the application's.
  void Await() noexcept;

 private:
  friend CopyEngine;
  friend CopyQueue;

  ~CopyBatch() override;

  bool started() const { return event_.handle != nullptr || outcome_.has_value(); }

  CopyEngine& engine_;
  CopyQueue& queue_;  // While it is linked there.
  Gpu& gpu_;
  const Gpu::Direction direction_;
  const Guarded guarded_;
  std::shared_ptr<IpcRead> read_;
  std::uint32_t overruns_ = 0;  // The guard's, at the start.
  bool open_ = false;           // More may be added, unless it has started.
  CopyList copies_;
  std::size_t bytes_ = 0;
  absl::InlinedVector<std::shared_ptr<const void>, 2> kept_;  // The memory that it needs.
  Gpu::Event event_;
  std::optional<Status> outcome_;
};

// Runs a worker's copies, and tells each CopyQueue when some of its own have ended.
//
// A stream of the application's is waited for by polling. If our own streams waited for it, one
// long kernel would hold up every transfer, and a cancel with them.
class CopyEngine {
 public:
  CopyEngine(Runtime& runtime, std::unique_ptr<GpuDriver> driver);

  GpuDriver& driver() const { return *driver_; }
  Runtime& runtime() const { return runtime_; }

  // For a worker that stops. Afterwards no copy runs, and no queue is told of anything.
  void Halt() noexcept;

  // The ways that GPU memory travels. Each is logged when a worker first takes it.
  enum class Way : std::uint8_t { kStaged, kIpc, kRdma };
  void LogOnce(Way way, std::string_view transport);

 private:
  friend CopyBatch;
  friend CopyQueue;
  using Batches = IntrusiveList<CopyBatch, CopyEngine>;

  void Open(CopyBatch& batch);
  void Close(CopyBatch& batch);
  // If one of these two fails, its queue is told later.
  void Start(CopyBatch& batch);
  void Mark(CopyBatch& batch, void* stream);

  void StartWaiting();
  void Track(CopyBatch& batch, const Result<Gpu::Event>& event);
  void End(CopyBatch& batch, const Status& status);
  void Notify(CopyQueue& queue);
  void PollSoon();
  void Poll();

  Runtime& runtime_;
  const std::unique_ptr<GpuDriver> driver_;
  StagingPool staging_{runtime_};
  ImportCache imports_{runtime_.timers};
  Batches open_;
  Batches waiting_;                                            // For others to end.
  std::map<std::pair<Gpu*, std::uint64_t>, Batches> running_;  // By stream.
  std::size_t running_bytes_ = 0;
  IntrusiveList<CopyQueue, CopyEngine> due_;
  Timer poll_{runtime_.timers, [this] { Poll(); }};
  Instant last_news_{};
  bool has_news_ = false;
  bool halted_ = false;
  std::vector<std::pair<Way, std::string_view>> logged_;
};

}  // namespace towline::core
