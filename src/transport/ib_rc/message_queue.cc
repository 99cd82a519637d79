#include "transport/ib_rc/message_queue.h"

#include <endian.h>

namespace towline::rc {
namespace {

constexpr std::uint64_t kMessagesPerSignal = 16;

}  // namespace

MessageQueue::~MessageQueue() {
  pair_.qp.reset();  // Only then are the slots free.
  OnSent(posted_);
}

MutableBytes MessageQueue::AddData(std::size_t least, std::size_t most) {
  if (!credit_.available() || !has_room()) return {};
  MutableBytes data;
  ibv_send_wr* request = nullptr;
  if (auto* slot = most > pair_.max_inline ? resources_.slots->Take(slots_held_) : nullptr) {
    data = slot->bytes.first(std::min(most, kPacketBytes));
    request = &Add(IBV_WR_SEND_WITH_IMM, resources_.slots->Describe(data), 0);
    slot->work = posted_;
    slots_.PushBack(*slot);
    ++slots_held_;
    wants_completion_ = true;
  } else if (least <= pair_.max_inline) {
    // Also the way in which a lane goes on when others hold all slots.
    data = resources_.message_chain.scratch().first(std::min<std::size_t>(most, pair_.max_inline));
    request = &Add(IBV_WR_SEND_WITH_IMM, ib::WorkChain::Inline(data), IBV_SEND_INLINE);
  } else {
    return {};
  }
  request->imm_data = htobe32(credit_.OnSend(true));
  return data;
}

void MessageQueue::AddEmpty(std::uint32_t flags) {
  Add(IBV_WR_SEND_WITH_IMM, {}, 0).imm_data = htobe32(credit_.OnSend(false) | flags);
  wants_completion_ |= flags != 0;
}

void MessageQueue::AddProbe() {
  Add(IBV_WR_RDMA_WRITE, {}, 0).wr.rdma = {};
  wants_completion_ = true;
}

ibv_send_wr& MessageQueue::Add(ibv_wr_opcode opcode, const ibv_sge& data, unsigned flags) {
  resources_.TakePlace();
  if (++posted_ - signalled_ == kMessagesPerSignal) {
    signalled_ = posted_;
    flags |= IBV_SEND_SIGNALED;
  }
  return resources_.message_chain.Add(posted_, opcode, data, flags);
}

int MessageQueue::Commit() {
  ib::WorkChain& chain = resources_.message_chain;
  if (chain.empty()) return 0;
  if (std::exchange(wants_completion_, false) || resources_.places_are_scarce()) {
    signalled_ = posted_;
    chain.back().send_flags |= IBV_SEND_SIGNALED;
  }
  return chain.Post(*pair_.qp);
}

void MessageQueue::OnSent(std::uint64_t id) {
  resources_.ReturnPlaces(id - retired_);
  retired_ = id;
  for (; !slots_.empty() && slots_.front()->work <= id; --slots_held_) {
    resources_.slots->Return(*slots_.front());
  }
}

void MessageQueue::Stop() const { ib::Walk(*pair_.qp, {}, {{IBV_QPS_ERR}}); }

}  // namespace towline::rc
