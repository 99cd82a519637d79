#include "transport/stream/frame_reader.h"

#include <algorithm>

#include "core/base/wire.h"

namespace towline::stream {
namespace {

// After a payload this large the next is likely large too. Reading far ahead would then save no
// system call, and cost a second copy of what was read.
constexpr std::size_t kLargePayload = std::size_t{48} << 10;
constexpr std::size_t kShortLookAhead = 512;

}  // namespace

FrameReader::ReadPlan FrameReader::Plan(ReadSpace& space) const {
  ReadPlan plan;
  std::size_t count = 0;
  core::Scatter rest = payload_.destination();
  for (; !rest.empty() && count + 1 < space.vectors.size(); ++count) {
    const MutableBytes run = rest.Next();
    space.vectors[count] = {run.data(), run.size()};
    plan.direct += run.size();
  }
  // Stashed bytes will be put back in front.
  std::size_t ahead = space.bytes.size() - kMaxPreamble;
  const bool after_large = std::max(payload_size_, previous_payload_size_) >= kLargePayload;
  if (after_large && plan.direct == payload_.missing()) ahead = kShortLookAhead;
  space.vectors[count++] = {&space.bytes[kMaxPreamble], ahead};
  plan.vectors = std::span(space.vectors).first(count);
  plan.total = plan.direct + ahead;
  return plan;
}

bool FrameReader::OnRead(const ReadPlan& plan, std::size_t size, ReadSpace& space,
                         core::LaneEvents* const& events) {
  const std::size_t direct = std::min(size, plan.direct);
  if (direct != 0) {
    payload_.MarkArrived(direct);
    if (payload_.missing() == 0) events->OnPayloadEnd();
  }
  return Feed({&space.bytes[kMaxPreamble], size - direct}, events);
}

// Goes on with the frame that the last input ended in. Returns the input from the next preamble on.
MutableBytes FrameReader::Resume(MutableBytes input, core::LaneEvents* const& events) {
  if (stashed_ != 0) {
    input = {input.data() - stashed_, input.size() + stashed_};
    std::copy_n(stash_.begin(), std::exchange(stashed_, 0), input.begin());
    return input;
  }
  if (events == nullptr) return {};
  const std::size_t part = std::min(input.size(), payload_.missing());
  payload_.Append(input.first(part));
  if (payload_.missing() == 0) events->OnPayloadEnd();
  return input.subspan(part);
}

// Peek has found no frame. Returns false unless that is because the preamble is cut short.
bool FrameReader::Stash() {
  const Bytes rest = std::exchange(input_, {});
  if (rest.size() >= sizeof(Prefix)) {
    const auto prefix = core::Load<Prefix>(rest.data());
    if (!IsValid(prefix)) return false;
    if (rest.size() >= PreambleSize(prefix)) return true;  // Its reader has closed the lane.
  }
  std::ranges::copy(rest, stash_.begin());
  stashed_ = rest.size();
  return true;
}

}  // namespace towline::stream
