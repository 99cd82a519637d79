#include "core/protocol/one_sided.h"

#include "core/base/format.h"

namespace towline::core {
namespace {

Access::Piece AsPiece(const GetPiece& piece) { return piece; }
Access::Piece AsPiece(const PutPiece& piece) {
  return {piece.offset, {const_cast<std::byte*>(piece.data.data()), piece.data.size()}};
}

Status CheckAgainst(const RegionKey& key, const Work& work) {
  if (key.worker == WorkerId::kNone) return {Code::kInvalidArgument, "the remote key is empty"};
  if (work.kind == Work::Kind::kAtomic && (key.device.address + work.offset) % work.size != 0) {
    return {Code::kInvalidArgument,
            Formatted("the word at offset %d is not aligned to its %d bytes in the owner's memory",
                      work.offset, work.size)};
  }
  if (work.kind == Work::Kind::kAtomic && key.on_gpu && key.atomics_by == AtomicsBy::kCpu) {
    return {
        Code::kRemoteAccess,
        "the region is in GPU memory, on which only a NIC executes atomics; see AtomicsBy::kNic"};
  }
  const AccessResult result = CheckAccess(key, work);
  if (result != AccessResult::kOutOfBounds) return ToStatus(result);
  return {Code::kRemoteAccess, Formatted("%d bytes at offset %d pass the end of a region of %d",
                                         work.size, work.offset, key.size)};
}

}  // namespace

// The buffers of an access that are on a GPU or wait for a stream, and that wait.
class OneSided::StreamWait final : private CopyQueue {
 public:
  StreamWait(CopyEngine& engine, GpuBuffers buffers)
      : CopyQueue(engine), buffers(std::move(buffers)) {
    AwaitStreams(this->buffers, streams);
  }

  const GpuBuffers buffers;
  Copies streams;
  PendingAccess* waiting = nullptr;

 private:
  void OnCopied() override {
    if (waiting != nullptr) std::exchange(waiting, nullptr)->Begin();
  }
};

// One put, get or atomic of the application's.
class OneSided::AccessOperation final : public Operation, public Access, public PendingAccess {
 public:
  AccessOperation(OneSided& owner, const RegionKey& key, const Work& work, PooledArray<Piece> more,
                  const AccessOptions& options, std::unique_ptr<StreamWait> gpu)
      : Operation(owner.context_),
        Access(work, more.span(), gpu == nullptr ? nullptr : &gpu->buffers),
        worker(key.worker),
        transport(key.transport),
        shared(key.shared_at != 0),
        is_atomic(work.kind == Work::Kind::kAtomic),
        by_nic(key.atomics_by == AtomicsBy::kNic),
        region_on_gpu(key.on_gpu),
        owner_(owner),
        more_(std::move(more)),
        options_(options),
        gpu_(std::move(gpu)) {}

  void Fail(const Status& cause) {
    if (gpu_ != nullptr) gpu_->waiting = nullptr;
    Status failure = cause.peer_name().empty() ? owner_.channel_.Attribute(cause) : cause;
    if (cut_short) failure = failure.WithDelivery(Delivery::kUnknown);
    const bool may_land = (by_device || by_software) && work().kind != Work::Kind::kGet &&
                          failure.delivery() == Delivery::kUnknown && owner_.channel_.open();
    may_land ? ConcludeAndFence(failure) : Conclude(failure);
  }

  bool is_fence() const { return work().kind == Work::Kind::kFence; }
  void OnFenced() {
    Sender& sender = owner_.sender_;
    sender.Retire(*this);
    DropHandle();
    sender.SendDueBarriers();
  }

  const WorkerId worker;
  const TransportId transport;
  const bool shared;
  const bool is_atomic;
  const bool by_nic;
  const bool region_on_gpu;
  bool by_device = false;
  bool by_software = false;
  bool cut_short = false;  // Part of it may have landed before it was started.

 private:
  void Begin() override {
    const Channel& channel = owner_.channel_;
    if (channel.ended()) return Fail(channel.cause().WithDelivery(Delivery::kNotDelivered));
    if (gpu_ != nullptr) Withdraw();  // From among those that await their streams.
    if (gpu_ != nullptr && !gpu_->streams.done()) {
      gpu_->waiting = this;
      return owner_.awaiting_streams_.PushBack(*this);
    }
    if (gpu_ != nullptr && !gpu_->streams.status().ok()) {
      return Fail(gpu_->streams.status().WithDelivery(Delivery::kNotDelivered));
    }
    channel.open() ? owner_.Route(*this) : owner_.unrouted_.PushBack(*this);
  }

  void OnFinished(const Status& status, std::uint64_t fetched) override {
    if (is_fence()) return OnFenced();
    if (!status.ok()) return Fail(status);
    completion_.fetched = fetched;
    if (!options_.notify) return Conclude({});
    owner_.sender_.Notify(*this, *options_.notify, options_.immediate);
  }

  // A put has had its effect, whatever became of the notification. A get has no other.
  void OnNotified(const Status& status) override {
    Conclude(status.ok() || work().kind == Work::Kind::kGet
                 ? status
                 : status.WithDelivery(Delivery::kUnknown));
  }

  void Conclude(const Status& status) {
    Sender& sender = owner_.sender_;
    if (dropped() && !status.ok()) sender.OnDropped(PendingAccess::id);
    sender.Retire(*this);
    Complete(status);
    sender.SendDueBarriers();
  }

  // The request completes at once (G2), but flushes, fences and the close wait until its work can
  // no longer land (G1). Mapped work needs none of this, since it is executed as it is posted.
  void ConcludeAndFence(const Status& failure) {
    if (dropped()) owner_.sender_.OnDropped(PendingAccess::id);
    AddHandle();
    Complete(failure);
    BecomeFence();
    (by_device ? *owner_.by_lane_ : owner_.by_software().queue).Start(*this);
  }

  void Interrupt(Code why) override {
    if (notification != nullptr) return notification->Cancel(why);
    const Status cause = Interruption(why);
    Withdraw();
    Fail(cause.WithDelivery(delivery()));
  }
  OperationInfo Describe() const override {
    std::string_view kind = work().kind == Work::Kind::kPut ? "put" : "get";
    std::string_view awaits = by_device ? "the peer's device" : "the peer's progress";
    if (is_atomic) kind = "atomic";
    if (owner_.sender_.IsFenced(PendingAccess::id)) awaits = kAwaitsFence;
    if (gpu_ != nullptr && gpu_->waiting != nullptr) awaits = kAwaitsStream;
    if (notification != nullptr) awaits = "its notification to leave";
    if (owner_.channel_.session().primary() == nullptr) awaits = "the connection";
    return {.kind = kind, .channel = &owner_.channel_, .awaits = awaits};
  }
  void Recycle() override { context().pool.Delete(*this); }

  OneSided& owner_;
  const PooledArray<Piece> more_;
  const AccessOptions options_;
  const std::unique_ptr<StreamWait> gpu_;
};

Operation& OneSided::StartBatch(const RegionKey& key, std::span<const PutPiece> pieces,
                                const AccessOptions& options, GpuBuffers* gpu) {
  return StartBatch(key, Work::Kind::kPut, pieces, options, gpu);
}

Operation& OneSided::StartBatch(const RegionKey& key, std::span<const GetPiece> pieces,
                                const AccessOptions& options, GpuBuffers* gpu) {
  return StartBatch(key, Work::Kind::kGet, pieces, options, gpu);
}

template <typename Piece>
Operation& OneSided::StartBatch(const RegionKey& key, Work::Kind kind,
                                std::span<const Piece> pieces, const AccessOptions& options,
                                GpuBuffers* gpu) {
  if (pieces.size() > kMaxPieces) {
    return Refuse({Code::kLimit,
                   Formatted("a batch takes up to %d pieces, not %d", kMaxPieces, pieces.size())});
  }
  const auto work_of = [&](std::size_t i) {
    const auto [offset, local] = i < pieces.size() ? AsPiece(pieces[i]) : Access::Piece();
    return Work{.kind = kind,
                .region = key.token,
                .device = key.device,
                .shared_at = key.shared_at,
                .offset = offset,
                .local = local.data(),
                .size = local.size()};
  };
  // Every piece is checked before any starts, so that a refused batch has touched nothing.
  for (std::size_t i = 0; i < std::max<std::size_t>(pieces.size(), 1); ++i) {
    const Status status = CheckAgainst(key, work_of(i));
    if (status.ok()) continue;
    if (pieces.size() <= 1) return Refuse(status);
    return Refuse({status.code(), Formatted("piece %d: %s", i, status.message())});
  }
  PooledArray<Access::Piece> more(context_.pool, pieces.empty() ? 0 : pieces.size() - 1);
  for (std::size_t i = 1; i < pieces.size(); ++i) more.span()[i - 1] = AsPiece(pieces[i]);
  auto wait = gpu == nullptr ? nullptr
                             : std::make_unique<StreamWait>(*context_.copy_engine, std::move(*gpu));
  return Admit(context_.pool.New<AccessOperation>(*this, key, work_of(0), std::move(more), options,
                                                  std::move(wait)));
}

Operation& OneSided::MakeOperation(const RemoteKey& remote, const Work& work,
                                   const AccessOptions& options, bool cut_short) {
  if (work.op > AtomicKind::kXor) {
    return Refuse({Code::kInvalidArgument, "no such atomic operation"});
  }
  const RegionKey key = RegionKey::Decode(remote.bytes());
  if (const Status status = CheckAgainst(key, work); !status.ok()) return Refuse(status);
  auto& access = context_.pool.New<AccessOperation>(*this, key, work, PooledArray<Access::Piece>(),
                                                    options, nullptr);
  access.cut_short = cut_short;
  return Admit(access);
}

Operation& OneSided::Refuse(const Status& why) {
  return Operation::Completed(context_,
                              channel_.Attribute(why).WithDelivery(Delivery::kNotDelivered));
}

Operation& OneSided::Admit(AccessOperation& access) {
  return access.Launch([&] {
    if (const Status refusal = sender_.Admit(access); !refusal.ok()) {
      access.Fail(refusal.WithDelivery(Delivery::kNotDelivered));
    }
  });
}

void OneSided::Route(AccessOperation& access) {
  const auto refuse = [&access](Code code, const char* why) {
    access.Fail(Status(code, why).WithDelivery(Delivery::kNotDelivered));
  };
  if (access.worker != channel_.peer()) {
    return refuse(Code::kRemoteAccess, "the key belongs to another worker");
  }
  const bool reachable =
      access.transport != TransportId::kNone && access.transport == channel_.device();
  access.by_device = reachable && (!access.is_atomic || access.by_nic);
  const auto start_by_lane = [&] {
    access.gpu() == nullptr ? ByLane().Start(access)
                            : StartFromGpu(access, lane_access(), {}, false);
  };
  if (access.by_device) return start_by_lane();
  if (access.is_atomic && access.by_nic) {
    return refuse(Code::kRemoteAccess, "this region's atomics are its NIC's, and need RDMA");
  }
  RemoteAccess* mapped = access.shared ? channel_.session().lane().mapped_access() : nullptr;
  access.by_software = mapped == nullptr;
  if (access.by_software) {
    if (access.gpu() == nullptr) return by_software().queue.Start(access);
    return StartFromGpu(access, by_software().requester, {}, access.region_on_gpu);
  }
  mapped_ = mapped;
  start_by_lane();
}

// `port` is that of a read window.
void OneSided::StartFromGpu(Access& access, RemoteAccess& backend, std::optional<std::uint8_t> port,
                            bool by_reference) {
  Lane& lane = channel_.session().lane();
  if (Registrar* registrar = lane.device().registrar;
      registrar != nullptr && &backend == rails_.get()) {
    access.RegisterGpuMemory(*registrar);
  }
  from_gpu_
      .try_emplace({&backend, port, by_reference}, *context_.copy_engine, channel_, backend,
                   by_software().requester, by_reference ? lane.ipc_guard() : nullptr)
      .first->second.Start(access);
}

// What ByLane posts to.
RemoteAccess& OneSided::lane_access() {
  ByLane();
  return rails_ != nullptr ? *rails_ : *channel_.session().lane().device().access;
}

AccessQueue& OneSided::ByLane() {
  if (by_lane_) return *by_lane_;
  Session& session = channel_.session();
  if (!session.lane().can_fail()) {
    return by_lane_.emplace(*session.lane().device().access, AccessQueue::Atomics::kAll);
  }
  rails_ = std::make_unique<DeviceRails>(context_, channel_, by_software().requester);
  return by_lane_.emplace(*rails_, AccessQueue::Atomics::kOfADevice);
}

OneSided::BySoftware& OneSided::by_software() {
  if (by_software_ == nullptr) by_software_ = std::make_unique<BySoftware>(context_.pool, channel_);
  return *by_software_;
}

Scatter OneSided::OnResponse(const Control& response, std::size_t payload_size) {
  return by_software().requester.OnResponse(response, payload_size);
}

void OneSided::OnResponseEnd() {
  if (by_software_->requester.OnResponseEnd()) OnSendable();
}

void OneSided::OnSendable() {
  while (Access* access = unrouted_.PopFront()) Route(static_cast<AccessOperation&>(*access));
  if (rails_ != nullptr) rails_->Resume();
  responses_first_ = !responses_first_;
  if (responses_first_) PumpReads();
  if (by_lane_) by_lane_->Pump();
  if (!responses_first_) PumpReads();
  if (responses_first_) responder_.Pump();
  if (by_software_ != nullptr) by_software_->queue.Pump();
  for (auto& [route, accesses] : from_gpu_) accesses.Pump();
  if (!responses_first_) responder_.Pump();
}

void OneSided::StartRead(Access& access, std::uint8_t port) {
  if (access.gpu() != nullptr) return StartFromGpu(access, lane_access(), port, false);
  AccessQueue& by_lane = ByLane();
  if (rails_ == nullptr) return by_lane.Start(access);
  reads_.try_emplace(port, *rails_, AccessQueue::Atomics::kOfADevice).first->second.Start(access);
}

void OneSided::PumpReads() {
  for (auto& [port, queue] : reads_) queue.Pump();
}

void OneSided::OnChannelEnded() {
  const Status& cause = channel_.cause();
  mapped_ = nullptr;
  responder_.Clear();
  if (by_software_ != nullptr) by_software_->requester.Clear();
  rails_.reset();
  if (by_lane_) by_lane_->FailAll(cause);
  for (auto& [port, queue] : reads_) queue.FailAll(cause);
  if (by_software_ != nullptr) by_software_->queue.FailAll(cause);
  for (auto& [route, accesses] : from_gpu_) accesses.FailAll(cause);
  unrouted_.Prepend(awaiting_streams_);
  while (Access* access = unrouted_.PopFront()) {
    static_cast<AccessOperation&>(*access).Fail(cause.WithDelivery(Delivery::kNotDelivered));
  }
}

}  // namespace towline::core
