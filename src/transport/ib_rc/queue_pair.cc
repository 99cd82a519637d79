#include "transport/ib_rc/queue_pair.h"

#include <cerrno>

namespace towline::rc {
namespace {

// Soft-RoCE takes 7 to mean for ever.
constexpr std::uint8_t kRetries = 6;
// Credits keep a receiver ready. Only if hundreds of peers send at once does the device have to
// wait for it, which is no failure: 0.64 ms at a time, and without limit.
constexpr std::uint8_t kNotReadyDelay = 12;
constexpr std::uint8_t kNotReadyRetries = 7;

constexpr Duration TimeoutOf(std::uint8_t code) { return Duration(std::int64_t{4096} << code); }

// A device may take four times the nominal timeout, and an idle lane is probed only now and then.
// So all retries together get an eighth of the peer timeout, though never less than a second.
std::uint8_t TimeoutCode(Duration peer_timeout) {
  std::uint8_t code = 15;
  while (code < 18 && (kRetries + 1) * TimeoutOf(code + 1) <= peer_timeout / 8) ++code;
  return code;
}

unsigned AccessOf(Role role, bool atomics) {
  if (role == Role::kInitiator) return 0;
  if (role == Role::kMessages) return IBV_ACCESS_REMOTE_WRITE;  // For the peer's empty probes.
  return IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
         ib::FlagIf(atomics, IBV_ACCESS_REMOTE_ATOMIC);
}

}  // namespace

Duration AckTimeout(Duration peer_timeout) { return TimeoutOf(TimeoutCode(peer_timeout)); }

Result<QueuePair> CreateQueuePair(const Resources& resources, Role role) {
  ibv_qp_init_attr attributes{};
  attributes.send_cq = attributes.recv_cq = resources.cq->get();
  attributes.srq = role == Role::kMessages ? resources.receives->get() : nullptr;
  attributes.qp_type = IBV_QPT_RC;
  attributes.cap = {
      .max_send_wr = role == Role::kResponder ? 1 : std::uint32_t{kQueueDepth} + 1,
      .max_recv_wr = role == Role::kMessages ? 0U : 1U,
      .max_send_sge = 1,
      .max_recv_sge = 1,
      .max_inline_data = role == Role::kResponder ? 0 : std::uint32_t{ib::WorkChain::kMaxInline}};
  ib::QpPtr qp = ib::CreateWithInlineData(resources.device->domain(), attributes);
  if (qp == nullptr) return ib::VerbsFailure("make a queue pair", errno);
  return QueuePair{std::move(qp), attributes.cap.max_inline_data};
}

Status Wire(ibv_qp& qp, Role role, const Wiring& wiring) {
  ibv_qp_attr attributes{};
  attributes.port_num = wiring.path.port_num;
  attributes.qp_access_flags = AccessOf(role, wiring.atomics);
  attributes.ah_attr = wiring.path;
  attributes.path_mtu = wiring.mtu;
  attributes.dest_qp_num = wiring.peer_qp;
  attributes.rq_psn = wiring.receive_psn;
  attributes.max_dest_rd_atomic = role == Role::kResponder ? wiring.responder_depth : 1;
  attributes.min_rnr_timer = kNotReadyDelay;
  attributes.sq_psn = wiring.send_psn;
  attributes.timeout = TimeoutCode(wiring.peer_timeout);
  attributes.retry_cnt = kRetries;
  attributes.rnr_retry = kNotReadyRetries;
  attributes.max_rd_atomic = role == Role::kInitiator ? wiring.initiator_depth : 1;

  for (const auto& [state, fields] : std::initializer_list<std::pair<ibv_qp_state, int>>{
           {IBV_QPS_RESET, 0},
           {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
           {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
           {IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                             IBV_QP_MAX_QP_RD_ATOMIC}}) {
    if (state == IBV_QPS_RESET && qp.state == IBV_QPS_RESET) continue;
    attributes.qp_state = state;
    if (const int error = ibv_modify_qp(&qp, &attributes, IBV_QP_STATE | fields)) {
      return ib::VerbsFailure("connect a queue pair", error);
    }
  }
  return {};
}

}  // namespace towline::rc
