#include "transport/stream/frame_reader.h"

#include <algorithm>

#include "core/base/wire.h"

namespace towline::stream {
namespace {

// After a payload this large the next is likely large too. Reading far ahead would then save no
// system call, and cost a second copy of what was read.
constexpr std::size_t kLargePayload = std::size_t{16} << 10;
constexpr std::size_t kShortLookAhead = 512;

}  // namespace

FrameReader::ReadPlan FrameReader::Plan(ReadSpace& space) const {
  ReadPlan plan;
  std::size_t count = 0;
  core::Scatter rest = destination_;
  for (; !rest.empty() && count + 1 < space.vectors.size(); ++count) {
    const MutableBytes run = rest.Next();
    space.vectors[count] = {run.data(), run.size()};
    plan.direct += run.size();
  }
  // Stashed bytes will be put back in front.
  std::size_t ahead = space.bytes.size() - kMaxPreamble;
  const bool after_large = std::max(payload_size_, previous_payload_size_) >= kLargePayload;
  if (after_large && plan.direct == payload_missing_) ahead = kShortLookAhead;
  space.vectors[count++] = {&space.bytes[kMaxPreamble], ahead};
  plan.vectors = std::span(space.vectors).first(count);
  plan.total = plan.direct + ahead;
  return plan;
}

bool FrameReader::Consume(const ReadPlan& plan, std::size_t size, ReadSpace& space,
                          core::LaneEvents* const& events) {
  const std::size_t direct = std::min(size, plan.direct);
  if (direct != 0) {
    destination_.Skip(direct);
    payload_missing_ -= direct;
    if (payload_missing_ == 0) events->OnFrameEnd();
  }
  return Feed({&space.bytes[kMaxPreamble], size - direct}, events);
}

bool FrameReader::Feed(MutableBytes input, core::LaneEvents* const& events) {
  if (stashed_ != 0) [[unlikely]] {
    input = {input.data() - stashed_, input.size() + stashed_};
    std::copy_n(stash_.begin(), std::exchange(stashed_, 0), input.begin());
  }
  while (payload_missing_ == 0 && input.size() >= sizeof(Prefix) && events != nullptr) {
    const auto prefix = core::Load<Prefix>(input.data());
    const std::size_t size = PreambleSize(prefix) + PayloadSize(prefix);
    if (!IsValid(prefix) || size > input.size() ||
        !events->OnWholeFrame(input.subspan(sizeof(Prefix), HeaderSize(prefix)),
                              input.subspan(PreambleSize(prefix), PayloadSize(prefix)))) {
      break;
    }
    previous_payload_size_ = std::exchange(payload_size_, PayloadSize(prefix));
    input = input.subspan(size);
  }
  return input.empty() || Parse(input, events);
}

bool FrameReader::Parse(Bytes input, core::LaneEvents* const& events) {
  while (!input.empty() && events != nullptr) {
    if (payload_missing_ == 0) {
      if (input.size() < sizeof(Prefix)) break;
      const auto prefix = core::Load<Prefix>(input.data());
      if (!IsValid(prefix)) return false;
      if (input.size() < PreambleSize(prefix)) break;

      previous_payload_size_ = payload_size_;
      payload_size_ = payload_missing_ = PayloadSize(prefix);
      destination_ =
          events->OnFrame(input.subspan(sizeof(Prefix), HeaderSize(prefix)), payload_size_)
              .First(payload_size_);
      if (events == nullptr) break;
      input = input.subspan(PreambleSize(prefix));
    }
    const std::size_t present = std::min(input.size(), payload_missing_);
    core::Fill(destination_, input.first(present));
    input = input.subspan(present);
    payload_missing_ -= present;
    if (payload_missing_ == 0) events->OnFrameEnd();
  }
  if (events != nullptr) {
    std::ranges::copy(input, stash_.begin());
    stashed_ = input.size();
  }
  return true;
}

std::size_t FrameReader::Redirect(core::Scatter replacement) {
  const std::size_t arrived = payload_size_ - payload_missing_;
  destination_ = replacement.First(payload_size_);
  destination_.Skip(arrived);
  return arrived;
}

}  // namespace towline::stream
