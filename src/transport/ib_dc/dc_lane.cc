#include "transport/ib_dc/dc_lane.h"

#include <algorithm>
#include <chrono>

#include "transport/ib_dc/hub.h"

namespace towline::dc {
namespace {

// Asking again makes up for a lost note, and keeps a lease alive.
constexpr Duration kFirstAskInterval = std::chrono::milliseconds(2);
constexpr std::uint8_t kMostAskDoublings = 7;
static_assert(kFirstAskInterval * (1 << kMostAskDoublings) < kLease / 3);

}  // namespace

DcLane::DcLane(Hub& hub, ConnectionId id, const ib::DatagramAddress& agent)
    : PacketLane(hub.packet_lanes()),
      Outflow(hub, id, agent),
      Promise(hub.budget()),
      ask_timer_(hub.runtime().timers, [this] { OnAskTimer(); }) {}

core::Lane::Device DcLane::device() { return {&remote_access(), hub_.resources().memory}; }

void DcLane::Schedule() { hub_.Schedule(*this); }
void DcLane::AwaitSlots() { hub_.AwaitSlots(*this); }

void DcLane::Open(Peer peer) {
  if (stage_ != Stage::kCalling) return;
  stage_ = Stage::kOpen;
  peer_ = std::move(peer);
  Offer();
  Schedule();
  // Only a lane that was dialled has an owner yet.
  genuine_ = events_ != nullptr;
  if (genuine_) events_->OnWritable();
}

MutableBytes DcLane::AddPacket(std::size_t least, std::size_t most) {
  if (least > packet_capacity() || broken_ || !allowance_.Available(*hub_.runtime().clock))
    return {};
  const MutableBytes packet =
      Outflow::AddPacket(PacketHeader::kBytes + std::min(most, packet_capacity()));
  if (packet.empty()) {
    PostAdded();  // Our caller may not commit.
    return {};
  }
  PacketHeader{~id(), allowance_.Spend(), Piggyback()}.Encode(packet.data());
  asks_ = 0;
  return packet.subspan(PacketHeader::kBytes);
}

void DcLane::Commit() {
  PostAdded();
  if (has_unwritten() && asks_ == 0) [[unlikely]] {
    AskForCredit();
  }
}

void DcLane::AskForCredit() {
  const bool dry = !allowance_.Available(*hub_.runtime().clock);
  if (!up() || (!dry && !allowance_.leased())) {
    asks_ = 0;
    return;
  }
  // The first time, credit may be on its way unasked.
  owes_want_ = asks_ != 0 || (dry && !allowance_.full_window());
  ask_timer_.Start(kFirstAskInterval * (1 << std::min(asks_, kMostAskDoublings)));
  if (asks_ <= kMostAskDoublings) ++asks_;
  SendNotes();
}

void DcLane::OnAskTimer() {
  if (has_unwritten()) return AskForCredit();
  asks_ = 0;
}

void DcLane::SendNotes() {
  if (owes_want_) {
    const auto backlog = std::min<std::size_t>(
        (unwritten_bytes() + packet_capacity() - 1) / packet_capacity(), kMaxWindow);
    owes_want_ = !SendNote({.limit = allowance_.next() + static_cast<PacketNumber>(backlog),
                            .kind = Note::Kind::kWant});
  }
  if (owes_note() && hub_.AdmitNote(*this)) SendNote(TakeNote());
}

bool DcLane::SendNote(Note note) {
  if (!hub_.AdmitNote(*this)) return false;
  note.to = ~id();
  hub_.SendNote(peer_, note);
  return true;
}

void DcLane::OnNote(const Note& note, core::Instant earliest, core::Instant now) {
  switch (note.kind) {
    case Note::Kind::kWant: OnWant(note.limit); break;
    case Note::Kind::kRecalled: OnRecalled(note.serial); break;
    case Note::Kind::kGrant: allowance_.OnGrant(note, earliest, now); break;
    case Note::Kind::kRecall:
      allowance_.OnGrant(note, earliest, now);
      if (up()) SendNote({.serial = note.serial, .kind = Note::Kind::kRecalled});
      break;
  }
  Schedule();
}

void DcLane::OnPacket(const PacketHeader& header, MutableBytes data) {
  if (header.number != expected()) [[unlikely]] {
    ++hub_.runtime().packets.dropped;
    if (core::Distance(expected(), header.number) > 0) {
      Fail({Code::kProtocol, "the peer has skipped a packet"});
    }
    return;
  }
  Promise::OnPacket();
  genuine_ = true;
  allowance_.OnPiggyback(header.limit);
  if (has_output() || owes_note()) Schedule();
  Take(data);
  if (farewell_) HearFarewell();
}

void DcLane::Take(MutableBytes data) {
  if (closed() || failure_.code() == Code::kProtocol) return;
  if (const Status read = Read(data); !read.ok()) Fail(read);
}

void DcLane::OnFarewell(PacketNumber end, Bytes last_words) {
  farewell_ = std::make_unique<Farewell>(
      Farewell{end, std::vector<std::byte>(stream::kMaxPreamble + last_words.size())});
  std::ranges::copy(last_words, farewell_->last_words.begin() + stream::kMaxPreamble);
  HearFarewell();
}

void DcLane::HearFarewell() {
  if (!closed() && core::Distance(expected(), farewell_->end) > 0) return;
  const std::unique_ptr<Farewell> farewell = std::move(farewell_);
  const MutableBytes last_words = std::span(farewell->last_words).subspan(stream::kMaxPreamble);
  // Whatever they make us say, the peer has stopped listening.
  const bool was_up = std::exchange(stage_, Stage::kOver) == Stage::kOpen;
  // A call and its farewell may both be old datagrams, so it takes a packet to make a caller heard.
  if (was_up && genuine_ && !last_words.empty() && farewell->end == expected()) Take(last_words);
  OnPeerGone(core::HungUp());
}

void DcLane::Fail(const Status& cause) {
  if (failure_.ok()) failure_ = cause;
  Schedule();
}

void DcLane::OnBroken(const Status& cause) {
  broken_ = true;
  Fail(cause);
}

void DcLane::OnPeerGone(const Status& cause) {
  stage_ = Stage::kOver;
  OnBroken(cause);
}

void DcLane::OnFarewellOver() {
  stage_ = Stage::kOver;
  Schedule();
}

bool DcLane::Service() {
  bool progressed = false;
  if (!closed() && failure_.ok() && up()) [[likely]] {
    Resume();
    progressed = closed() || ServiceOutput(TakeWaitForRoom());
  } else if (!closed() && !failure_.ok()) {
    ReportSent();
    // Every owner closes the lane in this call.
    if (!closed()) events_->OnLaneFailed(hub_.adapter().Explain(failure_));
    progressed = true;
  }
  if (closed()) Linger();
  if (up()) SendNotes();
  Settle();
  return progressed;
}

void DcLane::Halt() {
  OnPeerGone(hub_.adapter().status());
  ask_timer_.Stop();
  HaltOutflow();
}

void DcLane::Close() {
  ib::Adapter& adapter = hub_.adapter();
  if (!adapter.halted() && adapter.Attempt([this] { StartLingering(); })) return;
  QuiesceAndDrop();
  Halt();
}

void DcLane::StartLingering() {
  Quiesce();
  DropRdma();
  hub_.ShutOut(id());
  if (stage_ == Stage::kCalling) stage_ = Stage::kOver;
  Linger();
  Schedule();
}

void DcLane::Linger() {
  if (broken_) {
    if (up()) SayFarewell(allowance_.next() - static_cast<PacketNumber>(unconfirmed_packets()), {});
    DropAll();
    return DropOutput();
  }
  Resume();
  if (up() && unwritten_bytes() > Connector::kMaxLastWords) WriteBatch();
  if (up() && unwritten_bytes() <= Connector::kMaxLastWords) {
    SayFarewell(allowance_.next(), TakeUnwritten());
  }
}

void DcLane::SayFarewell(PacketNumber end, Bytes last_words) {
  stage_ = Stage::kSayingFarewell;
  hub_.connector().SayFarewell(id(), end, last_words);
  DropOutput();
}

}  // namespace towline::dc
