#include "transport/tcp/tcp_lane.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <climits>
#include <new>

#include "core/base/text.h"
#include "transport/sockets/accept_loop.h"
#include "transport/tcp/socket.h"

namespace towline::tcp {
namespace {

constexpr int kReadsPerTurn = 16;

msghdr MessageOf(std::span<const iovec> vectors) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(vectors.data());
  message.msg_iovlen = std::min<std::size_t>(vectors.size(), IOV_MAX);
  return message;
}

// The plain calls spare the kernel a copy of the vectors.
ssize_t SendVectors(int fd, std::span<const iovec> vectors) {
  if (vectors.size() == 1) return send(fd, vectors[0].iov_base, vectors[0].iov_len, MSG_NOSIGNAL);
  const msghdr message = MessageOf(vectors);
  return sendmsg(fd, &message, MSG_NOSIGNAL);
}

ssize_t ReceiveVectors(int fd, std::span<const iovec> vectors) {
  if (vectors.size() == 1) return recv(fd, vectors[0].iov_base, vectors[0].iov_len, 0);
  msghdr message = MessageOf(vectors);
  return recvmsg(fd, &message, 0);
}

Status ConnectFailure(int error) {
  // A reset means that the connection was made, and then dropped.
  const bool lost = error == ECONNRESET || error == EPIPE || error == ETIMEDOUT;
  return {lost ? Code::kPeerLost : Code::kRefused, "cannot connect", error};
}

ssize_t Receive(TlsStream* tls, int socket, const stream::FrameReader::ReadPlan& plan) {
  return tls != nullptr ? tls->Receive(plan.vectors, plan.total)
                        : ReceiveVectors(socket, plan.vectors);
}

struct DetachedSocket final : core::DetachedLane {
  explicit DetachedSocket(const ip::SocketAddress& peer) : peer(peer) {}

  const ip::SocketAddress peer;
  core::UniqueFd socket;
  std::unique_ptr<TlsStream> tls;
};

}  // namespace

Result<core::LanePtr> TcpLane::Dial(LaneSet& lanes, const ip::SocketAddress& peer) {
  Result<core::UniqueFd> socket = sockets::OpenStream(peer.family());
  if (!socket.ok()) return socket.status();
  Tune(socket->get(), peer, lanes.runtime().settings.peer_timeout);
  if (connect(socket->get(), peer.get(), peer.size()) != 0 && errno != EINPROGRESS) {
    const Status failure = ConnectFailure(errno);
    return failure.WithPeer(peer.ToString(), "tcp");
  }
  return Start(lanes, *std::move(socket), peer, Output::kConnecting);
}

Result<core::LanePtr> TcpLane::Adopt(LaneSet& lanes, core::UniqueFd socket,
                                     const ip::SocketAddress& peer) {
  Tune(socket.get(), peer, lanes.runtime().settings.peer_timeout);
  return Start(lanes, std::move(socket), peer, Output::kReady);
}

std::unique_ptr<core::DetachedLane> TcpLane::Detach() {
  if (output_ != Output::kReady || has_unwritten() || !reader().between_frames()) return nullptr;
  auto detached = std::make_unique<DetachedSocket>(peer_);
  watcher_ = {};
  detached->socket = std::move(socket_);
  detached->tls = std::move(tls_);
  return detached;
}

Result<core::LanePtr> TcpLane::Attach(LaneSet& lanes, core::DetachedLane& detached) {
  auto& connection = static_cast<DetachedSocket&>(detached);
  if (connection.tls != nullptr) {
    const Result<TlsContext*> context = lanes.tls();
    if (!context.ok()) return context.status();
    connection.tls->MoveTo(**context);
  }
  Result<core::LanePtr> lane = Adopt(lanes, std::move(connection.socket), connection.peer);
  if (lane.ok()) static_cast<TcpLane&>(**lane).tls_ = std::move(connection.tls);
  return lane;
}

TcpLane::TcpLane(LaneSet& lanes, core::UniqueFd socket, const ip::SocketAddress& peer,
                 Output output)
    : StreamLane(lanes.batching()),
      lanes_(lanes),
      peer_(peer),
      socket_(std::move(socket)),
      liveness_(lanes.runtime().timers, [this] { OnLivenessCheck(); }),
      record_wait_(lanes.runtime().timers, [this] { OnRecordOverdue(); }),
      output_(output) {
  if (const auto egress = lanes.links().EgressTo(peer)) link_ = egress->link;
  lanes.Add(*this);
}

Result<core::LanePtr> TcpLane::Start(LaneSet& lanes, core::UniqueFd socket,
                                     const ip::SocketAddress& peer, Output output) {
  std::unique_ptr<TcpLane> lane(new TcpLane(lanes, std::move(socket), peer, output));
  Result<core::FdWatcher> watcher = core::FdWatcher::Create(
      lanes.loop(), lane->socket_.get(),
      [self = lane.get()](core::FdWatcher::Ready ready) { self->OnReady(ready); });
  if (!watcher.ok()) return watcher.status();
  lane->watcher_ = *std::move(watcher);
  lane->SetOutput(output);
  if (output == Output::kConnecting) lane->WatchLiveness();
  return core::LanePtr(lane.release());
}

// A few offsets meet the slow copy that stream::PreambleSize describes, chunk after chunk. One
// short chunk moves the rest of the message away from them.
std::size_t TcpLane::ChunkBytesAt(const std::byte* source) const {
  constexpr std::size_t kPage = 4096;
  const std::size_t lead =
      (stream::kMaxPreamble - reinterpret_cast<std::uintptr_t>(source)) % kPage;
  return lead != 0 && lead < 32 ? kPage + stream::kMaxPreamble : kBytesPerTurn;
}

bool TcpLane::LeadsTo(const core::Contact& contact) const {
  const std::optional<ip::SocketAddress> other = ip::SocketAddress::FromContact(contact);
  return other && ((other->loopback() && peer_.loopback()) ||
                   std::ranges::equal(other->host_bytes(), peer_.host_bytes()));
}

core::LinkState TcpLane::link_state() const {
  using enum core::LinkState;
  if (link_down_) return kDown;
  return silent_ ? kSilent : kSound;
}

bool TcpLane::AwaitsLink() const {
  return QueryConnection(socket_.get()).state == ConnectionInfo::State::kSending &&
         PeerHasRoom(socket_.get());
}

void TcpLane::Note(bool& reason, bool holds) {
  if (std::exchange(reason, holds) != holds) Schedule();
}

Status TcpLane::Encrypt(const core::Key& key, bool dialled) {
  WriteBatch();
  if (has_unwritten()) return core::HungUp(write_error_);  // A new socket has room.
  const Result<TlsContext*> context = lanes_.tls();
  if (!context.ok()) return context.status();
  Result<std::unique_ptr<TlsStream>> stream =
      TlsStream::Start(**context, socket_.get(), key, dialled);
  tls_ = std::move(*stream);
  awaits_tls_ = dialled;
  return stream.status();
}

bool TcpLane::WriteBatch() {
  bool wrote = false;
  while (output_ == Output::kReady && (has_unwritten() || has_tls_output())) {
    const auto vectors = has_unwritten() ? writer().unwritten() : std::span<const iovec>();
    const ssize_t size = tls_ ? tls_->Send(vectors) : SendVectors(socket_.get(), vectors);
    if (size >= 0) {
      if (size != 0) writer().MarkWritten(static_cast<std::size_t>(size));
      traffic_.sent += static_cast<std::size_t>(size);
      wrote = true;
    } else if (errno == EAGAIN) {
      link_was_full_ = link_was_full_ || PeerHasRoom(socket_.get());
      SetOutput(Output::kBlocked);
    } else if (errno != EINTR) {
      write_error_ = errno;
      SetOutput(Output::kBroken);
    }
  }
  if (wrote && !liveness_.running()) WatchLiveness();
  return wrote;
}

bool TcpLane::Service() {
  if (link_state() != reported_state_) [[unlikely]] {
    Schedule();
    events_->OnLinkState(reported_state_ = link_state());
    return true;
  }
  if (has_tls_output()) WriteBatch();
  const bool progressed = ServiceOutput();
  if (closed()) return true;
  if (output_ == Output::kBroken) {
    // Whatever broke the socket need not make it readable.
    if (!Read() && !closed()) FailRead(0);
    if (!closed()) Schedule();
    return true;
  }
  return progressed;
}

// Or bytes that anybody could have sent would become the start of an encrypted frame.
void TcpLane::RefuseLeftoversInClear() {
  if (closed() || reader().between_frames()) return;
  Fail({Code::kProtocol, "the other side has sent more in clear than its handshake"});
}

bool TcpLane::Read() {
  stream::ReadSpace& space = lanes_.read_space();
  std::size_t total = 0;
  for (int turn = 1;; ++turn) {
    const stream::FrameReader::ReadPlan plan = reader().Plan(space);
    TlsStream* const tls = tls_.get();
    const ssize_t result = Receive(tls, socket_.get(), plan);
    if (result < 0 && (errno == EAGAIN || errno == EINTR)) break;
    if (result <= 0) {
      FailRead(result == 0 ? 0 : errno);
      return true;
    }
    const auto size = static_cast<std::size_t>(result);
    traffic_.received += size;
    Note(silent_, false);
    const Status framed = ReadWith([&] { return reader().OnRead(plan, size, space, events_); });
    if (!framed.ok()) Fail(framed);
    if (tls != tls_.get()) [[unlikely]]
      RefuseLeftoversInClear();
    if (closed()) return true;
    total += size;
    if (tls != nullptr && tls->has_input()) continue;  // No event would tell of it.
    // After a bufferful of small frames the application must get its turn to post receives.
    const bool was_bufferful = size - plan.direct > space.bytes.size() / 2;
    if (size < plan.total || was_bufferful || turn >= kReadsPerTurn || total >= kBytesPerTurn) {
      break;
    }
  }
  if (tls_ != nullptr) WatchRecords();
  if (awaits_tls_ && encrypted()) [[unlikely]] {
    awaits_tls_ = false;
    events_->OnWritable();
    return true;
  }
  if (total != 0) lanes_.MarkHot(*this);
  return total != 0;
}

void TcpLane::WatchRecords() {
  if (tls_->TakeHeadway()) record_wait_.Stop();
  if (tls_->awaits_end_of_record() && !record_wait_.running()) {
    record_wait_.Start(lanes_.runtime().settings.peer_timeout / 4);
  }
  if (has_tls_output()) Schedule();
}

// The lane does not fail yet, for the peer may only be computing with a full socket.
void TcpLane::OnRecordOverdue() {
  tls_->AskForPadding();
  Schedule();
}

void TcpLane::OnReady(core::FdWatcher::Ready ready) {
  if (output_ == Output::kConnecting) return OnConnectOutcome();
  if (ready.writable && output_ == Output::kBlocked) {
    SetOutput(Output::kReady);
    Schedule();
  }
  if (ready.readable && (!in_handshake_ || lanes_.TakeHandshakeTurn(*this, tls_ != nullptr)))
    Read();
}

void TcpLane::OnConnectOutcome() {
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  if (error != 0) return Fail(ConnectFailure(error));
  liveness_.Stop();
  SetOutput(Output::kReady);
  events_->OnWritable();
}

void TcpLane::WatchLiveness() {
  const core::Runtime& runtime = lanes_.runtime();
  const core::Instant now = runtime.clock->Now();
  monitor_.Start(QueryConnection(socket_.get()), now);
  next_verdict_ = now + LivenessMonitor::CheckInterval(runtime.settings.peer_timeout);
  liveness_.Start(kStallCheckInterval);
}

void TcpLane::OnLivenessCheck() {
  const Duration timeout = lanes_.runtime().settings.peer_timeout;
  const core::Instant now = lanes_.runtime().clock->Now();
  const ConnectionInfo info = QueryConnection(socket_.get());
  if (info.state != ConnectionInfo::State::kConnecting) Note(silent_, IsStalled(info));
  if (info.state == ConnectionInfo::State::kIdle) return;
  if (now >= next_verdict_) {
    if (monitor_.Check(info, now, timeout) == LivenessMonitor::Finding::kSilent) {
      return Fail({Code::kPeerLost,
                   "no answer within the peer timeout of " + FormatDuration(timeout), ETIMEDOUT});
    }
    next_verdict_ = now + LivenessMonitor::CheckInterval(timeout);
  }
  liveness_.StartAt(std::min(next_verdict_, now + kStallCheckInterval));
}

void TcpLane::SetOutput(Output output) {
  output_ = output;
  watcher_.Watch({.readable = output != Output::kConnecting && input_watched_,
                  .writable = output == Output::kConnecting || output == Output::kBlocked});
}

void TcpLane::WatchInput(bool watched) {
  input_watched_ = watched;
  SetOutput(output_);
}

void TcpLane::FailRead(int error) {
  if (tls_ != nullptr && !tls_->failure().ok()) return Fail(Status(tls_->failure()));
  if (error == 0) error = write_error_;
  // Only a reset that follows the peer's own close gives this. A cut connection gives ECONNRESET.
  if (error == EPIPE) error = 0;
  if (error == EFAULT) {
    return Fail({Code::kInvalidArgument, "a buffer of a pending operation is not mapped", error});
  }
  // The kernel also gives up early, when its own queue keeps dropping what it sends again.
  if (error == ETIMEDOUT &&
      QueryConnection(socket_.get()).since_answer < lanes_.runtime().settings.peer_timeout) {
    return Fail({Code::kPeerLost, "the kernel has given up the connection", ECONNABORTED});
  }
  Fail(core::HungUp(error));
}

void TcpLane::Fail(const Status& cause) {
  ReportSent();
  // Every owner closes the lane in this call.
  if (!closed()) events_->OnLaneFailed(cause);
}

void TcpLane::Close() {
  if (output_ == Output::kBlocked) output_ = Output::kReady;
  try {
    WriteBatch();
  } catch (const std::bad_alloc&) {  // NOLINT(*-empty-catch): from TLS. The peer then sees a loss.
  }
  QuiesceAndDrop();
  liveness_.Stop();
  record_wait_.Stop();
  watcher_ = {};
  // A child on its way to exec may hold a copy of the descriptor, and then close would tell nobody.
  shutdown(socket_.get(), SHUT_WR);
  socket_ = {};
  lanes_.DeferDelete(*this);
}

}  // namespace towline::tcp
