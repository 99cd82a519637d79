// Posting and polling, and the turns in which the devices execute work.
#include <gtest/gtest.h>
#include <netinet/ip.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "support/failing_allocations.h"
#include "verbs_model/timing.h"

namespace towline::model {
namespace {

constexpr std::size_t kGrhBytes = 40;
constexpr std::size_t kRememberedDatagrams = 1000;

// What became of one step of a work request. Empty: it is not done yet.
using Outcome = std::optional<ibv_wc_status>;

using ib::BytesOf;

bool IsAtomic(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}
bool IsRead(ibv_wr_opcode opcode) { return opcode == IBV_WR_RDMA_READ || IsAtomic(opcode); }

void CompleteSend(Qp& qp, ibv_wc_status status) {
  const ibv_send_wr request = qp.sends.front().request;
  qp.sends.pop_front();
  qp.reads -= IsRead(request.opcode) ? 1U : 0U;
  ++qp.unsignalled;
  if (status == IBV_WC_SUCCESS && !qp.signal_all && (request.send_flags & IBV_SEND_SIGNALED) == 0) {
    return;
  }
  ibv_wc completion{};
  completion.wr_id = request.wr_id;
  completion.status = status;
  Push(qp.send_cq, {completion, &qp, std::exchange(qp.unsignalled, 0), false});
}

std::deque<Receive>& ReceivesOf(Qp& qp) {
  return qp.srq != nullptr ? static_cast<Srq*>(qp.srq)->receives : qp.receives;
}

// Fills the oldest receive. Returns false if that has failed the queue pair.
bool Land(Qp& qp, Bytes route_header, Bytes data, ibv_wc completion) {
  std::vector<std::byte> tampered;
  if (const auto& tamper = Current()->faults.tamper) {
    tampered.assign(data.begin(), data.end());
    tamper(tampered);
    data = tampered;
  }
  const Receive receive = ReceivesOf(qp).front();
  ReceivesOf(qp).pop_front();
  std::byte* place = Translate(qp, receive.place.lkey, receive.place.addr, receive.place.length,
                               IBV_ACCESS_LOCAL_WRITE);
  completion.wr_id = receive.id;
  completion.opcode = IBV_WC_RECV;
  completion.byte_len = static_cast<std::uint32_t>(route_header.size() + data.size());
  if (place == nullptr) completion.status = IBV_WC_LOC_PROT_ERR;
  if (completion.byte_len > receive.place.length) completion.status = IBV_WC_LOC_LEN_ERR;
  const bool ok = completion.status == IBV_WC_SUCCESS;
  if (ok) std::ranges::copy(data, std::ranges::copy(route_header, place).out);
  Push(qp.recv_cq, {completion, &qp, 0, qp.srq != nullptr});
  if (!ok) EnterError(qp);
  return ok;
}

// Null if its packets would go unanswered.
Qp* PeerOf(const Qp& qp, const DcAddress& address) {
  if (Current()->faults.only_datagrams_pass) return nullptr;
  const ibv_qp_attr& ours = qp.attributes;
  if (qp.kind == Qp::Kind::kDcInitiator) {
    Qp* target = Receiving(Route(qp.nic(), static_cast<const Ah*>(address.path)->path),
                           address.target, Qp::Kind::kDcTarget);
    const bool answers = target != nullptr && target->dc_key == address.key &&
                         target->attributes.path_mtu == ours.path_mtu &&
                         target->nic().spec.dc == Dc::kWorks && MayTalk(PartitionOf(qp), *target) &&
                         IsValid(target->nic(), target->attributes.ah_attr);
    return answers ? target : nullptr;
  }
  Qp* peer = Receiving(Route(qp.nic(), ours.ah_attr), ours.dest_qp_num, Qp::Kind::kRc);
  const bool answers = peer != nullptr && peer->attributes.dest_qp_num == qp.qp_num &&
                       Route(peer->nic(), peer->attributes.ah_attr) == &qp.nic() &&
                       peer->attributes.rq_psn == ours.sq_psn &&
                       peer->attributes.path_mtu == ours.path_mtu &&
                       MayTalk(PartitionOf(qp), *peer);
  return answers ? peer : nullptr;
}

Outcome Reject(Qp& responder, ibv_wc_status status) {
  EnterError(responder);
  return status;
}

Outcome StepSend(const Qp& qp, Qp& peer, Qp::Work& work, Bytes data) {
  if (peer.half_filled) ReceivesOf(peer).push_front(*std::exchange(peer.half_filled, std::nullopt));
  if (ReceivesOf(peer).empty()) {
    Current()->tally.receiver_not_ready += std::exchange(work.waited, true) ? 0U : 1U;
    return qp.attributes.rnr_retry == 7 ? Outcome() : IBV_WC_RNR_RETRY_EXC_ERR;
  }
  // Only where a stop would lose the receive does it matter that a send has several packets.
  if (!peer.nic().spec.driver.reports_flushed_receives && work.moved == 0 &&
      data.size() > BytesOf(qp.attributes.path_mtu)) {
    work.moved = 1;
    peer.half_filled = ReceivesOf(peer).front();
    ReceivesOf(peer).pop_front();
    return {};
  }
  ibv_wc completion{};
  completion.imm_data = work.request.imm_data;
  completion.wc_flags = work.request.opcode == IBV_WR_SEND_WITH_IMM ? unsigned{IBV_WC_WITH_IMM} : 0;
  return Land(peer, {}, data, completion) ? IBV_WC_SUCCESS : IBV_WC_REM_INV_REQ_ERR;
}

Outcome StepAtomic(Qp& peer, const ibv_send_wr& request, MutableBytes local) {
  const auto& [address, compare_add, swap, key] = request.wr.atomic;
  if (address % 8 != 0 || local.size() != 8) return Reject(peer, IBV_WC_REM_INV_REQ_ERR);
  std::byte* remote = Translate(peer, key, address, 8, IBV_ACCESS_REMOTE_ATOMIC);
  if (remote == nullptr || (peer.attributes.qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC) == 0) {
    return Reject(peer, IBV_WC_REM_ACCESS_ERR);
  }
  std::uint64_t word = 0;
  std::memcpy(&word, remote, 8);
  std::memcpy(local.data(), &word, 8);
  if (request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    word += compare_add;
  } else if (word == compare_add) {
    word = swap;
  }
  std::memcpy(remote, &word, 8);
  return IBV_WC_SUCCESS;
}

// One packet, and the keys are checked for each.
Outcome StepRdma(Qp& qp, Qp& peer, Qp::Work& work, MutableBytes local) {
  const bool reads = work.request.opcode == IBV_WR_RDMA_READ;
  const unsigned access = reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
  if ((peer.attributes.qp_access_flags & access) == 0) return Reject(peer, IBV_WC_REM_ACCESS_ERR);
  if (local.empty()) return IBV_WC_SUCCESS;
  std::byte* remote = Translate(peer, work.request.wr.rdma.rkey, work.request.wr.rdma.remote_addr,
                                local.size(), access);
  if (remote == nullptr) return Reject(peer, IBV_WC_REM_ACCESS_ERR);

  const std::size_t size = std::min(local.size() - work.moved, BytesOf(qp.attributes.path_mtu));
  std::memmove((reads ? local.data() : remote) + work.moved,
               (reads ? remote : local.data()) + work.moved, size);
  work.moved += size;
  qp.within_read = reads && work.moved != local.size();
  Current()->tally.rdma_bytes += size;
  if (qp.within_read && work.unfenced) return IBV_WC_SUCCESS;
  return work.moved == local.size() ? Outcome(IBV_WC_SUCCESS) : Outcome();
}

ibv_wc_status InjectFault(Qp& qp, ibv_wr_opcode opcode) {
  const Faults& faults = Current()->faults;
  const ibv_wc_status fault = faults.work ? faults.work(opcode) : IBV_WC_SUCCESS;
  if (fault == IBV_WC_WR_FLUSH_ERR && faults.cause_of_flush) {
    Raise(static_cast<Context&>(*qp.context), *faults.cause_of_flush, &qp);
  }
  return fault;
}

const ibv_ah_attr& PathOf(const Qp& qp, const Qp::Work& work) {
  if (qp.kind == Qp::Kind::kRc) return qp.attributes.ah_attr;
  const ibv_ah* handle = qp.kind == Qp::Kind::kUd ? work.request.wr.ud.ah : work.address.path;
  return static_cast<const Ah*>(handle)->path;
}

Outcome StepConnected(Qp& qp, Qp::Work& work, MutableBytes local) {
  Fabric::State& fabric = *Current();
  const ibv_wr_opcode opcode = work.request.opcode;
  if (qp.nic().spec.soft && !qp.nic().spec.up) return IBV_WC_WR_FLUSH_ERR;
  Qp* peer = PeerOf(qp, work.address);
  if (peer == nullptr) {
    const core::Instant now = fabric.clock->Now();
    const Duration patience((qp.attributes.retry_cnt + 1) *
                            (std::int64_t{4096} << qp.attributes.timeout));
    if (!work.silent_since && opcode == IBV_WR_RDMA_WRITE &&
        Route(qp.nic(), PathOf(qp, work)) == nullptr) {
      HoldWrite(qp, work, PathOf(qp, work), local.subspan(work.moved));
    }
    work.silent_since = work.silent_since.value_or(now);
    return qp.attributes.timeout != 0 && now - *work.silent_since >= patience ? IBV_WC_RETRY_EXC_ERR
                                                                              : Outcome();
  }
  work.silent_since.reset();
  if (!std::exchange(work.begun, true)) {
    if (const ibv_wc_status fault = InjectFault(qp, opcode); fault != IBV_WC_SUCCESS) return fault;
  }
  if (IsRead(opcode) && std::min<std::size_t>(qp.reads, qp.attributes.max_rd_atomic) >
                            peer->attributes.max_dest_rd_atomic) {
    return Reject(*peer, IBV_WC_REM_INV_REQ_ERR);
  }
  Outcome outcome;
  if (IsAtomic(opcode)) {
    outcome = StepAtomic(*peer, work.request, local);
  } else if (opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_RDMA_WRITE) {
    outcome = StepRdma(qp, *peer, work, local);
  } else {
    outcome = StepSend(qp, *peer, work, local);
  }
  if (outcome != IBV_WC_SUCCESS) return outcome;
  peer->attributes.rq_psn = qp.attributes.sq_psn = (qp.attributes.sq_psn + 1) & 0xffffff;
  const auto& unacknowledged = fabric.faults.unacknowledged;
  return unacknowledged && unacknowledged() ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS;
}

Outcome StepDatagram(const Qp& qp, const ibv_send_wr& request, Bytes data) {
  Fabric::State& fabric = *Current();
  if (data.size() > BytesOf(qp.nic().spec.mtu)) return IBV_WC_LOC_LEN_ERR;
  const Fate fate = fabric.faults.datagram ? fabric.faults.datagram(data) : Fate();
  if (fate.status != IBV_WC_SUCCESS) return fate.status;
  const Ah& handle = static_cast<Ah&>(*request.wr.ud.ah);
  const ibv_ah_attr& path = handle.path;
  if (const Nic* to = Route(qp.nic(), path); to != nullptr && to->mac != handle.mac) {
    return IBV_WC_SUCCESS;
  }
  const Datagram datagram{&qp.nic(),
                          path,
                          Route(qp.nic(), path),
                          request.wr.ud.remote_qpn,
                          qp.qp_num,
                          request.wr.ud.remote_qkey,
                          PartitionOf(qp),
                          {data.begin(), data.end()}};
  if (fabric.datagrams.size() < kRememberedDatagrams) fabric.datagrams.push_back(datagram);
  for (int copy = 0; copy < fate.copies; ++copy) {
    if (fate.delay == Duration()) {
      Deliver(datagram);
    } else {
      fabric.delayed.emplace(fabric.clock->Now() + fate.delay, datagram);
    }
  }
  return IBV_WC_SUCCESS;
}

// What a datagram's receive begins with. The parts that verbs leaves undefined are nonsense.
std::array<std::byte, kGrhBytes> RouteHeaderOf(const Datagram& datagram) {
  std::array<std::byte, kGrhBytes> header;
  header.fill(std::byte{0xee});
  if (datagram.path.is_global == 0) return header;
  const std::size_t index = datagram.path.grh.sgid_index;
  const Gid& source = datagram.from->spec.gids[index];
  const std::uint8_t* gid = datagram.from->gids[index].raw;
  if (source.type == IBV_GID_TYPE_ROCE_V2 && source.address.find('.') != std::string::npos) {
    std::memcpy(&header[20 + offsetof(iphdr, saddr)], gid + 12, 4);
  } else {
    std::memcpy(&header[offsetof(ibv_grh, sgid)], gid, 16);
  }
  return header;
}

void StepTasks(Fabric::State& fabric, core::Instant now, bool may_fail) {
  std::vector<std::size_t> due;
  while (!fabric.agenda.empty() && fabric.agenda.begin()->first <= now) {
    due.push_back(fabric.agenda.extract(fabric.agenda.begin()).value().second);
  }
  for (const std::size_t index : due) {
    Task& task = fabric.tasks.at(index);
    task.due = core::kNever;
    if (task.stopped) continue;
    if (now < task.busy_until) {
      ScheduleTask(index, task.busy_until);
      continue;
    }
    const auto step = [&task] { return task.thread->Step(); };
    const Duration workers_time = std::exchange(fabric.spent, {});
    const core::Instant next = may_fail ? test::Failably(step) : step();
    task.busy_until = now + std::exchange(fabric.spent, workers_time);
    ScheduleTask(index, next);
  }
}

// Returns whether it got anywhere.
bool Step(Qp& qp) {
  Qp::Work& work = qp.sends.front();
  const std::size_t moved = work.moved;
  MutableBytes local = work.inline_data;
  Outcome outcome;
  if (local.empty() && work.local.length != 0) {
    local = {Translate(qp, work.local.lkey, work.local.addr, work.local.length,
                       IsRead(work.request.opcode) ? unsigned{IBV_ACCESS_LOCAL_WRITE} : 0),
             work.local.length};
    if (local.data() == nullptr) outcome = IBV_WC_LOC_PROT_ERR;
  }
  if (local.size() > qp.nic().spec.max_message) outcome = IBV_WC_LOC_LEN_ERR;
  if (!outcome) {
    outcome = qp.kind != Qp::Kind::kUd ? StepConnected(qp, work, local)
                                       : StepDatagram(qp, work.request, local);
  }
  if (!outcome) return work.moved != moved;
  const bool cut_short = work.unfenced && qp.within_read;
  CompleteSend(qp, *outcome);
  if (outcome != IBV_WC_SUCCESS || cut_short) EnterError(qp);
  return true;
}

int Admit(const Qp& qp, const ibv_send_wr& request) {
  const bool inlined = (request.send_flags & IBV_SEND_INLINE) != 0;
  const std::uint32_t size = request.num_sge == 0 ? 0 : request.sg_list->length;
  EXPECT_TRUE(request.num_sge == 0 || size != 0) << "to some devices a length of 0 means 2 GiB";
  if (qp.nic().unplugged) return EIO;
  if ((qp.state != IBV_QPS_RTS && qp.state != IBV_QPS_ERR) || request.num_sge > 1 ||
      (inlined && (size > qp.limits.max_inline_data || IsRead(request.opcode)))) {
    return EINVAL;
  }
  return qp.occupied == qp.limits.max_send_wr ? ENOMEM : 0;
}

int PostSend(ibv_qp* handle, ibv_send_wr* request, ibv_send_wr** refused) {
  const test::SpareAllocations model;
  Qp& qp = static_cast<Qp&>(*handle);
  EXPECT_NE(qp.qp_type, IBV_QPT_DRIVER) << "work posted like this has no DC address";
  Tally& tally = Current()->tally;
  ++(qp.kind == Qp::Kind::kUd ? tally.datagram_doorbells : tally.doorbells);
  for (; request != nullptr; request = request->next) {
    *refused = request;
    if (const int error = Enqueue(qp, *request)) return error;
  }
  return 0;
}

int PostReceives(std::deque<Receive>& queue, std::size_t capacity, ibv_recv_wr* request,
                 ibv_recv_wr** refused) {
  const test::SpareAllocations model;
  for (; request != nullptr; request = request->next) {
    *refused = request;
    if (request->num_sge != 1 || request->sg_list->length == 0) return EINVAL;
    if (queue.size() == capacity) return ENOMEM;
    queue.push_back({request->wr_id, *request->sg_list});
  }
  return 0;
}

void FlushReceives(Qp& qp) {
  const test::SpareAllocations model;
  for (const Receive& receive : std::exchange(qp.receives, {})) {
    ibv_wc completion{};
    completion.wr_id = receive.id;
    completion.status = IBV_WC_WR_FLUSH_ERR;
    Push(qp.recv_cq, {completion, &qp, 0, false});
  }
}

int PostSharedReceives(ibv_srq* handle, ibv_recv_wr* request, ibv_recv_wr** refused) {
  Srq& srq = static_cast<Srq&>(*handle);
  const int error = PostReceives(srq.receives, srq.capacity, request, refused);
  EXPECT_EQ(error, 0) << "a shared receive was refused";
  return error;
}

int PollCq(ibv_cq* handle, int capacity, ibv_wc* out) {
  if (Current()->faults.polls_fail) return -1;
  Fabric::TakeTurn();
  auto& entries = static_cast<Cq*>(handle)->entries;
  int count = 0;
  for (; count < capacity && !entries.empty(); entries.pop_front()) {
    entries.front().qp->occupied -= entries.front().frees;
    const ibv_wc& completion = out[count++] = entries.front().completion;
    Spend(Costs::kCompletion +
          Costs::Copy(completion.opcode == IBV_WC_RECV ? completion.byte_len : 0));
  }
  return count;
}

}  // namespace

void Fabric::TakeTurn() {
  Fabric::State& fabric = *Current();
  if (std::exchange(fabric.in_turn, true)) return;
  const bool threads_may_fail = test::allocations_may_fail;
  const test::SpareAllocations model;
  const core::Instant now = fabric.clock->Now();
  while (!fabric.delayed.empty() && fabric.delayed.begin()->first <= now) {
    Deliver(fabric.delayed.extract(fabric.delayed.begin()).mapped());
    fabric.active = true;
  }
  StepTasks(fabric, now, threads_may_fail);
  if (std::exchange(fabric.silent_at, now) != now) {
    std::ranges::copy(std::exchange(fabric.silent, {}), std::back_inserter(fabric.busy));
  } else if (fabric.keeps_time) {
    fabric.in_turn = false;  // All work takes time, and none has passed since the last turn.
    return;
  }
  for (Qp* qp : fabric.busy) {
    for (auto steps = fabric.keeps_time ? UINT64_MAX : fabric.random.Skewed(128);
         steps != 0 && !qp->sends.empty() && !qp->nic().unplugged; --steps) {
      if (qp->sends.front().done_at > now || !Step(*qp)) break;
      fabric.active = true;
    }
    // One that only drew no steps has not come to rest.
    fabric.active |= !fabric.keeps_time && !qp->sends.empty() && !qp->sends.front().begun &&
                     !qp->sends.front().silent_since && !qp->nic().unplugged;
  }
  std::erase_if(fabric.busy, [&fabric](Qp* qp) {
    qp->busy = !qp->sends.empty();
    const bool silent = qp->busy && (qp->sends.front().silent_since || qp->nic().unplugged);
    if (silent) fabric.silent.push_back(qp);
    return silent || !qp->busy;
  });
  fabric.in_turn = false;
}

int Enqueue(Qp& qp, const ibv_send_wr& request, const DcAddress& address) {
  if (const int error = Admit(qp, request)) return error;
  if (const auto& refuses = Current()->faults.refuses; refuses && refuses(request.opcode)) {
    return ENOMEM;
  }
  Qp::Work& work = qp.sends.emplace_back(
      Qp::Work{request, request.num_sge == 0 ? ibv_sge{} : *request.sg_list, {}, address});
  if ((request.send_flags & IBV_SEND_INLINE) != 0) {
    const auto* data = reinterpret_cast<const std::byte*>(work.local.addr);  // NOLINT(*-int-to-ptr)
    work.inline_data.assign(data, data + work.local.length);
  }
  work.unfenced = qp.nic().spec.soft && request.opcode == IBV_WR_RDMA_READ &&
                  (qp.sends.size() != qp.reads + 1 || Current()->faults.reorders_acknowledgements);
  if (Current()->keeps_time) ScheduleWork(qp, work, Route(qp.nic(), PathOf(qp, work)));
  ++qp.occupied;
  qp.reads += IsRead(request.opcode) ? 1U : 0U;
  Tally& tally = Current()->tally;
  const bool connected = qp.kind != Qp::Kind::kUd;
  tally.most_reads_posted = std::max(tally.most_reads_posted, qp.reads);
  tally.longest_message = std::max<std::size_t>(tally.longest_message, work.local.length);
  ++(connected ? tally.sends : tally.datagrams);
  tally.inlined_datagrams += !connected && !work.inline_data.empty() ? 1U : 0U;
  tally.signalled_sends += connected && (request.send_flags & IBV_SEND_SIGNALED) != 0 ? 1 : 0;
  if (qp.state == IBV_QPS_ERR) CompleteSend(qp, IBV_WC_WR_FLUSH_ERR);
  if (!std::exchange(qp.busy, true)) Current()->busy.push_back(&qp);
  return 0;
}

void Push(ibv_cq* handle, Cq::Entry entry) {
  Cq& cq = static_cast<Cq&>(*handle);
  EXPECT_LT(std::ssize(cq.entries), cq.cqe) << "a completion queue has overrun";
  entry.completion.qp_num = entry.qp->qp_num;
  if (entry.completion.status != IBV_WC_SUCCESS) {
    // Nothing else is defined.
    entry.completion.vendor_err = 0x81;
    entry.completion.opcode = IBV_WC_BIND_MW;
    entry.completion.byte_len = entry.completion.imm_data = 0xdeadbeef;
  }
  cq.entries.push_back(entry);
  if (!std::exchange(cq.armed, false)) return;
  static_cast<Channel*>(cq.channel)->events.Push(&cq);
  const auto& tasks = Current()->task_by_fd;
  if (const auto task = tasks.find(cq.channel->fd); task != tasks.end()) {
    ScheduleTask(task->second, {});
  }
}

void EnterError(Qp& qp) {
  if (qp.kind == Qp::Kind::kDcTarget) return;  // It goes on serving the others.
  if (std::exchange(qp.state, IBV_QPS_ERR) == IBV_QPS_ERR) return;
  while (!qp.sends.empty()) CompleteSend(qp, IBV_WC_WR_FLUSH_ERR);
  FlushReceives(qp);
  if (qp.srq != nullptr && qp.nic().spec.driver.raises_last_wqe_reached) {
    Raise(static_cast<Context&>(*qp.context), IBV_EVENT_QP_LAST_WQE_REACHED, &qp);
  }
}

void Deliver(const Datagram& datagram) {
  Qp* qp = Receiving(datagram.to, datagram.to_qp, Qp::Kind::kUd);
  if (qp == nullptr || qp->attributes.qkey != datagram.qkey || !MayTalk(datagram.partition, *qp) ||
      datagram.bytes.size() > BytesOf(datagram.to->spec.mtu)) {
    return;
  }
  if (ReceivesOf(*qp).empty()) {
    ++Current()->tally.overflows;
    return;
  }
  ibv_wc completion{};
  completion.src_qp = datagram.from_qp;
  completion.slid = datagram.from->lid;
  completion.wc_flags = datagram.path.is_global != 0 ? unsigned{IBV_WC_GRH} : 0;
  Land(*qp, RouteHeaderOf(datagram), datagram.bytes, completion);
}

void InstallOperations(ibv_context_ops& operations) {
  operations.post_send = PostSend;
  operations.poll_cq = PollCq;
  operations.post_recv = [](ibv_qp* handle, ibv_recv_wr* request, ibv_recv_wr** refused) {
    Qp& qp = static_cast<Qp&>(*handle);
    if (qp.state == IBV_QPS_RESET || qp.srq != nullptr) return EINVAL;
    const int error = PostReceives(qp.receives, qp.limits.max_recv_wr, request, refused);
    if (qp.state == IBV_QPS_ERR) FlushReceives(qp);
    return error;
  };
  operations.post_srq_recv = PostSharedReceives;
  operations.req_notify_cq = [](ibv_cq* cq, int) {
    static_cast<Cq*>(cq)->armed = true;
    return 0;
  };
}

}  // namespace towline::model
