#include <infiniband/mlx5dv.h>

#include <cerrno>
#include <map>
#include <mutex>
#include <vector>

#include "core/base/random.h"
#include "transport/ib_common/rc_queue_pair.h"
#include "transport/ib_dc/dc_lane.h"
#include "transport/ib_dc/mlx5/self_test.h"

namespace towline::dc {
namespace {

struct Mlx5Library : ib::SharedLibrary {
  Mlx5Library() : SharedLibrary("libmlx5.so.1", "ibverbs-providers") {}

  TOWLINE_IMPORT(mlx5dv_create_qp, "MLX5_1.3");
  TOWLINE_IMPORT(mlx5dv_is_supported, "MLX5_1.8");
  TOWLINE_IMPORT(mlx5dv_qp_ex_from_ibv_qp_ex, "MLX5_1.10");
};

// CheckMlx5 loads it.
const Mlx5Library& Mlx5() { return ib::OnDemand<Mlx5Library>::Get(); }

// That of a lane's own target. A device reuses the numbers of targets, so with one key for all, a
// write that the network has held could land through a later lane's (G2).
std::uint64_t KeyOfRegionTarget(std::uint64_t shared_key, ib::ConnectionId owners_id) {
  return shared_key ^ owners_id;
}

// A pool of DC initiators, and one DC target that all peers share. A peer that works on our regions
// gets a target of its own for that, which ends with its lane.
class Mlx5BackEnd final : public BackEnd {
 public:
  explicit Mlx5BackEnd(DcTransport& transport)
      : transport_(transport), device_(transport.device()) {}
  Status Open();

 private:
  struct Dci {
    ib::QpPtr qp;
    ibv_qp_ex* work;
    mlx5dv_qp_ex* addresses;
  };

  void FillTerms(ib::Terms& terms) const override;
  std::uint32_t max_inline() const override { return ib::WorkChain::kMaxInline; }
  bool shares_target() const override { return true; }
  void Attach(ib::ConnectionId id, const ib::Peer& peer, Duration grace) override;
  void ShutOut(ib::ConnectionId id) override;
  void ShutOutAll() override { region_targets_.clear(); }
  int Post(std::size_t initiator, ib::WorkChain& chain, const ib::Peer& peer,
           std::uint32_t region_target) override;
  // If that fails the device has, and says so itself.
  void Reset(std::size_t initiator) override { Start(*initiators_[initiator].qp); }

  Status Prepare(ib::Connection& connection) override;
  ib::SetupChannel::Answer OnRequest(ib::Connection& connection, ib::RequestType type,
                                     const ib::SetupChannel::Request& request) override;
  void OnForget(ib::ConnectionId id) override;

  ibv_qp_attr Attributes() const;
  ibv_qp_init_attr_ex CommonAttributes() const;
  Status AddSharedTarget();
  Status CreateTarget(ib::QpPtr& target, unsigned access, std::uint64_t key) const;
  Status AddInitiator();
  int Start(ibv_qp& initiator) const;

  DcTransport& transport_;
  const ib::Device& device_;
  const std::uint64_t key_ = core::DrawRandom();
  std::uint8_t read_depth_ = device_.initiator_depth();
  // The last is for new peers. The others are from before the port's source changed.
  std::vector<ib::QpPtr> shared_targets_;
  std::uint32_t changes_seen_ = 0;
  std::vector<Dci> initiators_;
  std::mutex mutex_;
  std::map<ib::ConnectionId, ib::QpPtr> region_targets_;  // Null for a lane that has closed.
};

// Of all transitions. They name only our side of each path.
ibv_qp_attr Mlx5BackEnd::Attributes() const {
  ibv_qp_attr attributes = ib::ReliableAttributes(device_, device_.source().address);
  attributes.ah_attr.dlid = 0;
  attributes.ah_attr.grh.dgid = {};
  attributes.path_mtu = device_.port().mtu;
  attributes.max_rd_atomic = read_depth_;
  return attributes;
}

Status Mlx5BackEnd::Open() {
  ib::QpPtr region_target;
  Status status = AddSharedTarget();
  if (status.ok()) status = CreateTarget(region_target, ib::FullAccess(device_), key_);
  while (status.ok() && initiators_.size() < transport_.initiators().size()) {
    status = AddInitiator();
  }
  return status.ok() ? TestOverLoopback(*this, transport_, region_target->qp_num) : status;
}

void Mlx5BackEnd::FillTerms(ib::Terms& terms) const {
  terms.back_end = DcBackEnd::kMlx5;
  // The device's limits for DC may be below those for RC, and only an initiator's can be found out.
  terms.read_depth = std::min(read_depth_, device_.responder_depth());
  terms.target = shared_targets_.back()->qp_num;
  terms.key = key_;
}

Status Mlx5BackEnd::AddSharedTarget() {
  const std::uint32_t changes = device_.changes();
  ib::QpPtr target;
  if (Status status = CreateTarget(target, IBV_ACCESS_REMOTE_READ, key_); !status.ok())
    return status;
  shared_targets_.push_back(std::move(target));
  changes_seen_ = changes;
  return {};
}

// A target keeps the GID index and the partition that it was made with.
Status Mlx5BackEnd::Prepare(ib::Connection& connection) {
  device_.CheckGid();
  const Status status = changes_seen_ == device_.changes() ? Status() : AddSharedTarget();
  FillTerms(connection.terms);
  return status;
}

void Mlx5BackEnd::Attach(ib::ConnectionId id, const ib::Peer& peer, Duration) {
  const auto report = [this, id](const ib::SetupChannel::Outcome& outcome) {
    const auto target = core::WireReader(outcome->body).Get<std::uint32_t>() & ib::kNumberMask;
    transport_.PostEvent<DcLane>(id, [status = outcome.status(), target](DcLane& lane) {
      lane.send_queue().OnRegionTarget(status, target);
    });
  };
  ib::ControlThread& thread = transport_.connector().thread();
  thread.Command([&thread, peer, report] {
    thread.channel().Ask(peer.address, ib::Compose(ib::RequestType::kAttach, peer.id), report);
  });
}

ib::SetupChannel::Answer Mlx5BackEnd::OnRequest(ib::Connection& connection, ib::RequestType type,
                                                const ib::SetupChannel::Request&) {
  if (type != ib::RequestType::kAttach) return ib::SetupChannel::Unknown();
  const std::lock_guard lock(mutex_);
  if (!region_targets_.contains(connection.id)) {
    ib::QpPtr target;
    Status status =
        CreateTarget(target, ib::FullAccess(device_), KeyOfRegionTarget(key_, connection.id));
    if (!status.ok()) return status;
    region_targets_[connection.id] = std::move(target);
  }
  const ib::QpPtr& target = region_targets_.at(connection.id);
  if (target == nullptr) return ib::SetupChannel::Unknown();
  return ib::Compose(target->qp_num);
}

void Mlx5BackEnd::ShutOut(ib::ConnectionId id) {
  const std::lock_guard lock(mutex_);
  region_targets_[id].reset();
}

void Mlx5BackEnd::OnForget(ib::ConnectionId id) {
  const std::lock_guard lock(mutex_);
  region_targets_.erase(id);
}

ibv_qp_init_attr_ex Mlx5BackEnd::CommonAttributes() const {
  ibv_qp_init_attr_ex attributes{};
  attributes.send_cq = attributes.recv_cq = transport_.queues().cq.get();
  attributes.qp_type = IBV_QPT_DRIVER;
  attributes.comp_mask = IBV_QP_INIT_ATTR_PD;
  attributes.pd = device_.domain();
  return attributes;
}

// It has a number only once this has succeeded.
Status Mlx5BackEnd::CreateTarget(ib::QpPtr& target, unsigned access, std::uint64_t key) const {
  ibv_qp_init_attr_ex attributes = CommonAttributes();
  attributes.srq = transport_.queues().srq.get();
  mlx5dv_qp_init_attr kind{};
  kind.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC;
  kind.dc_init_attr.dc_type = MLX5DV_DCTYPE_DCT;
  kind.dc_init_attr.dct_access_key = key;
  target.reset(Mlx5().mlx5dv_create_qp(device_.context(), &attributes, &kind));
  if (target == nullptr) return ib::VerbsFailure("make a DC target", errno);
  ibv_qp_attr settings = Attributes();
  settings.qp_access_flags = access;
  const int error =
      ib::ModifyQueuePair(*target, settings,
                          {{IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
                           {IBV_QPS_RTR, IBV_QP_PATH_MTU | IBV_QP_AV | IBV_QP_MIN_RNR_TIMER}});
  return error == 0 ? Status() : ib::VerbsFailure("start a DC target", error);
}

Status Mlx5BackEnd::AddInitiator() {
  ibv_qp_init_attr_ex attributes = CommonAttributes();
  attributes.cap = {.max_send_wr = kInitiatorDepth,
                    .max_recv_wr = 0,
                    .max_send_sge = 1,
                    .max_recv_sge = 0,
                    .max_inline_data = max_inline()};
  attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  attributes.send_ops_flags =
      IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ |
      ib::FlagIf((ib::FullAccess(device_) & IBV_ACCESS_REMOTE_ATOMIC) != 0,
                 IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD);
  mlx5dv_qp_init_attr kind{};
  kind.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC;
  kind.dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI;
  ib::QpPtr qp(Mlx5().mlx5dv_create_qp(device_.context(), &attributes, &kind));
  if (qp == nullptr) return ib::VerbsFailure("make a DC initiator", errno);

  int error = 0;
  while ((error = Start(*qp)) == EINVAL && read_depth_ > 1) read_depth_ /= 2;
  if (error != 0) return ib::VerbsFailure("start a DC initiator", error);
  ibv_qp_ex* work = ib::Verbs().ibv_qp_to_qp_ex(qp.get());
  initiators_.push_back({std::move(qp), work, Mlx5().mlx5dv_qp_ex_from_ibv_qp_ex(work)});
  return {};
}

// With no peer to resolve, none of this waits for the network.
int Mlx5BackEnd::Start(ibv_qp& initiator) const {
  return ib::ModifyQueuePair(initiator, Attributes(),
                             {{IBV_QPS_RESET},
                              {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT},
                              {IBV_QPS_RTR, IBV_QP_PATH_MTU | IBV_QP_AV},
                              {IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                                IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC}});
}

void Build(ibv_qp_ex* work, const ibv_send_wr& request) {
  const auto& rdma = request.wr.rdma;
  const auto& atomic = request.wr.atomic;
  switch (request.opcode) {
    case IBV_WR_RDMA_WRITE: return ibv_wr_rdma_write(work, rdma.rkey, rdma.remote_addr);
    case IBV_WR_RDMA_READ: return ibv_wr_rdma_read(work, rdma.rkey, rdma.remote_addr);
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
      return ibv_wr_atomic_fetch_add(work, atomic.rkey, atomic.remote_addr, atomic.compare_add);
    case IBV_WR_ATOMIC_CMP_AND_SWP:
      return ibv_wr_atomic_cmp_swp(work, atomic.rkey, atomic.remote_addr, atomic.compare_add,
                                   atomic.swap);
    default: return ibv_wr_send(work);
  }
}

// Only these calls can give work an address. They do not notice a full queue until they have
// overwritten it, so the pool counts the places.
int Mlx5BackEnd::Post(std::size_t initiator, ib::WorkChain& chain, const ib::Peer& peer,
                      std::uint32_t region_target) {
  const auto& [qp, work, addresses] = initiators_[initiator];
  ibv_wr_start(work);
  for (const ibv_send_wr& request : chain.requests()) {
    work->wr_id = request.wr_id;
    work->wr_flags = request.send_flags & IBV_SEND_SIGNALED;
    Build(work, request);
    const bool shared = region_target == 0 || request.opcode == IBV_WR_SEND;
    mlx5dv_wr_set_dc_addr(addresses, peer.path.get(), shared ? peer.terms.target : region_target,
                          shared ? peer.terms.key : KeyOfRegionTarget(peer.terms.key, peer.id));
    const ibv_sge& data = *request.sg_list;
    if ((request.send_flags & IBV_SEND_INLINE) != 0) {
      // NOLINTNEXTLINE(*-int-to-ptr)
      ibv_wr_set_inline_data(work, reinterpret_cast<void*>(data.addr), data.length);
    } else {
      ibv_wr_set_sge(work, data.lkey, data.addr, data.length);
    }
  }
  chain.Clear();
  return ibv_wr_complete(work);
}

}  // namespace

Status CheckMlx5(const ib::Device& device) {
  // It is also the driver of those adapters, so without it this is not one of them.
  if (const Status status = ib::OnDemand<Mlx5Library>::Load(); !status.ok()) {
    return {Code::kUnavailable, std::string(status.message()), ENODEV};
  }
  if (Mlx5().mlx5dv_is_supported(device.context()->device)) return {};
  return {Code::kUnavailable, device.port().device + " is not an mlx5 adapter", ENODEV};
}

Result<std::unique_ptr<BackEnd>> OpenMlx5(DcTransport& transport) {
  if (Status status = CheckMlx5(transport.device()); !status.ok()) return status;
  auto back_end = std::make_unique<Mlx5BackEnd>(transport);
  if (Status status = back_end->Open(); !status.ok()) return status;
  return std::unique_ptr<BackEnd>(std::move(back_end));
}

}  // namespace towline::dc
