#include "simulation/process.h"

#include <algorithm>
#include <cstring>

#include "support/checks.h"

namespace towline::simulation {
namespace {

using namespace std::chrono_literals;  // NOLINT(*-using-namespace)

std::string ListenerOf(Node node) { return absl::StrFormat("memory:%d", 60000 + node); }

// In the order of the table in Act.
std::vector<unsigned> ActionWeights(const Scenario& scenario) {
  const unsigned rude = scenario.gentle ? 0 : 1;
  return {200, 4, 160, 30, 80, 20, 30, 20, 40, 8, 6 * rude, rude, 4, 3, 40, 40, 30, 20, 4, 10, 10};
}

}  // namespace

Process::Process(World& world, Ledger& ledger, Board& board, Node node)
    : world_(world),
      ledger_(ledger),
      board_(board),
      node_(node),
      actions_(world.random(), ActionWeights(world.scenario())) {}

bool Process::Start() {
  worker_ = *world_.MakeWorker(node_);
  const Result<Address> address = worker_.Advertise();
  listener_ = *worker_.Listen(ListenerOf(node_), [this](ConnectionRequest request) {
    CalledBack([&] {
      callers_.push_back(std::move(request));
      if (!random().OneIn(4)) Answer();
    });
  });
  if (!address.ok() || !listener_) {
    worker_ = {};
    return false;
  }
  board_.workers[worker_.id()] = {node_, *address};
  board_.latest[node_] = worker_.id();
  ledger_.costs().Restarted(node_);
  // Without this handler, it sees only the endpoints that it asks for.
  if (!random().OneIn(4)) {
    worker_.OnEndpoint([this](Endpoint endpoint) {
      CalledBack([&] {
        const WorkerId peer = endpoint.peer();
        Keep(std::move(endpoint), {.peer = board_.workers.at(peer).node, .peer_worker = peer});
      });
    });
  }
  for (HandlerId id = 0; id < kHandlers; ++id) SetHandler(id, !random().OneIn(4));
  Expose();
  return true;
}

void Process::Exit() {
  if (!running()) return;
  for (Node peer = 0; peer < world_.nodes(); ++peer) ledger_.Aborted(node_, peer);
  for (HandlerId id = 0; id < kHandlers; ++id) ledger_.SetHandler(node_, id, false);
  for (const Peer& peer : peers_) peer.link->has_handle = false;
  worker_ = {};
  for (const Pending& pending : pending_) {
    EXPECT_TRUE(pending.request.done()) << "G1: it outlives its worker";
    ledger_.Dropped(*pending.operation);
  }
  for (const Held& held : held_) ledger_.Dropped(*held.receive);
  for (const Exposed& exposed : regions_) Ledger::Revoked(*exposed.area);
  for (const Claiming& claim : claims_) ledger_.Dropped(*claim.receive);
  pending_.clear();
  claims_.clear();
  held_.clear();
  peers_.clear();
  callers_.clear();
  listener_ = {};
}

void Process::Act() {
  static constexpr std::array kActions{
      &Process::Send,         &Process::SendMany, &Process::Receive, &Process::ClaimOne,
      &Process::PlaceOne,     &Process::Connect,  &Process::Answer,  &Process::FlushOne,
      &Process::InterruptOne, &Process::CloseOne, &Process::Abort,   &Process::ShutDown,
      &Process::Expose,       &Process::Revoke,   &Process::Put,     &Process::Get,
      &Process::Atomic,       &Process::Await,    &Process::Discard, &Process::ToggleHandler,
      &Process::GiveUpPut};
  if (peers_.empty()) Connect();
  (this->*kActions.at(actions_.Roll(random())))();
}

bool Process::Progress() {
  const Duration before = world_.now();
  const std::size_t older = ledger_.operations().size();
  world_.Enter(node_);
  in_progress_ = true;
  const bool progressed = worker_.Progress();
  in_progress_ = false;
  std::size_t handles = held_.size() + claims_.size();
  for (const Pending& pending : pending_) {
    const Operation& operation = *pending.operation;
    handles += operation.claimed ? 1 : 0;
    // A close does not count the time between two calls of Progress that lie far apart.
    if (operation.kind == Operation::Kind::kClose) continue;
    if (operation.deadline >= before || operation.number >= older) continue;
    EXPECT_TRUE(pending.request.done()) << "G6: #" << operation.number << " is past its deadline";
  }
  Reap();
  ledger_.costs().Check(node_, worker_.counters(), handles);
  Repost();
  return progressed;
}

void Process::CalledBack(const std::function<void()>& body) {
  EXPECT_TRUE(in_progress_) << "a callback ran outside Progress";
  EXPECT_FALSE(std::exchange(in_callback_, true)) << "callbacks nest";
  body();
  while (!ending_ && random().OneIn(4)) Act();
  in_callback_ = false;
}

void Process::Track(Operation& operation, Request request, Message message) {
  const auto pending =
      pending_.insert(pending_.end(), {&operation, std::move(request), std::move(message)});
  if (random().OneIn(2)) return;
  pending->has_callback = true;
  const bool before_the_end = operation.link != nullptr && !pending->request.done();
  pending->request.OnComplete([this, pending, before_the_end](const Completion& completion) {
    CalledBack([&] {
      const Operation& done = *pending->operation;
      EXPECT_FALSE(before_the_end && done.link->end)
          << "G5: #" << done.number << " came after the end";
      Complete(*pending, completion);
      pending_.erase(pending);
    });
  });
}

void Process::Complete(Pending& pending, const Completion& completion) {
  Operation& operation = *pending.operation;
  ledger_.Completed(operation, completion);
  if (operation.FailedWith(Code::kCancelled) || operation.FailedWith(Code::kDeadline)) {
    HoldAgain(pending);
  }
  if (!operation.confirms() || !completion.ok()) return;
  for (const Pending& other : pending_) {
    const Operation& earlier = *other.operation;
    if (earlier.link != operation.link || earlier.number >= operation.number ||
        (earlier.kind != Operation::Kind::kSend && earlier.area == nullptr)) {
      continue;
    }
    EXPECT_TRUE(other.request.done())
        << "G4: #" << operation.number << " did not wait for #" << earlier.number;
  }
}

void Process::Reap() {
  ReapClaims();
  pending_.remove_if([this](Pending& pending) {
    if (pending.has_callback || !pending.request.done()) return false;
    Complete(pending, pending.request.Wait());
    return true;
  });
}

void Process::Interrupt(std::list<Pending>::iterator pending) {
  if (pending->request.done()) return;
  Operation& operation = *pending->operation;
  if (operation.kind == Operation::Kind::kClose) {
    if (world_.scenario().gentle) return;
    ledger_.CloseCancelled(node_, operation.link->peer);
  }
  const std::uint64_t how = random().Between(0, 3);
  world_.Note("n%d #%d is interrupted in way %d", node_, operation.number, how);
  if (how == 0) {
    const Duration timeout(random().Skewed(5'000'000'000));
    operation.deadline = world_.now() + timeout;
    pending->request = std::move(pending->request).WithTimeout(timeout);
  } else if (how == 1) {
    operation.cancelled = pending->request.TryCancel();
    EXPECT_EQ(pending->request.done(), operation.cancelled);
  } else if (how == 2 || pending->has_callback) {
    operation.cancelled = true;
    pending->request.Cancel();
    EXPECT_TRUE(pending->request.done()) << "G2: a cancel waits";
  } else {
    pending->request = {};
    operation.dropped_pending = true;
    ledger_.Dropped(operation);
    HoldAgain(*pending);
    pending_.erase(pending);
  }
  Reap();
}

void Process::InterruptOne() {
  if (!pending_.empty()) Interrupt(Pick(pending_));
}

// The flush races with whatever is left of the put.
void Process::GiveUpPut() {
  const std::size_t older = ledger_.operations().size();
  Put();
  if (ledger_.operations().size() == older) return;
  const auto peer = std::ranges::find(peers_, pending_.back().operation->link, &Peer::link);
  Interrupt(std::prev(pending_.end()));
  Flush(*peer);
}

// Mostly one that is open.
Process::Peer* Process::AnyPeer() {
  if (peers_.empty()) return nullptr;
  auto peer = Pick(peers_);
  for (int i = 0; i < 4 && !peer->endpoint.status().ok(); ++i) peer = Pick(peers_);
  if (!peer->endpoint.status().ok() && random().OneIn(3)) Connect();
  return &*peer;
}

Process::Peer& Process::Keep(Endpoint endpoint, Link link) {
  const EndpointId id = endpoint.id();
  const auto known = std::ranges::find(peers_, id, [](const Peer& each) { return each.link->id; });
  if (known != peers_.end()) return *known;
  link.owner = node_;
  link.worker = worker_.id();
  link.id = id;
  Link& opened = ledger_.Open(std::move(link));
  endpoint.OnEnd([this, &opened](const Status& status) {
    CalledBack([&] {
      ledger_.Ended(opened, status);
      for (const Pending& pending : pending_) {
        EXPECT_TRUE(pending.operation->link != &opened || pending.request.done())
            << "G5: #" << pending.operation->number << " outlives its endpoint";
      }
    });
  });
  return peers_.emplace_back(Peer{&opened, std::move(endpoint)});
}

Process::Peer* Process::ConnectTo(Node peer) {
  if (!board_.latest.contains(peer)) return nullptr;
  const Address& address = board_.workers.at(board_.latest.at(peer)).address;
  ConnectOptions options{.timeout = kForever};
  if (!world_.scenario().gentle && !ending_ && random().OneIn(8)) {
    options.timeout = Duration(1 + random().Skewed(30'000'000'000));
    ledger_.Disturbed(node_, peer);
  }
  world_.Enter(node_);
  Link link{.peer = peer, .dialed = true};
  if (!random().OneIn(3)) link.peer_worker = board_.latest.at(peer);
  // It tells a listener which link it is about to be.
  const std::size_t index = ledger_.links().size();
  if (!link.by_address()) options.private_data = std::as_bytes(std::span(&index, 1));
  Result<Endpoint> endpoint =
      link.by_address() ? worker_.Connect(random().OneIn(3) ? address.Compact() : address, options)
                        : worker_.Connect(ListenerOf(peer), options);
  return endpoint.ok() ? &Keep(*std::move(endpoint), std::move(link)) : nullptr;
}

void Process::Connect() {
  const bool to_server = world_.scenario().crowd && node_ != 0;
  ConnectTo(to_server ? 0 : random().Between(0, world_.nodes() - 1));
}

void Process::Answer() {
  const auto caller = Pick(callers_);
  if (caller == callers_.end()) return;
  const Node peer = board_.workers.at(caller->peer()).node;
  if (!world_.scenario().gentle && !ending_ && random().OneIn(10)) {
    ledger_.Rejected(peer, node_);
  } else {
    std::size_t index = 0;
    ASSERT_EQ(caller->private_data().size(), sizeof index);
    std::memcpy(&index, caller->private_data().data(), sizeof index);
    ledger_.Accepted(index, *Keep(caller->Accept(), {.peer = peer}).link);
  }
  callers_.erase(caller);
}

void Process::Flush(Peer& peer) {
  Operation& flush = ledger_.Begin({Operation::Kind::kFlush, node_, peer.link});
  const bool last = random().OneIn(12);
  if (last) {
    world_.Note("n%d endpoint %d shuts down sending", node_, peer.link->id);
    ledger_.Closing(*peer.link);
  }
  Track(flush, last ? peer.endpoint.CloseSend() : peer.endpoint.Flush());
}

void Process::FlushOne() {
  if (Peer* peer = AnyPeer()) Flush(*peer);
}

void Process::Close(Peer& peer, std::optional<Duration> timeout) {
  peer.link->closed = true;
  peer.link->refuses = peer.link->refuses || !peer.link->end;
  ledger_.Closing(*peer.link);
  if (timeout) ledger_.Disturbed(node_, peer.link->peer);
  Track(ledger_.Begin({Operation::Kind::kClose, node_, peer.link}),
        peer.endpoint.Close().WithTimeout(timeout.value_or(kForever)));
}

void Process::CloseOne() {
  const bool hasty = !world_.scenario().gentle && random().OneIn(3);
  if (Peer* peer = AnyPeer()) {
    Close(*peer, hasty ? std::optional(Duration(random().Skewed(30'000'000'000))) : std::nullopt);
  }
}

void Process::Abort() {
  const auto peer = Pick(peers_);
  if (peer == peers_.end()) return;
  const bool drop = random().OneIn(2);
  world_.Note("n%d %s endpoint %d", node_, drop ? "drops" : "aborts", peer->link->id);
  if (drop) {
    ledger_.Disturbed(node_, peer->link->peer);
    peer->link->has_handle = false;
    peers_.erase(peer);
  } else {
    ledger_.Aborted(node_, peer->link->peer);
    peer->endpoint.Abort();
    EXPECT_FALSE(peer->endpoint.status().ok()) << "G4: an abort is immediate";
  }
}

void Process::ShutDown() {
  world_.Note("n%d shuts down", node_);
  shut_down_ = true;
  for (Node peer = 0; peer < world_.nodes(); ++peer) ledger_.Aborted(node_, peer);
  for (const Pending& pending : pending_) pending.operation->shut_down = true;
  worker_.Shutdown();
  for (const Exposed& exposed : regions_) Ledger::Revoked(*exposed.area);
}

void Process::Rest() {
  ending_ = true;
  while (!callers_.empty()) Answer();
  for (auto held = held_.begin(); held != held_.end();) {
    const auto current = held++;
    if (current->receive->match.tag >= kActiveTag) Place(current);
  }
}

bool Process::Drain() {
  constexpr TagMatch kTagged{0, kActiveTag};
  Rest();
  for (HandlerId id = 0; id < kHandlers; ++id) {
    if (!ledger_.HasHandler(node_, id)) SetHandler(id, true);
  }
  ReapClaims();
  while (worker_.Probe(kTagged).ok() && Claim(nullptr, kTagged)) probed_in_vain_ = false;
  // To repeat a probe that has failed earns no more control frames.
  if (!std::exchange(probed_in_vain_, true)) {
    ledger_.costs().Sought(node_, kTagged, /*directed=*/false);
  }
  while (!held_.empty()) PlaceOne();
  Reap();
  return std::ranges::all_of(pending_, [](const Pending& pending) {
    return pending.operation->kind == Operation::Kind::kReceive && !pending.request.done();
  });
}

bool Process::CloseAll() {
  for (Peer& peer : peers_) {
    // Mostly the caller closes first, so that the other side sees a peer's close.
    const Link& link = *peer.link;
    if (!link.closed && (link.dialed || link.end || random().OneIn(16))) Close(peer, std::nullopt);
  }
  return Drain() && worker_.counters().endpoints == 0 &&
         std::ranges::all_of(peers_,
                             [](const Peer& peer) { return peer.link->closed && peer.link->end; });
}

void Process::Greet(Node peer) {
  Peer* fresh = ConnectTo(peer);
  ASSERT_NE(fresh, nullptr) << "a healed network is of no use";
  Operation& flush = ledger_.Begin(
      {.kind = Operation::Kind::kFlush, .owner = node_, .link = fresh->link, .must_succeed = true});
  Track(flush, fresh->endpoint.Flush());
}

void Process::ExpectNothingLeft() {
  for (Claiming& claim : claims_) claim.receive->cancelled = claim.request.TryCancel();
  for (Pending& pending : pending_) {
    pending.operation->cancelled = true;
    EXPECT_TRUE(pending.request.TryCancel()) << "G1: #" << pending.operation->number << " hangs";
  }
  Progress();
  EXPECT_EQ(worker_.counters().pending_operations, 0);
  EXPECT_EQ(worker_.counters().held_bytes, 0) << "G7: credit has leaked";
}

}  // namespace towline::simulation
