#include "core/endpoint/self_lane.h"

#include <vector>

#include "core/base/wire.h"

namespace towline::core {
namespace {

class SelfLane final : public Lane {
 public:
  explicit SelfLane(Runtime& runtime) : delivery_(runtime.timers, [this] { Deliver(); }) {}

  SendResult Send(Bytes header, Gather payload, SendToken*) override {
    if (queued_.size() >= chunk_bytes()) return SendResult::kBusy;
    const std::size_t start = queued_.size();
    queued_.resize(start + kPrefixBytes + header.size() + payload.size());
    Store(&queued_[start], static_cast<std::uint32_t>(header.size()));
    Store(&queued_[start + 4], static_cast<std::uint32_t>(payload.size()));
    Flatten(payload, Flatten(Gather(header), &queued_[start + kPrefixBytes]));
    if (!delivery_.running()) delivery_.Start(Duration::zero());
    return SendResult::kDone;
  }

  // Frames are copied and delivered whole, so the lane never holds a buffer.
  bool Abandon(const SendToken&) override { return true; }
  std::size_t Redirect(Scatter) override { return 0; }

  std::size_t chunk_bytes() const override { return std::size_t{128} << 10; }
  std::string_view transport() const override { return "self"; }
  std::string peer_name() const override { return "this worker"; }

 private:
  static constexpr std::size_t kPrefixBytes = 8;

  void Close() override {
    events_ = nullptr;
    if (delivering_.empty()) delete this;
  }

  void Deliver() {
    std::swap(queued_, delivering_);
    for (WireReader in(delivering_); events_ != nullptr && !in.rest().empty();) {
      const auto header_size = in.Get<std::uint32_t>();
      const auto payload_size = in.Get<std::uint32_t>();
      Scatter destination = events_->OnFrame(in.GetBytes(header_size), payload_size);
      if (events_ == nullptr) break;
      Fill(destination, in.GetBytes(payload_size));
      events_->OnFrameEnd();
    }
    if (events_ != nullptr) events_->OnWritable();
    delivering_.clear();
    if (events_ == nullptr) delete this;
  }

  std::vector<std::byte> queued_;
  std::vector<std::byte> delivering_;  // Not empty exactly while Deliver runs.
  Timer delivery_;
};

}  // namespace

LanePtr MakeSelfLane(Runtime& runtime) { return LanePtr(new SelfLane(runtime)); }

}  // namespace towline::core
