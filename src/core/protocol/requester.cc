#include "core/protocol/requester.h"

#include <algorithm>

#include "core/protocol/regions.h"

namespace towline::core {

std::size_t Requester::Post(const Work& work, WorkToken& token) {
  if (asked_ - answered_ == open_.size()) return 0;
  Work chunk = work;
  chunk.size = std::min({work.size, channel_.lane().chunk_bytes(), kMaxAccessChunk});
  const Gather data =
      work.kind == Work::Kind::kPut ? Gather(Bytes(work.local, chunk.size)) : Gather();
  Open& open = At(asked_);
  const Lane::SendResult result = channel_.Send(EncodeRequest(chunk), data, open);
  if (result == Lane::SendResult::kBusy) return 0;

  ++asked_;
  open.token = &token;
  open.destination = work.local;
  open.size = static_cast<std::uint32_t>(chunk.size);
  open.is_get = work.kind == Work::Kind::kGet;
  open.in_lane = result == Lane::SendResult::kPending;
  return chunk.size;
}

void Requester::Abandon(const WorkToken& token) {
  for (std::uint64_t number = answered_; number != asked_; ++number) {
    Open& open = At(number);
    if (open.token != &token) continue;
    open.token = nullptr;
    if (std::exchange(open.in_lane, false)) channel_.lane().Abandon(open);
    if (number == answered_ && landing_) channel_.lane().Redirect({});
  }
}

Scatter Requester::OnAnswer(const Control& answer, std::size_t payload_size) {
  const Open& open = At(answered_);
  const bool has_data = open.is_get && answer.detail == static_cast<std::uint32_t>(Verdict::kDone);
  if (answered_ == asked_ || answer.detail > static_cast<std::uint32_t>(Verdict::kCutShort) ||
      payload_size != (has_data ? open.size : 0)) {
    channel_.Violation("an answer that fits no request");
    return {};
  }
  landing_ = answer;
  return open.token == nullptr ? Scatter() : Scatter(MutableBytes(open.destination, payload_size));
}

bool Requester::OnAnswerEnd() {
  const bool was_full = asked_ - answered_ == open_.size();
  const Control answer = *std::exchange(landing_, std::nullopt);
  Open& open = At(answered_++);
  // The answer can overtake the lane's report that the request has left.
  if (std::exchange(open.in_lane, false)) channel_.lane().Abandon(open);
  if (open.token != nullptr) {
    open.token->OnWorkDone(Explain(static_cast<Verdict>(answer.detail)), open.size, answer.value);
  }
  return was_full;
}

}  // namespace towline::core
