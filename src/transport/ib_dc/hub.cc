#include "transport/ib_dc/hub.h"

#include <chrono>
#include <map>

#include "core/base/random.h"
#include "transport/ib_dc/mlx5/mlx5_back_end.h"
#include "transport/ib_dc/rc/rc_back_end.h"

namespace towline::dc {
namespace {

// Notes wait for a round without packets, but no longer than this.
constexpr std::uint64_t kRoundsBetweenNotes = 8;

}  // namespace

Result<std::unique_ptr<Hub>> Hub::Create(core::Runtime& runtime, core::EventLoop& loop,
                                         const ib::Threading& threading) {
  auto hub = std::make_unique<Hub>(runtime, threading);
  if (Status status = hub->Open(loop, threading); !status.ok()) return status;
  const ib::Port& port = hub->resources_.device->port();
  runtime.log(LogLevel::kInfo, "op=start uses %s for dc, at %s (GID index %d), %s", port.name(),
              port.address.ToString(), port.gid_index, hub->variant_);
  return hub;
}

Hub::Hub(core::Runtime& runtime, const ib::Threading& threading)
    : runtime_(runtime), pause_(threading.pause) {}

Status Hub::Open(core::EventLoop& loop, const ib::Threading& threading) {
  auto adapter = ib::Adapter::Share(runtime_, loop, *this);
  if (!adapter.ok()) return adapter.status();
  adapter_ = *std::move(adapter);
  if (const Status fit = CheckMlx5(adapter_->device()); !fit.ok() && !MayUseRcPools()) return fit;
  Status status = resources_.Open(runtime_.settings, loop, *adapter_);
  if (!status.ok()) return status;
  connector_.emplace(runtime_, loop, *adapter_, services_, threading.launch);
  if (status = ChooseBackEnd(threading); !status.ok()) return status;
  max_inline_ = back_end_->traits().max_inline;
  pool_.emplace(resources_, *back_end_);
  return connector_->Start(back_end_->traits(), resources_.notes->address().qp, threading);
}

// Among many peers UD is faster than they are, so automatic choice does not fall back on them.
bool Hub::MayUseRcPools() const {
  const core::Settings& settings = runtime_.settings;
  return settings.dc_back_end == DcBackEnd::kRc ||
         (settings.dc_back_end == DcBackEnd::kAuto && !settings.transports.empty());
}

Status Hub::ChooseBackEnd(const ib::Threading& threading) {
  variant_ = "with the rc back end";
  if (runtime_.settings.dc_back_end != DcBackEnd::kRc) {
    Result<std::unique_ptr<BackEnd>> hardware = OpenMlx5(runtime_, resources_, threading);
    if (hardware.ok()) {
      back_end_ = *std::move(hardware);
      variant_ = "with the mlx5 back end";
      return {};
    }
    if (!MayUseRcPools()) return hardware.status();
    variant_ += core::Formatted(" (%s)", hardware.status().message());
  }
  Result<std::unique_ptr<BackEnd>> pools = OpenRcPools(runtime_.settings, resources_, *connector_);
  const Status status = pools.status();
  back_end_ = *std::move(pools);
  return status;
}

Hub::~Hub() {
  if (!lanes_.empty() && !adapter_->halted()) adapter_->Attempt([this] { SayFarewell(); });
  if (connector_) connector_->agent().Stop();
  if (pool_) pool_->Halt();
  lanes_.clear();
}

// Nobody repeats a lane's last words once we are gone. They need only the peer's device and agent,
// unless they are long and have no credit.
void Hub::SayFarewell() {
  for (const auto deadline = runtime_.clock->Now() + ib::kLongestFarewell;
       !lanes_.empty() && runtime_.clock->Now() < deadline;) {
    runtime_.timers.Fire(runtime_.clock->Now());  // They make up for lost notes.
    if (!Poll(runtime_.clock->Now())) pause_(std::chrono::microseconds(100));
  }
}

core::LanePtr Hub::Dial(const ib::Destination& callee) {
  // Neither it nor its complement is 0.
  DcLane& lane = AddLane((core::DrawRandom() | 1) & ~ConnectionId{2}, callee.setup);
  const Status reach = resources_.device->port().CheckReach(callee.setup.port);
  reach.ok() ? connector_->Call(lane.id(), callee) : lane.OnPeerGone(reach);
  return core::LanePtr(&lane);
}

DcLane& Hub::AddLane(ConnectionId id, const ib::DatagramAddress& agent) {
  return *(lanes_[id] = std::make_unique<DcLane>(*this, id, agent));
}

DcLane* Hub::Find(ConnectionId id) const {
  const auto found = lanes_.find(id);
  return found == lanes_.end() ? nullptr : found->second.get();
}

void Hub::ShutOut(ConnectionId id) {
  if (BackEnd::Attaching* attaching = back_end_->attaching()) attaching->ShutOut(id);
}

bool Hub::AdmitNote(DcLane& lane) {
  if (resources_.notes->room() != 0) return true;
  if (!with_notes_.Linked(lane)) with_notes_.PushBack(lane);
  return false;
}

void Hub::SendNote(const Peer& peer, const Note& note) const {
  ib::DatagramQueue& notes = *resources_.notes;
  note.Encode(notes.Add(peer.path, peer.terms.notes_qp, Note::kBytes, 0).data());
  notes.Post();
}

bool Hub::Poll(core::Instant now) {
  ++packet_lanes_.round;
  bool progressed = TakeNews();
  resources_.completions->Locked(std::mem_fn(&ib::CompletionQueue::Gather));
  const bool busy = TakeCompletions();
  if (!busy || packet_lanes_.round % kRoundsBetweenNotes == 0) progressed |= TakeNotes(now);
  progressed |= ServiceDue() || busy;
  adapter_->AfterPoll(progressed);
  return progressed;
}

bool Hub::TakeCompletions() {
  ib::CompletionQueue& cq = resources_.completions->queue();
  if (cq.backlog().empty()) return false;
  do {
    const ibv_wc completion = cq.Pop();
    (completion.wr_id & ib::ReceiveQueue::kIdBit) != 0 ? OnReceive(completion)
                                                       : pool_->OnCompletion(completion);
  } while (!cq.backlog().empty());
  if (!short_of_slots_.empty()) OnSlotsFreed();
  return true;
}

// A failed one cannot be traced to a lane, but its sender learns of it.
void Hub::OnReceive(const ibv_wc& completion) {
  // A write with immediate data takes a receive too, but its length is not of our buffer.
  const bool is_packet = completion.status == IBV_WC_SUCCESS && completion.opcode == IBV_WC_RECV &&
                         completion.byte_len > PacketHeader::kBytes;
  const MutableBytes packet = is_packet ? resources_.receives->DataOf(completion) : MutableBytes();
  const PacketHeader header = is_packet ? PacketHeader::Decode(packet.data()) : PacketHeader();
  DcLane* lane = Find(header.to);
  if (lane != nullptr && !lane->calling()) [[likely]] {
    lane->OnPacket(header, packet.subspan(PacketHeader::kBytes));
  } else {
    ++runtime_.packets.dropped;
  }
  resources_.receives->Release(completion.wr_id);
}

bool Hub::TakeNotes(core::Instant now) {
  ib::DatagramQueue& notes = *resources_.notes;
  notes.cq().GatherAll();
  const core::Instant earliest = std::exchange(notes_read_at_, now);
  if (notes.cq().backlog().empty()) return false;
  TakeNews();  // The first note of a connection can be quicker than our last look at it.
  const auto on_arrival = [&](const ib::DatagramQueue::Arrival& arrival) {
    const std::optional<Note> note = Note::Decode(arrival.bytes);
    notes.Release(arrival.slot);
    if (DcLane* lane = note ? Find(note->to) : nullptr) lane->OnNote(*note, earliest, now);
  };
  return notes.Dispatch(on_arrival, [](const ib::DatagramQueue::Fault&) {});
}

bool Hub::TakeNews() {
  if (connector_->news().empty()) return false;
  std::vector<Event> events = connector_->news().TakeAll();
  // What a peer sent before it was lost comes first, and an initiator's work before its next use.
  resources_.completions->GatherAll();
  TakeCompletions();
  for (Event& event : events) OnEvent(event);
  return true;
}

void Hub::OnEvent(Event& event) {
  using enum Event::Kind;
  DcLane* lane = Find(event.connection);
  if (event.kind == kAttached) return pool_->OnAttached(lane, event.first_work);
  if (event.kind == kCalled) {
    lane = &AddLane(event.connection, event.peer.agent);
    lane->Open(std::move(event.peer));
    return services_.Deliver(event.service, core::LanePtr(lane));
  }
  if (lane == nullptr) return;
  switch (event.kind) {
    case kAnswered: return lane->Open(std::move(event.peer));
    case kCalledAgain: return lane->Reroute(std::move(event.peer.path));
    case kAlive: return lane->OnAlive();
    case kLost: return lane->OnPeerGone(event.cause);
    case kFarewell: return lane->OnFarewell(event.end, event.last_words);
    case kFarewellOver: return lane->OnFarewellOver();
    case kAttached:
    case kCalled: break;
  }
}

bool Hub::ServiceDue() {
  budget_.Serve();
  if (due_.empty() && with_notes_.empty()) return false;
  bool progressed = false;
  while (!with_notes_.empty() && resources_.notes->room() != 0) {
    progressed |= Service(*with_notes_.PopFront());
  }
  // Lanes that schedule themselves again wait for the next round.
  core::IntrusiveList<DcLane, Due> round(std::move(due_));
  while (DcLane* lane = round.PopFront()) progressed |= Service(*lane);
  // Those that have just been lent an initiator are due, and have yet to use it.
  return progressed || !due_.empty();
}

bool Hub::Service(DcLane& lane) {
  const bool progressed = lane.Service();
  if (!lane.dead()) return progressed;
  const ConnectionId id = lane.id();
  lane.DropAll();  // It may need memory, so it is not left to the destructor.
  lanes_.erase(id);
  connector_->Forget(id);  // First, so that the peer cannot attach again in between.
  if (BackEnd::Attaching* attaching = back_end_->attaching()) attaching->Forget(id);
  return true;
}

bool Hub::Arm() {
  return due_.empty() && (with_notes_.empty() || resources_.notes->room() == 0) &&
         !budget_.can_serve() && connector_->news().empty() && resources_.notes->cq().Arm() &&
         resources_.completions->Locked(std::mem_fn(&ib::CompletionQueue::Arm));
}

void Hub::OnLetGo(Bytes memory) {
  if (!pool_) return;
  pool_->ForEachUser([memory](Borrower& user) { static_cast<Outflow&>(user).Release(memory); });
}

void Hub::OnDeviceFailed(const Status& cause) {
  connector_->agent().Stop();
  std::ignore = connector_->news().TakeAll();
  // A hash table's order would differ from run to run.
  std::map<ConnectionId, DcLane*> in_order;
  for (const auto& [id, lane] : lanes_) in_order[id] = lane.get();
  for (const auto& [id, lane] : in_order) lane->OnPeerGone(cause);
}

void Hub::OnHalt() noexcept {
  connector_->agent().Stop();
  std::ignore = connector_->news().TakeAll();
  if (BackEnd::Attaching* attaching = back_end_->attaching()) attaching->ShutOutAll();
  pool_->Halt();
  for (const auto& [id, lane] : lanes_) lane->Halt();
}

}  // namespace towline::dc
