#include "transport/ib_common/transport.h"

#include <thread>

#include "core/base/random.h"

namespace towline::ib {
namespace {

// It counts as busy for this many polls after one that found work.
constexpr std::uint64_t kBusyPolls = 8192;
constexpr std::uint64_t kPollsPerYield = 8;

}  // namespace

// Keeps one service open. Its contact names the control thread and that service.
class Transport::Acceptor final : public core::Acceptor {
 public:
  Acceptor(Transport& transport, Service service) : transport_(transport), service_(service) {}
  ~Acceptor() override {
    const std::lock_guard lock(transport_.services_mutex_);
    transport_.services_.erase(service_);
  }

  std::vector<core::Contact> contacts() const override {
    if (!transport_.adapter().status().ok()) return {};
    return {destination().ToContact(transport_.id())};
  }
  std::string address() const override { return destination().address.port.ToString(); }
  std::uint16_t port() const override { return 0; }

 private:
  Destination destination() const {
    return {transport_.connector().thread().channel().address(), service_};
  }

  Transport& transport_;
  const Service service_;
};

Transport::Transport(const Traits& traits, std::shared_ptr<Adapter> adapter)
    : traits_(traits),
      adapter_(std::move(adapter)),
      batching_{*runtime().clock},
      // So that a stale contact is unlikely to name a service of our queue pair's next owner.
      last_service_(static_cast<Service>(core::DrawRandom())) {
  terms_.mtu = static_cast<std::uint8_t>(device().port().mtu);
  terms_.read_depth = device().responder_depth();
  terms_.max_message = device().port().max_message;
}

Status Transport::OpenDatagrams(const DatagramQueue::Shape& shape) {
  datagrams_ = std::make_unique<DatagramQueue>(device(), shape);
  if (Status status = datagrams_->Open(); !status.ok()) return status;
  return datagrams_->cq().WatchIn(adapter_->loop());
}

Terms Transport::terms() const {
  Terms terms = terms_;
  if (datagrams_ != nullptr) terms.qp = datagrams_->address().qp;
  return terms;
}

void Transport::Start(TransportControl& control) {
  control_ = &control;
  adapter_->Add(*this);
  const Source source = device().source();
  const std::string how = variant();
  runtime().log(LogLevel::kInfo, "op=start uses %s for %s, at %s (GID index %d)%s%s",
                device().port().name(), name(), source.address.ToString(), source.gid_index,
                how.empty() ? "" : ", ", how);
}

void Transport::Stop() {
  if (control_ == nullptr) return;  // It failed to open, and the other transports go on.
  adapter_->Shutdown();
  std::ignore = events_.TakeAll();
  StopDevice();
  scheduler_.DeleteDeferred();
  while (const Lane* lane = lanes_.front()) delete lane;
}

Result<std::unique_ptr<core::Acceptor>> Transport::Advertise(core::Acceptor::Handler handler) {
  if (services_.size() > UINT16_MAX) {
    return Status(Code::kLimit, "a worker can have up to 65,536 listeners over RDMA");
  }
  while (services_.contains(++last_service_)) {
  }
  std::unique_ptr<core::Acceptor> acceptor = std::make_unique<Acceptor>(*this, last_service_);
  const std::lock_guard lock(services_mutex_);
  services_[last_service_] = std::move(handler);
  return acceptor;
}

std::vector<std::unique_ptr<core::Transport>> Transport::OpenOtherPorts() {
  std::vector<std::unique_ptr<core::Transport>> transports;
  for (const std::shared_ptr<Adapter>& adapter : adapter_->OpenOthers()) {
    if (other_ports_[adapter->number()]) continue;
    AdapterSource::Opened opened = open_on_(adapter);
    if (opened.ok()) {
      transports.push_back(*std::move(opened));
      other_ports_.set(adapter->number());
    } else {
      runtime().log(LogLevel::kInfo, "op=lane passes over port %s: %s",
                    adapter->device().port().name(), opened.status().ToString());
    }
  }
  return transports;
}

int Transport::AffinityTo(const core::Contact& contact) const {
  const std::optional<Destination> to = Destination::FromContact(contact.bytes);
  return to ? device().source().address.SharedPrefixWith(to->address.port) : 0;
}

bool Transport::HasNearerPortTo(const core::Contact& contact) const {
  const std::optional<Destination> to = Destination::FromContact(contact.bytes);
  return to && std::ranges::any_of(adapter_->other_addresses(), [&](const PortAddress& other) {
           return other.SharedPrefixWith(to->address.port) > AffinityTo(contact);
         });
}

std::optional<core::Link> Transport::LinkTo(const core::Contact& contact) {
  if (adapter_->port_down() || !adapter_->status().ok()) return std::nullopt;
  const std::optional<Destination> to = Destination::FromContact(contact.bytes);
  if (to && !device().source().address.CanReach(to->address.port)) return std::nullopt;
  return LinkTo(to ? to->address.port : PortAddress());  // Or it is that of an rc:// listener.
}

core::Link Transport::LinkTo(const PortAddress& peer) const {
  return {
      .id = adapter_->number(),
      .megabits = static_cast<std::uint32_t>(device().port().gigabits_per_second * 1000),
      .far_end = static_cast<std::uint32_t>(core::Digest(std::as_bytes(std::span(peer.gid)))) | 1};
}

bool Transport::IsListening(Service service) const {
  const std::lock_guard lock(services_mutex_);
  return services_.contains(service);
}

Result<core::LanePtr> Transport::Connect(const core::Contact& contact, Divertible divertible) {
  if (!adapter_->status().ok()) return adapter_->status();
  const std::optional<Destination> to = Destination::FromContact(contact.bytes);
  if (!to) return MalformedContact();
  Lane& lane = AddLane(Connector::DrawId());
  lane.Connect(*to, divertible);
  return core::LanePtr(&lane);
}

Lane& Transport::AddLane(ConnectionId id) {
  Lane& lane = *MakeLane(id).release();
  lanes_.PushBack(lane);
  by_id_[id] = &lane;
  return lane;
}

Lane* Transport::Search(ConnectionId id) {
  const auto found = by_id_.find(id);
  return last_found_ = found == by_id_.end() ? nullptr : found->second;
}

void Transport::Remove(Lane& lane) {
  connector().Forget(lane.id());
  by_id_.erase(lane.id());
  last_found_ = nullptr;
  lanes_.Remove(lane);
  awaiting_buffers_.Remove(lane);
  awaiting_datagrams_.Remove(lane);
  scheduler_.DeferDelete(lane);
}

void Transport::WatchForStall(Lane& lane) {
  if (watched_.empty()) stall_ticks_.Start(StallDetector::kTick);
  watched_.PushBack(lane);
}

void Transport::OnStallTick() {
  for (Lane& lane : watched_) {
    if (!lane.OnStallTick()) watched_.Remove(lane);
  }
  if (!watched_.empty()) stall_ticks_.Start(StallDetector::kTick);
}

void Transport::PostEvent(CallQueue::Call event) {
  events_.Push(std::move(event));
  adapter_->loop().Interrupt();
}

void Transport::PostEstablished(const Connection& connection, std::optional<Service> service,
                                TransportControl::Handover handover) {
  PostEvent([this, id = connection.id, peer = connection.peer, service,
             handover = std::move(handover)]() mutable {
    Lane* lane = service ? &AddLane(id) : Find(id);
    if (lane != nullptr) lane->Open(std::move(peer), std::move(handover));
    if (!service) return;
    core::LanePtr accepted(lane);  // If the service has closed meanwhile, so does the lane.
    const auto handler = services_.find(*service);
    if (handler != services_.end()) handler->second(std::move(accepted));
  });
}

[[gnu::noinline]] bool Transport::RunEvents() {
  std::vector<CallQueue::Call> events = events_.TakeAll();
  // An event may say that a peer has gone. All that it sent must be read before its lane fails.
  PollAllCompletions();
  for (CallQueue::Call& event : events) event();
  return true;
}

bool Transport::Poll(core::Instant now) {
  if (!adapter_->MayPoll()) return false;
  ++batching_.round;
  bool progressed = TakeEvents();
  progressed |= PollDevice(now);
  if (has_due()) progressed |= ServiceDue();
  if (progressed) {
    busy_until_round_ = batching_.round + kBusyPolls;
  } else if (batching_.round % kPollsPerYield == 0 && is_busy() &&
             device().quirks().runs_on_our_cpus) {
    std::this_thread::yield();  // Or the device would wait out our time slice.
  }
  return progressed;
}

core::Transport::Activity Transport::TakeActivity() {
  const bool has_lanes = !lanes_.empty() && !adapter_->halted();
  const bool spins = has_lanes && is_busy() && !device().quirks().runs_on_our_cpus;
  return {.bypasses_loop = has_lanes, .queues_to_spin_on = spins ? 1U : 0U};
}

void Transport::Flush() {
  if (has_due() && !adapter_->halted()) ServiceDue();
}

[[gnu::noinline]] bool Transport::ServiceDue() {
  bool progressed = false;
  servicing_ = true;
  // One that runs out of room again goes to the back, so that all get their turn.
  while (!awaiting_datagrams_.empty() && datagrams_->room() != 0) {
    progressed |= awaiting_datagrams_.PopFront()->Service();
  }
  progressed |= scheduler_.ServiceDue();
  servicing_ = false;
  if (datagrams_ != nullptr) datagrams_->Post();
  if (std::exchange(has_unsent_disconnects_, false)) connector().thread().AwaitCommands();
  scheduler_.DeleteDeferred();
  return progressed || scheduler_.has_due();
}

bool Transport::Arm() {
  if (!adapter_->MayPoll()) return true;
  return !has_due() && events_.empty() && (datagrams_ == nullptr || datagrams_->cq().Arm()) &&
         ArmDevice();
}

bool Transport::lingering() {
  for (const Lane& lane : lanes_) {
    if (lane.lingering()) return true;
  }
  return !events_.empty();
}

void Transport::OnDeviceFailed(const Status& cause) {
  std::ignore = events_.TakeAll();
  for (Lane& lane : lanes_) lane.Break(cause);
}

void Transport::OnHalt() noexcept {
  std::ignore = events_.TakeAll();  // Queue pairs among them would go on showing life.
  StopDevice();
  for (Lane& lane : lanes_) lane.Halt();
}

}  // namespace towline::ib
