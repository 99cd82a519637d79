#include "core/protocol/requester.h"

#include <algorithm>

#include "core/base/text.h"
#include "core/protocol/regions.h"

namespace towline::core {
namespace {

// The responses to a cancelled get still travel, and hold up what follows them.
constexpr std::size_t kMaxOpenRequestBytes = std::size_t{64} << 20;

}  // namespace

bool Requester::full() const {
  return open_count_ == kMaxOpenRequests || open_bytes_ >= kMaxOpenRequestBytes;
}

std::size_t Requester::Post(const Work& work, WorkToken& token) {
  if (work.kind == Work::Kind::kFence) return abandoned_writes_ == 0 ? work.size : 0;
  if (full()) return 0;
  AccessRequest request{work};
  Work& chunk = request.work;
  chunk.size = std::min(work.size, AccessRequest::LargestOf(work));
  if (!work.by_reference) chunk.size = std::min(chunk.size, channel_.session().chunk_bytes());
  const std::size_t payload = AccessRequest::PayloadOf(chunk);
  const Gather data = work.kind == Work::Kind::kPut ? Gather(Bytes(work.local, payload)) : Gather();
  Open& open = pool_.New<Open>();
  open_.PushBack(open);  // First, so that Clear finds it if sending runs out of memory.
  const Lane::SendResult result =
      channel_.SendData(request, data, open, Borrow::kUntilAcknowledged);
  if (result == Lane::SendResult::kBusy) {
    pool_.Delete(open);
    return 0;
  }

  ++open_count_;
  open_bytes_ += payload;
  token.records.PushBack(open);
  open.token = &token;
  open.destination = work.local;
  open.size = static_cast<std::uint32_t>(chunk.size);
  open.payload = static_cast<std::uint32_t>(payload);
  open.is_get = work.kind == Work::Kind::kGet;
  open.in_lane = result == Lane::SendResult::kPending;
  return chunk.size;
}

void Requester::Reclaim(const WorkToken& token) {
  while (ListLink<WorkToken>* record = token.records.PopFront()) {
    auto& open = static_cast<Open&>(*record);
    open.token = nullptr;
    if (!open.is_get) ++abandoned_writes_;
    if (std::exchange(open.in_lane, false)) channel_.session().Reclaim(open);
    if (&open == open_.front() && incoming_) channel_.session().Redirect({});
  }
}

Scatter Requester::OnResponse(const Control& response, std::size_t payload_size) {
  const Open* open = open_.front();
  const bool done = response.detail == static_cast<std::uint32_t>(AccessResult::kDone);
  const bool has_reason = response.detail == static_cast<std::uint32_t>(AccessResult::kGpuFailed);
  if (open == nullptr || response.detail > static_cast<std::uint32_t>(AccessResult::kGpuFailed) ||
      (!has_reason && payload_size != (open->is_get && done ? open->payload : 0)) ||
      (response.id != 0 && !(done && CanShareResponse(response.id)))) {
    channel_.Violation("a response that fits no request");
    return {};
  }
  incoming_ = response;
  if (open->token == nullptr) return {};
  if (has_reason) {
    reason_.resize(std::min(payload_size, Channel::kMaxAbortReason));
    return Scatter(reason_);
  }
  return Scatter(MutableBytes(open->destination, payload_size));
}

// Whether the oldest request and so many more are open, and expect no data.
bool Requester::CanShareResponse(std::uint64_t further) {
  for (const Open& open : open_) {
    if (open.is_get) return false;
    if (further-- == 0) return true;
  }
  return false;
}

bool Requester::OnResponseEnd() {
  const bool was_full = full();
  const bool was_fenced = abandoned_writes_ != 0;
  const Control response = *std::exchange(incoming_, std::nullopt);
  Status status = ToStatus(static_cast<AccessResult>(response.detail));
  if (!reason_.empty()) {
    const std::string reason = Quote(AsText(std::exchange(reason_, {})), Channel::kMaxAbortReason);
    status = Status(status.code(), "the region's owner reports " + reason)
                 .WithDelivery(status.delivery());
  }
  for (std::uint64_t i = 0; i <= response.id && !open_.empty(); ++i) {
    Conclude(*open_.front(), status, response.value);
  }
  return was_full || (was_fenced && abandoned_writes_ == 0);
}

void Requester::Conclude(Open& open, const Status& status, std::uint64_t fetched) {
  // The response can overtake the lane's report that the request has left.
  if (open.in_lane) channel_.session().Reclaim(open);
  WorkToken* const token = open.token;
  const std::size_t size = open.size;
  if (token == nullptr && !open.is_get) --abandoned_writes_;
  --open_count_;
  open_bytes_ -= open.payload;
  pool_.Delete(open);
  if (token != nullptr) token->OnWorkDone(status, size, fetched);
}

void Requester::Clear() {
  for (Open& open : open_) pool_.Delete(open);
}

}  // namespace towline::core
