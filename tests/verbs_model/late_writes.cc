// While a port is silent or down, a switch may be holding packets. It delivers them when that is
// over, even if their queue pair has long been destroyed.
#include <algorithm>

#include "verbs_model/objects.h"

namespace towline::model {
namespace {

bool AllAreReachable() {
  return std::ranges::all_of(Current()->nics,
                             [](const Nic& nic) { return nic.spec.up && !nic.isolated; });
}

void Land(Nic& nic, const LateWrite& write) {
  const Qp* peer = Receiving(&nic, write.to_qp, write.is_dc ? Qp::Kind::kDcTarget : Qp::Kind::kRc);
  if (peer == nullptr || (peer->attributes.qp_access_flags & IBV_ACCESS_REMOTE_WRITE) == 0) return;
  const bool expected = write.is_dc ? peer->dc_key == write.dc_key
                                    : peer->attributes.dest_qp_num == write.from_qp &&
                                          peer->attributes.rq_psn == write.psn;
  std::byte* remote =
      Translate(*peer, write.key, write.address, write.bytes.size(), IBV_ACCESS_REMOTE_WRITE);
  if (expected && remote != nullptr) std::ranges::copy(write.bytes, remote);
}

}  // namespace

void HoldWrite(const Qp& qp, const Qp::Work& work, const ibv_ah_attr& path, Bytes unsent) {
  if (unsent.empty() || AllAreReachable()) return;
  const bool is_dc = qp.kind == Qp::Kind::kDcInitiator;
  const Bytes packet = unsent.first(std::min(unsent.size(), ib::BytesOf(qp.attributes.path_mtu)));
  Current()->late_writes.push_back(
      {.from = &qp.nic(),
       .path = path,
       .is_dc = is_dc,
       .from_qp = qp.qp_num,
       .to_qp = is_dc ? work.address.target : qp.attributes.dest_qp_num,
       .psn = qp.attributes.sq_psn,
       .dc_key = work.address.key,
       .key = work.request.wr.rdma.rkey,
       .address = work.request.wr.rdma.remote_addr + work.moved,
       .bytes = {packet.begin(), packet.end()}});
}

void ReleaseWrites() {
  std::erase_if(Current()->late_writes, [](const LateWrite& write) {
    Nic* to = Route(*write.from, write.path);
    if (to != nullptr) Land(*to, write);
    return to != nullptr || AllAreReachable();
  });
}

}  // namespace towline::model
