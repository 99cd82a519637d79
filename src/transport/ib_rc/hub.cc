#include "transport/ib_rc/hub.h"

#include <algorithm>
#include <chrono>

#include "core/base/random.h"

namespace towline::rc {

Result<std::unique_ptr<Hub>> Hub::Create(core::Runtime& runtime, core::EventLoop& loop,
                                         const ib::Threading& threading) {
  auto hub = std::make_unique<Hub>(runtime, loop, threading);
  auto adapter = ib::Adapter::Share(runtime, loop, *hub);
  if (!adapter.ok()) return adapter.status();
  hub->adapter_ = *std::move(adapter);
  auto resources = Resources::Create(*hub->adapter_);
  if (!resources.ok()) return resources.status();
  hub->resources_ = *std::move(resources);
  if (Status status = hub->resources_->cq->WakeUp(loop); !status.ok()) return status;
  hub->connector_ = std::make_unique<Connector>(runtime, loop, *hub->resources_, hub->services_,
                                                threading.launch);
  if (Status status = hub->connector_->Start(threading); !status.ok()) return status;

  const ib::Port& port = hub->resources_->device->port();
  runtime.log(LogLevel::kInfo, "op=start uses %s for rc, at %s (GID index %d)", port.name(),
              port.address.ToString(), port.gid_index);
  return hub;
}

Hub::Hub(core::Runtime& runtime, core::EventLoop& loop, const ib::Threading& threading)
    : runtime_(runtime),
      loop_(loop),
      pause_(threading.pause),
      probe_timer_(runtime.timers, [this] { ProbeAll(); }) {}

Hub::~Hub() {
  if (connector_ != nullptr && !adapter_->halted()) adapter_->Attempt([this] { SayFarewell(); });
}

// No kernel sends a lane's last words once we are gone. So this waits for the peers' devices to
// acknowledge them, long enough for one loss. It waits for no peer's application.
void Hub::SayFarewell() {
  connector_->Stop();
  TakeNews();
  for (const auto& [id, lane] : lanes_) lane->Hurry();
  const Duration patience = std::min<Duration>(2 * ib::AckTimeout(runtime_.settings.peer_timeout),
                                               std::chrono::milliseconds(600));
  const auto lingers = [](const auto& entry) { return entry.second->lingering(); };
  for (const auto deadline = runtime_.clock->Now() + patience;
       std::ranges::any_of(lanes_, lingers) && runtime_.clock->Now() < deadline;) {
    if (!Poll()) pause_(std::chrono::microseconds(100));
  }
}

RcLane& Hub::AddLane(LinkId id, std::string peer_name) {
  if (!probe_timer_.running()) probe_timer_.Start(runtime_.settings.peer_timeout / 4);
  return *(lanes_[id] = std::make_unique<RcLane>(*this, id, std::move(peer_name)));
}

void Hub::Unmap(std::uint32_t queue_pair, const RcLane& lane) {
  if (Find(queue_pair) == &lane) by_queue_pair_.erase(queue_pair);
}

RcLane* Hub::Find(std::uint32_t queue_pair) const {
  const auto found = by_queue_pair_.find(queue_pair);
  return found == by_queue_pair_.end() ? nullptr : found->second;
}

void Hub::Bury(RcLane& lane, std::uint32_t queue_pair) { buried_[lane.id()] = queue_pair; }

void Hub::FreeBuried() {
  for (const auto& [id, queue_pair] : std::exchange(buried_, {})) {
    const auto dead = lanes_.extract(id);
    Unmap(queue_pair, *dead.mapped());
  }
  if (lanes_.empty()) probe_timer_.Stop();
}

bool Hub::Poll() {
  ++packet_lanes_.round;
  bool progressed = TakeNews();
  ib::CompletionQueue& cq = *resources_->cq;
  // A lane was buried after its last completion had been made, so one empty queue since is enough.
  const bool more = cq.Gather();
  if (!buried_.empty() && !more && cq.backlog().empty()) FreeBuried();
  for (; !cq.backlog().empty(); progressed = true) Dispatch(cq.Pop());
  progressed |= ServiceDue();
  adapter_->AfterPoll(progressed);
  return progressed;
}

void Hub::Dispatch(const ibv_wc& completion) {
  RcLane* lane = Find(completion.qp_num);
  if ((completion.wr_id & ib::ReceiveQueue::kIdBit) != 0) {
    // The first packet of a connection can be quicker than our look at the news.
    if (lane == nullptr && TakeNews()) lane = Find(completion.qp_num);
    if (lane != nullptr) lane->OnPacket(completion);
    resources_->receives->Release(completion.wr_id);
  } else if (lane != nullptr) {
    (completion.wr_id & Initiator::kIdBit) != 0 ? lane->OnBulkDone(completion)
                                                : lane->OnSent(completion);
  }
}

bool Hub::TakeNews() {
  if (!connector_->has_news()) return false;
  using Kind = Connector::News::Kind;
  for (Connector::News& news : connector_->TakeNews()) {
    const auto known = lanes_.find(news.link);
    RcLane* lane = known == lanes_.end() ? nullptr : known->second.get();
    if (news.kind == Kind::kRenewed) {
      if (lane != nullptr) lane->OnRenewed(std::move(news.connection));
    } else if (lane != nullptr && lane->dialing() && news.kind == Kind::kDialed) {
      lane->OnDialed(std::move(news.connection));
    } else if (news.connection.ok()) {
      Adopt(std::move(news));
    }
  }
  return true;
}

// A connection that nobody wants any more becomes a lane too, which hangs up.
void Hub::Adopt(Connector::News news) {
  // A request that is repeated after its lane was closed makes a second connection of that id.
  const bool repeated = lanes_.contains(news.link);
  if (repeated) connector_->Forget(news.link);
  RcLane& lane =
      AddLane(repeated ? core::DrawRandom() : news.link, news.connection->peer.ToString());
  lane.Open(*std::move(news.connection));
  core::LanePtr owner(&lane);
  if (news.kind == Connector::News::Kind::kAccepted && !repeated) {
    services_.Deliver(news.service, std::move(owner));
  }
}

bool Hub::ServiceDue() {
  if (std::exchange(resources_->freed, false)) due_.Prepend(waiting_);
  if (due_.empty()) return false;
  // Lanes that schedule themselves again wait for the next round.
  core::IntrusiveList<RcLane, Due> round(std::move(due_));
  bool progressed = false;
  while (RcLane* lane = round.PopFront()) progressed |= lane->Service();
  return progressed;
}

bool Hub::Arm() {
  return due_.empty() && buried_.empty() && (waiting_.empty() || !resources_->freed) &&
         !connector_->has_news() && resources_->cq->Arm();
}

// Liveness (G6): an idle queue pair never notices that its peer has gone.
void Hub::ProbeAll() {
  for (const auto& [id, lane] : lanes_) lane->CheckLife();
  probe_timer_.Start(runtime_.settings.peer_timeout / 4);
}

void Hub::OnLetGo(Bytes memory) {
  for (const auto& [id, lane] : lanes_) lane->Release(memory);
}

void Hub::OnDeviceFailed(const Status& cause) {
  for (const auto& [id, lane] : lanes_) lane->Break(cause);
  connector_->Stop();
}

void Hub::OnHalt() noexcept {
  connector_->Stop();
  std::ignore = connector_->TakeNews();  // Their queue pairs would answer probes.
  resources_->message_chain.Clear();
  resources_->bulk_chain.Clear();
  probe_timer_.Stop();
  for (const auto& [id, lane] : lanes_) lane->Halt();
}

void Hub::OnQueueDrained(std::uint32_t queue_pair) {
  if (RcLane* lane = Find(queue_pair)) lane->OnDrained();
}

}  // namespace towline::rc
