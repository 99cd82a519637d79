#include "transport/ib_common/datagram_socket.h"

#include <algorithm>
#include <cerrno>
#include <chrono>

namespace towline::ib {
namespace {

constexpr std::uint32_t kQueueKey = 0x54574c31;
constexpr std::uint32_t kDatagramSlots = 64;
constexpr std::size_t kRouteHeaderBytes = 40;
// A datagram that overflows its buffer would put the queue pair in error.
constexpr std::size_t kLargestMtu = 4096;

constexpr std::size_t kMaxPaths = 4096;
constexpr std::size_t kMaxPendingPaths = 16;
constexpr Duration kUsualResolution = std::chrono::milliseconds(20);

// A work request's id is the epoch, then a receive's slot or this.
constexpr std::uint32_t kSendMark = UINT32_MAX;
std::uint64_t DatagramId(std::uint32_t epoch, std::size_t slot) {
  return (std::uint64_t{epoch} << 32) | slot;
}

}  // namespace

Result<std::unique_ptr<DatagramSocket>> DatagramSocket::Create(const Device& device,
                                                               std::launch launch) {
  auto receive_slots = SlotArray::Create(device, kDatagramSlots, kRouteHeaderBytes + kLargestMtu);
  if (!receive_slots.ok()) return receive_slots.status();
  auto send_slots = SlotArray::Create(device, kDatagramSlots, kMaxPacket);
  if (!send_slots.ok()) return send_slots.status();
  // With room for what a restart leaves behind.
  auto cq = CompletionQueue::Create(device, 4 * kDatagramSlots);
  if (!cq.ok()) return cq.status();

  auto socket = std::make_unique<DatagramSocket>(device, launch);
  socket->receive_slots_ = *std::move(receive_slots);
  socket->send_slots_ = *std::move(send_slots);
  socket->cq_ = *std::move(cq);
  ibv_qp_init_attr attributes{};
  attributes.send_cq = attributes.recv_cq = socket->cq_->get();
  attributes.cap = {kDatagramSlots, kDatagramSlots, 1, 1, 0};
  attributes.qp_type = IBV_QPT_UD;
  attributes.sq_sig_all = 1;
  socket->qp_.reset(ibv_create_qp(device.domain(), &attributes));
  if (socket->qp_ == nullptr) return VerbsFailure("make a UD queue pair", errno);
  if (Status status = socket->Start(); !status.ok()) return status;
  return socket;
}

// Also after an error. The queue pair keeps its number, which addresses contain.
Status DatagramSocket::Start() {
  ++epoch_;
  sends_done_ = sent_;
  ibv_qp_attr attributes{};
  attributes.port_num = device_.port().number;
  attributes.qkey = kQueueKey;
  for (const auto& [state, fields] : std::initializer_list<std::pair<ibv_qp_state, int>>{
           {IBV_QPS_RESET, 0},
           {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY},
           {IBV_QPS_RTR, 0},
           {IBV_QPS_RTS, IBV_QP_SQ_PSN}}) {
    attributes.qp_state = state;
    if (const int error = ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE | fields)) {
      return VerbsFailure("start a UD queue pair", error);
    }
  }
  for (std::size_t slot = 0; slot < kDatagramSlots; ++slot) PostReceive(slot);
  return {};
}

void DatagramSocket::PostReceive(std::size_t slot) {
  ibv_sge place = receive_slots_.Describe(receive_slots_[slot]);
  ibv_recv_wr request{DatagramId(epoch_, slot), nullptr, &place, 1};
  ibv_recv_wr* refused = nullptr;
  ibv_post_recv(qp_.get(), &request, &refused);
}

// Making an address handle asks the neighbour, and a silent one takes a second to time out. So each
// is made on a thread of its own, and we wait only as long as a live neighbour takes.
Result<bool> DatagramSocket::Resolve(const PortAddress& port) {
  auto entry = paths_.find(port);
  Duration patience{};
  if (entry == paths_.end()) {
    ForgetPaths();
    if (pending_paths_ == kMaxPendingPaths) return false;
    const auto resolve = [&device = device_, port]() -> Result<AddressHandlePtr> {
      ibv_ah_attr path = device.port().PathTo(port);
      if (AddressHandlePtr handle{ibv_create_ah(device.domain(), &path)}) return handle;
      return VerbsFailure("find a path to the peer", errno);
    };
    entry = paths_.emplace(port, Path{std::async(launch_, resolve), nullptr}).first;
    ++pending_paths_;
    patience = kUsualResolution;
  }
  Path& path = entry->second;
  if (path.handle != nullptr) return true;
  if (path.pending.wait_for(patience) == std::future_status::timeout) return false;

  --pending_paths_;
  Result<AddressHandlePtr> handle = path.pending.get();
  if (handle.ok()) {
    path.handle = *std::move(handle);
    return true;
  }
  paths_.erase(entry);
  // The neighbour's answer may just have been lost.
  if (handle.status().system_error() == ETIMEDOUT) return false;
  return handle.status();
}

void DatagramSocket::ForgetPaths() {
  if (pending_paths_ < kMaxPendingPaths && paths_.size() < kMaxPaths) return;
  // A handle must last until its sends complete.
  const bool drop_handles = paths_.size() >= kMaxPaths && sends_done_ == sent_;
  std::erase_if(paths_, [&](const auto& entry) {
    const Path& path = entry.second;
    if (path.handle != nullptr) return drop_handles;
    const bool uncollected = path.pending.wait_for(Duration()) != std::future_status::timeout;
    if (uncollected) --pending_paths_;
    return uncollected;
  });
}

void DatagramSocket::Send(const DatagramAddress& to, Bytes packet) {
  const auto path = paths_.find(to.port);
  if (path == paths_.end() || path->second.handle == nullptr) return;
  if (sent_ - sends_done_ == kDatagramSlots) return;
  const MutableBytes copy = send_slots_[sent_ % kDatagramSlots].first(packet.size());
  std::ranges::copy(packet, copy.begin());

  ibv_sge data = send_slots_.Describe(copy);
  ibv_send_wr request{};
  request.wr_id = DatagramId(epoch_, kSendMark);
  request.sg_list = &data;
  request.num_sge = 1;
  request.opcode = IBV_WR_SEND;
  request.wr.ud = {path->second.handle.get(), to.qp, kQueueKey};
  ibv_send_wr* refused = nullptr;
  if (ibv_post_send(qp_.get(), &request, &refused) == 0) ++sent_;
}

void DatagramSocket::Receive(absl::FunctionRef<void(Bytes, std::uint32_t)> handler) {
  cq_->TakeEvents();
  // Bounded, so that a flood cannot keep the sideline from ending. With more to come the event is
  // on its way, since the queue was armed before it.
  for (std::uint32_t turn = 0; turn < kDatagramSlots && !cq_->Arm(); ++turn) {
    while (!cq_->backlog().empty()) {
      const ibv_wc done = cq_->Pop();
      const auto slot = static_cast<std::uint32_t>(done.wr_id);
      if (done.wr_id != DatagramId(epoch_, slot)) continue;
      if (done.status != IBV_WC_SUCCESS) {
        std::ignore = Start();  // If that fails the device has, and says so itself.
      } else if (slot == kSendMark) {
        ++sends_done_;
      } else {
        const Bytes arrived = receive_slots_[slot].first(done.byte_len);
        handler(arrived.subspan(std::min(kRouteHeaderBytes, arrived.size())), done.src_qp);
        PostReceive(slot);
      }
    }
  }
}

}  // namespace towline::ib
