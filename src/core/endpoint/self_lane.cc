#include "core/endpoint/self_lane.h"

#include <vector>

#include "core/base/wire.h"

namespace towline::core {
namespace {

class SelfLane final : public Lane {
 public:
  explicit SelfLane(Runtime& runtime)
      : Lane(kChunkBytes), delivery_(runtime.timers, [this] { Deliver(); }) {}

  FrameSpace ReserveFrame(std::size_t header_size, std::size_t payload_size, FrameClass) override {
    if (queued_.size() >= kChunkBytes) return {};
    const std::size_t start = queued_.size();
    queued_.resize(start + kPrefixBytes + header_size + payload_size);
    StoreAll(&queued_[start], static_cast<std::uint32_t>(header_size),
             static_cast<std::uint32_t>(payload_size));
    std::byte* header = &queued_[start + kPrefixBytes];
    return {.header = header, .payload = header + header_size};
  }
  bool CommitFrame() override {
    if (!delivery_.running()) delivery_.Start(Duration::zero());
    return true;
  }
  SendResult SendByReference(Bytes header, Gather payload, SendToken&) override {
    const FrameSpace space = ReserveFrame(header.size(), payload.size(), FrameClass::kData);
    if (!space) return SendResult::kBusy;
    Copy(space.header, header);
    Flatten(payload, space.payload);
    CommitFrame();
    return SendResult::kDone;
  }

  Frame PeekFrame() override {
    if (unread_.rest().empty()) return {};
    after_frame_ = unread_;
    const auto header_size = after_frame_.Get<std::uint32_t>();
    const auto payload_size = after_frame_.Get<std::uint32_t>();
    return {after_frame_.GetBytes(header_size), after_frame_.GetBytes(payload_size), payload_size};
  }
  void ConsumeFrame() override { unread_ = after_frame_; }

  // Frames are copied and delivered whole, so the lane never holds a buffer.
  bool Reclaim(const SendToken&) override { return true; }
  std::size_t Redirect(Scatter) override { return 0; }

  std::size_t chunk_bytes() const override { return kChunkBytes; }
  std::string_view transport() const override { return "self"; }
  std::string peer_name() const override { return "this worker"; }
  bool can_fail() const override { return false; }
  std::shared_ptr<IpcGuard> ipc_guard() override {
    if (guard_ != nullptr) return guard_;
    const auto side = std::make_shared<IpcGuard::Side>();
    return guard_ = std::make_shared<IpcGuard>(side, side);
  }

 private:
  static constexpr std::size_t kChunkBytes = std::size_t{128} << 10;
  static constexpr std::size_t kPrefixBytes = 8;

  void Close() override {
    events_ = nullptr;
    if (delivering_.empty()) delete this;
  }

  void Deliver() {
    std::swap(queued_, delivering_);
    unread_ = WireReader(delivering_);
    while (events_ != nullptr && !unread_.rest().empty()) events_->OnReadable();
    if (events_ != nullptr) events_->OnWritable();
    delivering_.clear();
    if (events_ == nullptr) delete this;
  }

  std::vector<std::byte> queued_;
  std::vector<std::byte> delivering_;  // Not empty exactly while Deliver runs.
  WireReader unread_{Bytes()};
  WireReader after_frame_{Bytes()};
  Timer delivery_;
  std::shared_ptr<IpcGuard> guard_;
};

}  // namespace

LanePtr MakeSelfLane(Runtime& runtime) { return LanePtr(new SelfLane(runtime)); }

}  // namespace towline::core
