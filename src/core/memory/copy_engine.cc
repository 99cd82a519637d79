#include "core/memory/copy_engine.h"

#include <algorithm>
#include <array>
#include <new>

#include "absl/cleanup/cleanup.h"
#include "core/base/system_failure.h"
#include "core/memory/copy_queue.h"

namespace towline::core {
namespace {

// A copy cannot be taken back, so this bounds how long a cancel waits, ours or a peer's.
constexpr std::size_t kMostRunningBytes = std::size_t{256} << 20;
// A stream is noticed this share of its time late, and at most so long.
constexpr int kPollsPerWait = 16;
constexpr Duration kLongestPollInterval = std::chrono::milliseconds(1);

}  // namespace

CopyBatch::CopyBatch(CopyEngine& engine, CopyQueue& queue, Gpu& gpu, Gpu::Direction direction,
                     Guarded guarded)
    : engine_(engine),
      queue_(queue),
      gpu_(gpu),
      direction_(direction),
      guarded_(std::move(guarded)) {}

CopyBatch::~CopyBatch() {
  ListLink<CopyQueue>::Unlink();
  if (event_.handle == nullptr) return;
  bytes_ == 0 ? gpu_.Recycle(event_) : Await();
}

void CopyBatch::Await() noexcept {
  if (outcome_ || bytes_ == 0) return;
  try {
    if (!started()) engine_.Start(*this);
  } catch (const std::bad_alloc&) {
    if (!started()) engine_.End(*this, OutOfMemory());
  }
  if (!outcome_) engine_.End(*this, gpu_.Await(event_));
}

CopyEngine::CopyEngine(Runtime& runtime, std::unique_ptr<GpuDriver> driver)
    : runtime_(runtime), driver_(std::move(driver)) {}

void CopyEngine::Open(CopyBatch& batch) {
  batch.open_ = true;
  open_.PushBack(batch);
  PollSoon();
}

void CopyEngine::Close(CopyBatch& batch) {
  batch.open_ = false;
  waiting_.PushBack(batch);
}

void CopyEngine::Start(CopyBatch& batch) {
  const auto& [guard, key] = batch.guarded_;
  if (guard != nullptr) {
    batch.read_ = std::make_shared<IpcRead>(guard, key);
    batch.overruns_ = guard->overruns();
    if (!batch.read_->Enter()) return End(batch, Status(Code::kUnavailable));
  }
  Track(batch, batch.gpu_.Start(batch.direction_, batch.copies_));
}

void CopyEngine::Mark(CopyBatch& batch, void* stream) {
  const Result<Gpu::Event> event = batch.gpu_.Mark(stream);
  // Usually the stream is idle, and then there is nothing to tell.
  if (event.ok() && event->handle == nullptr) batch.ListLink<CopyQueue>::Unlink();
  Track(batch, event);
}

void CopyEngine::Track(CopyBatch& batch, const Result<Gpu::Event>& event) {
  if (event->handle == nullptr) return End(batch, event.status());
  batch.event_ = *event;
  running_bytes_ += batch.bytes_;
  Batches::Remove(batch);
  running_[{&batch.gpu_, event->stream}].PushBack(batch);
  PollSoon();
}

void CopyEngine::StartWaiting() {
  // The owners must learn that reads have ended even if this process computes from now on. A
  // callback costs as much as a copy, so those that start together in one stream share one.
  std::vector<std::shared_ptr<IpcRead>> reads;
  const CopyBatch* last = nullptr;
  const auto add_callback = [&] {
    last->gpu_.RunAfter(last->event_, [ended = std::exchange(reads, {})] {
      for (const auto& read : ended) read->Leave();
    });
  };
  while (!waiting_.empty() && running_bytes_ < kMostRunningBytes) {
    CopyBatch& batch = *waiting_.front();
    Start(batch);
    if (batch.read_ == nullptr) continue;
    if (last != nullptr && (&last->gpu_ != &batch.gpu_ || last->direction_ != batch.direction_)) {
      add_callback();
    }
    reads.push_back(batch.read_);
    last = &batch;
  }
  if (last != nullptr) add_callback();
}

void CopyEngine::End(CopyBatch& batch, const Status& status) {
  Batches::Remove(batch);
  const auto& [guard, key] = batch.guarded_;
  if (batch.read_ != nullptr) std::exchange(batch.read_, nullptr)->Leave();
  const bool revoked = guard != nullptr && !guard->IsValid(key);
  if (batch.event_.handle != nullptr) {
    if (revoked && guard->overruns() != batch.overruns_) batch.gpu_.Wipe(batch.copies_);
    batch.gpu_.Recycle(std::exchange(batch.event_, {}));
    running_bytes_ -= batch.bytes_;
  }
  batch.outcome_ = revoked ? Status(Code::kUnavailable) : status;
  batch.kept_.clear();
  if (!IntrusiveList<CopyBatch, CopyQueue>::Linked(batch)) return;
  batch.ListLink<CopyQueue>::Unlink();
  Notify(batch.queue_);
}

void CopyEngine::Notify(CopyQueue& queue) {
  if (!due_.Linked(queue)) due_.PushBack(queue);
  PollSoon();
}

// In this round of progress, if its timers have yet to run.
void CopyEngine::PollSoon() {
  has_news_ = true;
  if (!halted_) poll_.StartAt(Instant());
}

void CopyEngine::Poll() {
  for (auto& [stream, batches] : running_) {
    while (CopyBatch* batch = batches.front()) {
      const std::optional<Status> outcome = batch->gpu_.Query(batch->event_);
      if (!outcome) break;
      End(*batch, *outcome);
    }
  }
  IntrusiveList<CopyQueue, CopyEngine> due(std::move(due_));
  while (CopyQueue* queue = halted_ ? nullptr : due.PopFront()) queue->OnCopied();
  while (CopyBatch* batch = open_.front()) Close(*batch);
  StartWaiting();

  std::erase_if(running_, [](const auto& stream) { return stream.second.empty(); });
  if (halted_ || (running_.empty() && due_.empty())) return poll_.Stop();
  const Instant now = runtime_.clock->Now();
  if (std::exchange(has_news_, false) || running_bytes_ != 0) {
    last_news_ = now;
    return poll_.StartAt(now);
  }
  poll_.StartAt(now +
                std::min(Duration(1) + (now - last_news_) / kPollsPerWait, kLongestPollInterval));
}

void CopyEngine::Halt() noexcept {
  halted_ = true;
  poll_.Stop();
  waiting_.Prepend(open_);
  while (CopyBatch* batch = waiting_.front()) End(*batch, Status(Code::kAborted));
  for (auto& [stream, batches] : running_) {
    for (CopyBatch& batch : batches) batch.Await();
  }
}

void CopyEngine::LogOnce(Way way, std::string_view transport) {
  if (std::ranges::count(logged_, std::pair(way, transport)) != 0) return;
  logged_.emplace_back(way, transport);
  constexpr std::array kWays{"through host buffers", "by CUDA IPC", "by direct RDMA"};
  runtime_.log(LogLevel::kInfo, "op=copy moves GPU memory over %s %s", transport,
               kWays[static_cast<std::size_t>(way)]);
}

}  // namespace towline::core
