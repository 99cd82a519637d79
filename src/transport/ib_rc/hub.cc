#include "transport/ib_rc/hub.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "absl/strings/str_format.h"

namespace towline::rc {

Result<std::unique_ptr<Hub>> Hub::Create(core::Runtime& runtime, core::EventLoop& loop,
                                         const ib::Threading& threading) {
  auto hub = std::make_unique<Hub>(runtime, loop);
  auto resources = Resources::Create(runtime.settings, [self = hub.get()](const ibv_mr& region) {
    for (const auto& [id, lane] : self->lanes_) lane->Release(region);
  });
  if (!resources.ok()) return resources.status();
  hub->resources_ = *std::move(resources);
  if (Status status = hub->Watch(); !status.ok()) return status;
  auto connector = Connector::Start(runtime, loop, *hub->resources_, threading);
  if (!connector.ok()) return connector.status();
  hub->connector_ = *std::move(connector);

  const ib::Port& port = hub->resources_->device->port();
  runtime.log(LogLevel::kInfo, "op=start uses %s for rc, at %s (GID index %d)", port.name(),
              port.address.ToString(), port.gid_index);
  return hub;
}

Hub::Hub(core::Runtime& runtime, core::EventLoop& loop)
    : runtime_(runtime), loop_(loop), probe_timer_(runtime.timers, [this] { ProbeAll(); }) {}

// No kernel sends a lane's last words once we are gone. So this waits for the peers' devices to
// acknowledge them, long enough for one loss. It waits for no peer's application.
Hub::~Hub() {
  if (connector_ == nullptr) return;
  connector_->Stop();
  TakeNews();
  for (const auto& [id, lane] : lanes_) lane->Hurry();
  using std::chrono::steady_clock;
  const Duration patience = std::min<Duration>(2 * AckTimeout(runtime_.settings.peer_timeout),
                                               std::chrono::milliseconds(600));
  const auto lingers = [](const auto& entry) { return entry.second->lingering(); };
  for (const auto deadline = steady_clock::now() + patience;
       std::ranges::any_of(lanes_, lingers) && steady_clock::now() < deadline;) {
    if (!Poll().progressed) std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

Status Hub::Watch() {
  auto completions = core::FdWatcher::Create(loop_, resources_->cq->fd(),
                                             [this](auto) { resources_->cq->TakeEvents(); });
  if (!completions.ok()) return completions.status();
  auto events = core::FdWatcher::Create(loop_, resources_->device->event_fd(),
                                        [this](auto) { OnDeviceEvents(); });
  if (!events.ok()) return events.status();
  completion_watcher_ = *std::move(completions);
  event_watcher_ = *std::move(events);
  completion_watcher_.Watch({.readable = true, .writable = false});
  event_watcher_.Watch({.readable = true, .writable = false});
  return {};
}

RcLane& Hub::AddLane(LinkId id, std::string peer_name) {
  if (!probe_timer_.running()) probe_timer_.Start(runtime_.settings.peer_timeout / 4);
  return *(lanes_[id] = std::make_unique<RcLane>(*this, id, std::move(peer_name)));
}

void Hub::SetHandler(Service service, core::Acceptor::Handler handler) {
  if (handler) {
    handlers_[service] = std::move(handler);
  } else {
    handlers_.erase(service);
    connector_->CloseService(service);
  }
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

Status Hub::Explain(const Status& failure) const {
  if (!port_down_) return failure;
  return {failure.code(),
          absl::StrFormat("%s; our port %s is down", failure.message(),
                          resources_->device->port().name()),
          failure.system_error()};
}

core::Transport::Polled Hub::Poll() {
  ++round_;
  bool progressed = TakeNews();
  ib::CompletionQueue& cq = *resources_->cq;
  // A lane was buried after its last completion had been made, so one empty queue since is enough.
  const bool more = cq.Gather();
  if (!buried_.empty() && !more && cq.backlog().empty()) FreeBuried();
  for (; !cq.backlog().empty(); progressed = true) Dispatch(cq.Pop());
  progressed |= ServiceDue();
  return {.progressed = progressed, .bypasses_loop = !lanes_.empty()};
}

void Hub::Dispatch(const ibv_wc& completion) {
  RcLane* lane = Find(completion.qp_num);
  if ((completion.wr_id & ib::ReceiveQueue::kIdBit) != 0) {
    // The first packet of a connection can be quicker than our look at the news.
    if (lane == nullptr && TakeNews()) lane = Find(completion.qp_num);
    if (lane != nullptr) lane->OnPacket(completion);
    resources_->receives->Release(completion.wr_id);
  } else if (lane != nullptr) {
    (completion.wr_id & BulkQueue::kIdBit) != 0 ? lane->OnBulkDone(completion)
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
  RcLane& lane = AddLane(repeated ? ib::DrawRandom() : news.link, news.connection->peer.ToString());
  lane.Open(*std::move(news.connection));
  core::LanePtr owner(&lane);
  const auto handler = handlers_.find(news.service);
  if (news.kind == Connector::News::Kind::kAccepted && !repeated && handler != handlers_.end()) {
    handler->second(std::move(owner));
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
  for (const auto& [id, lane] : lanes_) lane->Probe();
  probe_timer_.Start(runtime_.settings.peer_timeout / 4);
}

void Hub::OnDeviceEvents() {
  using Kind = ib::Device::Event::Kind;
  const std::string port = resources_->device->port().name();
  while (const std::optional<ib::Device::Event> event = resources_->device->NextEvent()) {
    if (event->kind == Kind::kQueueDrained) {
      if (RcLane* lane = Find(event->qp)) lane->OnDrained();
    } else if (event->kind == Kind::kFatal) {
      status_ = {Code::kDevice, absl::StrFormat("%s has failed: %s", port, event->description)};
      runtime_.log(LogLevel::kWarning, "op=device %s", status_.message());
      for (const auto& [id, lane] : lanes_) lane->Break(status_);
      // Its descriptors stay ready from now on.
      completion_watcher_ = {};
      event_watcher_ = {};
      return connector_->Stop();
    } else {
      // Lanes outlast a short outage, and fail by themselves in a long one.
      port_down_ = event->kind == Kind::kPortDown;
      runtime_.log(LogLevel::kWarning, "op=device port %s is %s", port, port_down_ ? "down" : "up");
    }
  }
}

}  // namespace towline::rc
