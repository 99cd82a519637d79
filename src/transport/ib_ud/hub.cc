#include "transport/ib_ud/hub.h"

#include <algorithm>
#include <chrono>

#include "transport/ib_ud/engine/dispatch.h"
#include "transport/stream/framing.h"

namespace towline::ud {
namespace {

// With the sentry's, these pin 2.8 MiB.
constexpr ib::DatagramQueue::Shape kDataQueue{
    .key = 0x54574c32, .sends = 128, .send_bytes = 4096, .receives = 512};

// The reader of the stream may write this far in front of a payload.
static_assert(ib::DatagramQueue::kRouteHeaderBytes + Header::kBytes >= stream::kMaxPreamble);

}  // namespace

// One of the queue's, or a copy of a relayed packet that lives on the heap.
struct Hub::Buffer : Datagram {
  std::vector<std::byte> copy;
};

Result<std::unique_ptr<Hub>> Hub::Create(core::Runtime& runtime, core::EventLoop& loop,
                                         const ib::Threading& threading) {
  auto hub = std::make_unique<Hub>(runtime, threading);
  if (Status status = hub->Open(loop, threading); !status.ok()) return status;
  const ib::Port& port = hub->port();
  runtime.log(LogLevel::kInfo, "op=start uses %s for ud, at %s (GID index %d)", port.name(),
              port.address.ToString(), port.gid_index);
  return hub;
}

Hub::Hub(core::Runtime& runtime, const ib::Threading& threading)
    : runtime_(runtime),
      pause_(threading.pause),
      buffers_(kDataQueue.receives),
      commons_(runtime.pool, runtime.packets, kDataQueue.receives, runtime.settings.peer_timeout) {}

Status Hub::Open(core::EventLoop& loop, const ib::Threading& threading) {
  auto adapter = ib::Adapter::Share(runtime_, loop, *this);
  if (!adapter.ok()) return adapter.status();
  adapter_ = *std::move(adapter);
  auto queue = ib::DatagramQueue::Create(adapter_->device(), kDataQueue);
  if (!queue.ok()) return queue.status();
  queue_ = *std::move(queue);
  door_ = {queue_->address().qp, static_cast<std::uint16_t>(port().mtu_bytes())};

  if (Status status = queue_->cq().WakeUp(loop); !status.ok()) return status;
  sentry_.emplace(runtime_, loop, *adapter_, services_, door_, threading.launch);
  return sentry_->Start(threading);
}

Hub::~Hub() {
  if (!sentry_) return;
  if (adapter_->status().ok()) adapter_->Attempt([this] { SayFarewell(); });
  sentry_->Stop();
  while (const UdLane* lane = lanes_.front()) delete lane;
  commons_.spent.Prepend(commons_.in_order);  // Only a lack of memory leaves any there.
  ReleaseSpent();
}

// Nobody repeats a lane's last words once we are gone, and the peer's Close may need them. Its
// engine acknowledges them only when its application polls, but its sentry does so at once.
void Hub::SayFarewell() {
  const core::Instant deadline = Now() + ib::kLongestFarewell;
  queue_->cq().GatherAll();
  Poll(Now());
  for (UdLane& lane : lanes_) {
    if (!lane.relaying()) lane.RelayLastPackets({});
  }
  const auto waits = [this] {
    for (const UdLane& lane : lanes_) {
      if (lane.relaying()) return true;
    }
    return !queue_->settled();
  };
  while (waits() && Now() < deadline) {
    if (!Poll(Now())) pause_(std::chrono::microseconds(100));
  }
}

UdLane& Hub::AddLane(const ib::Destination& peer) {
  UdLane& lane = *new UdLane(*this, peer);
  lanes_.PushBack(lane);
  return lane;
}

core::LanePtr Hub::Dial(const ib::Destination& callee) {
  UdLane& lane = AddLane(callee);
  lane.Locate();
  return core::LanePtr(&lane);
}

UdLane* Hub::Find(Incarnation id) const {
  const auto found = commons_.connections.find(id);
  return found == commons_.connections.end() ? nullptr : static_cast<UdLane*>(found->second);
}

void Hub::Transmit(const ib::Path& path, std::uint32_t qp, const Packet& packet) {
  const MutableBytes out = queue_->Add(path, qp, Header::kBytes + packet.payload.size(),
                                       static_cast<std::uint64_t>(packet.header.from));
  packet.header.Encode(out.data());
  std::ranges::copy(packet.payload, out.begin() + Header::kBytes);
}

bool Hub::Poll(core::Instant now) {
  ++packet_lanes_.round;
  bool progressed = sentry_->has_news();
  if (progressed) TakeNews(now);
  queue_->cq().Gather();
  progressed |= TakeCompletions(now);
  progressed |= ServiceDue();
  adapter_->AfterPoll(progressed);
  return progressed;
}

bool Hub::TakeCompletions(core::Instant now) {
  return queue_->Dispatch([this, now](const auto& arrival) { OnArrival(arrival, now); },
                          [this](const auto& fault) { OnFault(fault); });
}

void Hub::OnArrival(const ib::DatagramQueue::Arrival& arrival, core::Instant now) {
  // With no way back yet, a stranger gets no answer this time, and so no refusal either.
  ib::Path way_back;
  bool called = false;
  const auto on_call = [&](const Call& call) -> Connection* {
    const ib::DatagramAddress source = queue_->SourceOf(arrival);
    called = true;
    way_back = sentry_->PathTo(source.port);
    if (way_back == nullptr || !services_.IsOpen(call.service)) return nullptr;
    UdLane& lane = AddLane({{source.port, call.sentry_qp}, call.service});
    lane.SetDoor(way_back, {source.qp, call.packet_bytes});
    return &lane;
  };
  Buffer& buffer = buffers_[arrival.slot];
  buffer.bytes = arrival.bytes;
  const Dispatched outcome = Dispatch(commons_, buffer, now, on_call);
  if (outcome.connection != nullptr) {
    static_cast<UdLane*>(outcome.connection)->OnDispatched();
  } else if (outcome.reset && queue_->room() != 0 && now >= resets_muted_until_) {
    const ib::DatagramAddress source = queue_->SourceOf(arrival);
    if (!called) way_back = sentry_->PathTo(source.port);
    if (way_back != nullptr) {
      Transmit(way_back, source.qp, {*outcome.reset});
      queue_->Signal();
      queue_->Post();
    }
  }
  ReleaseSpent();
}

void Hub::OnFault(const ib::DatagramQueue::Fault& fault) {
  UdLane* lane = Find(Incarnation{fault.sender});
  runtime_.log(
      LogLevel::kWarning, "op=device restarts the UD queue pair of %s: %s", port().name(),
      ib::WorkFailure(lane != nullptr ? "a send to " + lane->peer_name() : "its work", fault.status)
          .message());
  if (lane != nullptr) return lane->OnSendFault(fault.status);
  // It was a reset, which only tells a peer early what its sentry will learn.
  if (fault.sender != 0) resets_muted_until_ = Now() + (runtime_.settings.peer_timeout / 4);
}

void Hub::TakeNews(core::Instant now) {
  std::vector<Sentry::News> all = sentry_->TakeNews();
  // What a peer sent before it was lost comes first.
  queue_->cq().GatherAll();
  TakeCompletions(now);
  for (Sentry::News& news : all) {
    if (news.kind == Sentry::News::Kind::kPacket) {
      OnRelayed(news.packet, now);
    } else if (UdLane* lane = Find(news.connection)) {
      lane->OnNews(news);
    }
  }
}

void Hub::OnRelayed(Bytes packet, core::Instant now) {
  constexpr std::size_t kHeadroom = ib::DatagramQueue::kRouteHeaderBytes;
  std::vector<std::byte> copy(kHeadroom + packet.size());
  Buffer& buffer = *new Buffer;
  buffer.copy = std::move(copy);
  buffer.bytes = std::span(buffer.copy).subspan(kHeadroom);
  std::ranges::copy(packet, buffer.bytes.begin());
  const Dispatched outcome =
      Dispatch(commons_, buffer, now, [](const Call&) -> Connection* { return nullptr; });
  if (outcome.connection != nullptr) static_cast<UdLane*>(outcome.connection)->OnDispatched();
  ReleaseSpent();
}

void Hub::ReleaseSpent() {
  while (const auto* buffer = static_cast<Buffer*>(commons_.spent.PopFront())) {
    if (buffer->copy.empty()) [[likely]] {
      queue_->Release(static_cast<std::uint32_t>(buffer - buffers_.data()));
    } else {
      delete buffer;
    }
  }
}

bool Hub::ServiceDue() {
  if (due_.empty() && queued_.empty()) return false;
  bool progressed = false;
  servicing_ = true;
  // One that runs out of room again goes to the back, so that all get their turn.
  while (!queued_.empty() && queue_->room() != 0) progressed |= Service(*queued_.PopFront());
  // Lanes that schedule themselves again wait for the next round.
  core::IntrusiveList<UdLane, Due> round(std::move(due_));
  while (UdLane* lane = round.PopFront()) progressed |= Service(*lane);
  servicing_ = false;
  queue_->Post();
  ReleaseSpent();
  return progressed;
}

bool Hub::Service(UdLane& lane) {
  const bool progressed = lane.Service();
  if (lane.dead()) {
    sentry_->Forget(lane.id());
    delete &lane;
  }
  return progressed;
}

bool Hub::Arm() {
  return due_.empty() && (queued_.empty() || queue_->room() == 0) && !sentry_->has_news() &&
         queue_->cq().Arm();
}

void Hub::OnDeviceFailed(const Status& cause) {
  for (UdLane& lane : lanes_) lane.Break(cause);
  sentry_->Stop();
}

void Hub::OnHalt() noexcept { OnDeviceFailed(adapter_->status()); }

}  // namespace towline::ud
