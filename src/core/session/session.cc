#include "core/session/session.h"

#include <algorithm>
#include <utility>

#include "core/base/format.h"

namespace towline::core {
namespace {

constexpr std::size_t kBulkBytes = std::size_t{2} << 20;

// Stands in while a session has no path, so that no caller needs to ask.
class NoLane final : public Lane {
 public:
  static Lane& Get() {
    static auto& lane = *new NoLane;  // Never destroyed: a worker may outlive static objects.
    return lane;
  }

  FrameSpace ReserveFrame(std::size_t, std::size_t, FrameClass) override { return {}; }
  bool CommitFrame() override { return false; }
  SendResult SendByReference(Bytes, Gather, SendToken&) override { return SendResult::kBusy; }
  bool Reclaim(const SendToken&) override { return false; }
  Frame PeekFrame() override { return {}; }
  void ConsumeFrame() override {}
  std::size_t Redirect(Scatter) override { return 0; }
  std::size_t chunk_bytes() const override { return kStripeBytes; }
  std::string_view transport() const override { return {}; }
  std::string peer_name() const override { return {}; }

 private:
  NoLane() : Lane(1024) {}
  void Close() override {}
};

}  // namespace

Session::Session(Runtime& runtime, LaneEvents& reader)
    : lane_(&NoLane::Get()),
      source_(lane_),
      runtime_(runtime),
      reader_(reader),
      log_(runtime.pool),
      delayed_ack_(runtime.timers, [this] { Acknowledge(); }) {}

void Session::Open(LanePtr lane, Owner* owner) {
  Path& path = AddPath(std::move(lane), 0);
  path.confirmed = true;
  owner_ = owner;
  if (!resumable()) path.lane->Bind(reader_);
  writing_ = &path;
  Arrange(&path);
  ReadFrom(&path);
}

void Session::Close() {
  owner_ = nullptr;
  while (Path* path = paths_.front()) DropPath(*path);
  log_.Clear();
  if (early_ != nullptr) early_->Clear();
  unfinished_.reset();
  delayed_ack_.Stop();
  lag_check_.reset();
}

Path& Session::AddPath(LanePtr lane, PathId id) {
  auto* path = new Path(*this, std::move(lane), id, runtime_.clock->Now());
  paths_.PushBack(*path);
  return *path;
}

Path* Session::FindPath(PathId id) {
  for (Path& path : paths_) {
    if (path.id == id) return &path;
  }
  return nullptr;
}

void Session::DropPath(Path& path) {
  if (&path == primary_) Arrange(nullptr);
  if (&path == reading_) ReadFrom(nullptr);
  writing_ = nullptr;
  on_primary_ = false;
  path.lane.reset();
  if (path.filling != nullptr) early_->Drop(*path.filling);
  log_.TakeBackFrom(path);
  delete &path;
}

void Session::Arrange(Path* primary) {
  primary_ = primary;
  lane_ = primary == nullptr ? &NoLane::Get() : primary->lane.get();
  on_primary_ = false;
  rails_ = 0;
  for (const Path& path : paths_) {
    if (path.is_rail && primary != nullptr) ++rails_;
  }
  if (has_rails() && lag_check_ == nullptr) {
    lag_check_ = std::make_unique<Timer>(runtime_.timers, [this] { CheckForLag(); });
  }
  // The threshold depends on the number of paths.
  acknowledge_at_ = 0;
}

void Session::ReadFrom(Path* path) {
  if (reading_ != nullptr) reading_->position = received_;
  reading_ = path;
  source_ = path == nullptr ? &NoLane::Get() : path->lane.get();
}

std::size_t Session::ChunkBytesAt(const std::byte* source) const {
  return std::min(lane_->ChunkBytesAt(source), striping() ? kStripeBytes : SIZE_MAX);
}

std::size_t Session::chunk_bytes() const {
  return std::min(lane_->chunk_bytes(), striping() ? kStripeBytes : SIZE_MAX);
}

void Session::CountBulk(std::size_t bytes) {
  bulk_bytes_ += static_cast<std::uint32_t>(bytes);
  if (bulk_bytes_ < kBulkBytes) return;
  bulk_bytes_ = 0;
  if (resumable()) owner_->OnBulk();
}

void Session::Violation(const char* what) {
  reader_.OnLaneFailed({Code::kProtocol, Formatted("the peer sent %s", what)});
}

void Path::OnWritable() {
  if (owes_ack) session.SendAck(*this);
  session.Resume();
}

void Path::OnLinkState(LinkState state) {
  link_state = state;
  link_state_since = session.runtime_.clock->Now();
  session.owner_->OnPathChanged();
}

void Path::OnLaneFailed(const Status& cause) { session.owner_->OnPathFailed(*this, cause); }

}  // namespace towline::core
