#include "transport/ib_common/datagram_queue.h"

#include <algorithm>
#include <bit>
#include <cerrno>

namespace towline::ib {
namespace {

// A datagram that overflowed its buffer would put the queue pair in error.
constexpr std::size_t kLargestMtu = 4096;
constexpr std::uint64_t kSendsPerSignal = 32;

}  // namespace

DatagramQueue::DatagramQueue(const Device& device, const Shape& shape)
    : device_(device), key_(shape.key), sends_(std::bit_ceil(shape.sends)), lent_(shape.receives) {}

Result<std::unique_ptr<DatagramQueue>> DatagramQueue::Create(const Device& device,
                                                             const Shape& shape) {
  auto queue = std::make_unique<DatagramQueue>(device, shape);
  const auto sends = static_cast<std::uint32_t>(queue->sends_.size());
  auto receive_slots = SlotArray::Create(device, shape.receives, kRouteHeaderBytes + kLargestMtu);
  if (!receive_slots.ok()) return receive_slots.status();
  queue->receive_slots_ = *std::move(receive_slots);
  auto send_slots = SlotArray::Create(device, sends, shape.send_bytes);
  if (!send_slots.ok()) return send_slots.status();
  queue->send_slots_ = *std::move(send_slots);
  // With room for what a restart leaves behind.
  auto cq = CompletionQueue::Create(device, static_cast<int>(2 * (sends + shape.receives)));
  if (!cq.ok()) return cq.status();
  queue->cq_ = *std::move(cq);

  ibv_qp_init_attr attributes{};
  attributes.send_cq = attributes.recv_cq = queue->cq_->get();
  attributes.cap = {sends, shape.receives, 1, 1, WorkChain::kMaxInline};
  attributes.qp_type = IBV_QPT_UD;
  queue->qp_ = CreateWithInlineData(device.domain(), attributes);
  if (queue->qp_ == nullptr) return VerbsFailure("make a UD queue pair", errno);
  queue->max_inline_ = attributes.cap.max_inline_data;
  if (Status status = queue->Start(); !status.ok()) return status;
  return queue;
}

// Whatever was posted is gone afterwards. Some devices still report it, under the old epoch.
Status DatagramQueue::Start() {
  epoch_ = (epoch_ + 1) & (UINT64_MAX >> kEpochShift);
  completed_ = signalled_ = posted_;
  refused_post_ = false;
  chain_.Clear();
  released_ = 0;
  ibv_qp_attr attributes{};
  attributes.port_num = device_.port().number;
  attributes.qkey = key_;
  const int error = Walk(*qp_, attributes,
                         {{IBV_QPS_RESET},
                          {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY},
                          {IBV_QPS_RTR},
                          {IBV_QPS_RTS, IBV_QP_SQ_PSN}});
  if (error != 0) return VerbsFailure("start a UD queue pair", error);
  cq_->GatherAll();  // So that restarts cannot overrun it.
  for (std::uint32_t slot = 0; slot < lent_.size(); ++slot) {
    if (!lent_[slot]) Release(slot);
  }
  return {};
}

DatagramQueue::Fault DatagramQueue::Recover(const ibv_wc& failed) {
  const bool to_blame = (failed.wr_id & kSendBit) != 0 && failed.status != IBV_WC_WR_FLUSH_ERR;
  const Fault fault{failed.status, to_blame ? sends_[SlotOf(failed.wr_id)].sender : 0};
  std::ignore = Start();  // If that fails the device has, and says so itself.
  return fault;
}

MutableBytes DatagramQueue::Add(const Path& path, std::uint32_t peer_qp, std::size_t size,
                                std::uint64_t sender) {
  if (chain_.full()) Post();
  const std::size_t slot = SlotOf(++posted_);
  if (sends_[slot].path != path) sends_[slot].path = path;
  sends_[slot].sender = sender;

  const bool inlined = size <= max_inline_;
  const MutableBytes bytes = (inlined ? chain_.scratch() : send_slots_[slot]).first(size);
  const std::uint64_t id = (epoch_ << kEpochShift) | kSendBit | static_cast<std::uint32_t>(posted_);
  chain_
      .Add(id, IBV_WR_SEND, inlined ? WorkChain::Inline(bytes) : send_slots_.Describe(bytes),
           FlagIf(inlined, IBV_SEND_INLINE))
      .wr.ud = {path.get(), peer_qp, key_};
  if (posted_ - signalled_ == kSendsPerSignal) Signal();
  return bytes;
}

DatagramQueue::Arrival DatagramQueue::Lend(const ibv_wc& done) {
  const auto slot = static_cast<std::uint32_t>(done.wr_id);
  lent_[slot] = true;
  const std::size_t size = std::max<std::size_t>(done.byte_len, kRouteHeaderBytes);
  return {slot, receive_slots_[slot].first(size).subspan(kRouteHeaderBytes), done};
}

DatagramAddress DatagramQueue::SourceOf(const Arrival& arrival) const {
  const PortAddress& ours = device_.port().address;
  const Bytes route = receive_slots_[arrival.slot].first(kRouteHeaderBytes);
  PortAddress source{.link = ours.link, .gid = ours.gid};
  if (ours.link == Link::kInfiniBand) source.lid = arrival.completion.slid;
  const MutableBytes gid = std::as_writable_bytes(std::span(source.gid));
  if (ours.link == Link::kRoceV2 && ours.ipv4()) {
    // The second half is an IPv4 header, and our GID has the prefix that maps its source.
    std::ranges::copy(route.subspan(32, 4), gid.begin() + 12);
  } else if ((arrival.completion.wc_flags & IBV_WC_GRH) != 0) {
    std::ranges::copy(route.subspan(offsetof(ibv_grh, sgid), gid.size()), gid.begin());
  }
  return {source, arrival.completion.src_qp};
}

void DatagramQueue::Release(std::uint32_t slot) {
  lent_[slot] = false;
  places_[released_] = receive_slots_.Describe(receive_slots_[slot]);
  ibv_recv_wr* next = released_ + 1 < kRepostBatch ? &receives_[released_ + 1] : nullptr;
  receives_[released_] = {(epoch_ << kEpochShift) | slot, next, &places_[released_], 1};
  if (++released_ < kRepostBatch) return;
  released_ = 0;
  ibv_recv_wr* refused = nullptr;
  if (ibv_post_recv(qp_.get(), receives_.data(), &refused) != 0) refused_post_ = true;
}

}  // namespace towline::ib
