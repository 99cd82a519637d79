#include "transport/ib_common/rc_queue_pair.h"

#include <algorithm>
#include <cerrno>

#include "transport/ib_common/work_chain.h"

namespace towline::ib {
namespace {

// Soft-RoCE takes 7 to mean for ever, and so does every device for a receiver that is not ready.
constexpr std::uint8_t kRetries = 6;
constexpr std::uint8_t kEndlessRetries = 7;
constexpr std::uint8_t kNotReadyDelay = 12;  // 0.64 ms.

constexpr Duration TimeoutOf(std::uint8_t code) { return Duration(std::int64_t{4096} << code); }

// A device may take four times the nominal timeout, and an idle lane is probed only now and then.
// So all retries together get at most an eighth of the peer timeout, but no less than 0.9 s.
std::uint8_t TimeoutCode(Duration peer_timeout) {
  std::uint8_t code = 15;
  while (code < 18 && (kRetries + 1) * TimeoutOf(code + 1) <= peer_timeout / 8) ++code;
  return code;
}

}  // namespace

Duration AckTimeout(Duration peer_timeout) { return TimeoutOf(TimeoutCode(peer_timeout)); }

Duration RetryTime(Duration peer_timeout) { return (kRetries + 1) * AckTimeout(peer_timeout); }

unsigned FullAccess(const Device& device) {
  return IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
         FlagIf(device.limits().atomic_cap != IBV_ATOMIC_NONE, IBV_ACCESS_REMOTE_ATOMIC);
}

ibv_qp_attr ReliableAttributes(const Device& device, const PortAddress& peer) {
  ibv_qp_attr attributes{};
  attributes.port_num = device.port().number;
  attributes.pkey_index = device.source().partition_index;
  attributes.ah_attr = device.PathTo(peer);
  attributes.min_rnr_timer = kNotReadyDelay;
  attributes.timeout = TimeoutCode(device.peer_timeout());
  attributes.retry_cnt = attributes.rnr_retry = kRetries;
  return attributes;
}

Status RcQueuePair::Open(const Device& device, const Shape& shape) {
  ibv_qp_init_attr attributes{};
  attributes.send_cq = attributes.recv_cq = shape.cq;
  attributes.srq = shape.receives;
  attributes.qp_type = IBV_QPT_RC;
  attributes.cap = {.max_send_wr = shape.sends + 1,
                    .max_recv_wr = shape.receives == nullptr ? std::max(shape.own_receives, 1U) : 0,
                    .max_send_sge = 1,
                    .max_recv_sge = 1,
                    .max_inline_data = shape.sends == 0 ? 0 : std::uint32_t{WorkChain::kMaxInline}};
  QpPtr qp = CreateWithInlineData(device.domain(), attributes);
  if (qp == nullptr) return VerbsFailure("make a queue pair", errno);
  device_ = &device;
  shape_ = shape;
  qp_ = std::move(qp);
  max_inline_ = attributes.cap.max_inline_data;
  port_.reset();
  spoiled_ = false;
  return {};
}

Status RcQueuePair::Connect(const Peer& peer, const Parameters& parameters) {
  port_ = peer.address.port;
  device_->CheckGid();
  ibv_qp_attr attributes = ReliableAttributes(*device_, peer.address.port);
  attributes.qp_access_flags = parameters.access;
  attributes.path_mtu = static_cast<ibv_mtu>(peer.terms.mtu);
  attributes.dest_qp_num = parameters.peer_qp & kNumberMask;
  attributes.rq_psn = parameters.receive_psn & kNumberMask;
  attributes.sq_psn = parameters.send_psn & kNumberMask;
  attributes.max_rd_atomic = peer.terms.read_depth;
  attributes.max_dest_rd_atomic = shape_.sends == 0 ? device_->responder_depth() : 1;
  if (parameters.waits_for_receiver) attributes.rnr_retry = kEndlessRetries;
  const int error =
      ModifyQueuePair(*qp_, attributes,
                      {{IBV_QPS_RESET, 0},
                       {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
                       {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
                       {IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                         IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC}});
  if (error == 0) return {};
  Status failure = VerbsFailure("connect a queue pair", error);
  // Soft-RoCE can put one in error behind our back when its link goes down, even after a reset.
  spoiled_ = !IsOutage(failure);
  return failure;
}

void RcQueuePair::CheckForReuse() {
  if (device_->quirks().forgets_on_reset) return;
  ibv_qp_attr now{};
  ibv_qp_init_attr unused{};
  spoiled_ = Verbs().ibv_query_qp(qp_.get(), &now, IBV_QP_STATE, &unused) != 0 ||
             now.qp_state != IBV_QPS_RTS;
}

}  // namespace towline::ib
