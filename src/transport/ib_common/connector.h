#pragma once

#include <map>
#include <vector>

#include "core/base/hash_table.h"
#include "core/base/intrusive_list.h"
#include "transport/ib_common/control_thread.h"

namespace towline::ib {

class Adapter;
class Lane;
class Transport;

// What the control thread knows of a lane.
struct Connection {
  Transport* transport = nullptr;
  ConnectionId id = 0;
  Terms terms;  // Ours.
  Peer peer;
};

// The part of a transport that runs on the control thread. UD needs nothing beyond these defaults.
class TransportControl {
 public:
  // Hands a lane, on the worker's thread, what was made for it here.
  using Handover = absl::AnyInvocable<void(Lane&)>;

  virtual ~TransportControl() = default;

  // Whether callers should go elsewhere, if they can.
  virtual bool IsFull() const { return false; }
  // Before our terms are sent. It may add to them.
  virtual Status Prepare(Connection& /*connection*/) { return {}; }
  // Once the peer's terms are known. A failure refuses the connection.
  virtual Result<Handover> Establish(Connection& /*connection*/) { return Handover(); }
  // For the types of request that the Connector does not know. The sender has been checked.
  virtual SetupChannel::Answer OnRequest(Connection& /*connection*/, RequestType /*type*/,
                                         const SetupChannel::Request& /*request*/) {
    return SetupChannel::Unknown();
  }
  virtual void OnForget(ConnectionId /*id*/) {}
  // As ControlThread::Handler's.
  virtual core::Instant OnStep() { return core::kNever; }
};

// Opens, watches and closes the connections of RC, UD and DC alike, on the control thread. Each
// step is one request to the peer's Connector, and its reply:
//
//   kConnect      Both sides learn the other's id and terms. The caller sends the first data.
//   kKeepalive    Every quarter of the peer timeout: do you still know this connection? It names
//                 our queue pair for datagrams, which may have been replaced.
//   kDisconnect   The end of our stream, with its last bytes. They need no credit, and no further
//                 Progress of ours.
//   kReset        Sent once, with no reply, so that the peer need not wait for its next keepalive.
//                 It says whether the whole worker is leaving, so that dialling again is in vain.
//
// An outage may begin just as we ask, so the rest between two keepalives never counts as silence.
// A peer is silent only once one request has gone unanswered for the whole peer timeout (G6).
class Connector final : private ControlThread::Handler {
 public:
  // The most bytes of a stream that kDisconnect carries.
  static constexpr std::size_t kMaxTail = SetupChannel::kMaxBody - 17;

  static ConnectionId DrawId();
  static Status Forgotten();

  explicit Connector(Adapter& adapter);

  ControlThread& thread() { return thread_; }

  // The worker's commands. Their outcomes reach the lane as events.
  void Serve(Transport& transport);
  void Connect(Transport& transport, ConnectionId id, const Destination& to, Divertible divertible);
  // Asks now, and reports an answer too.
  void CheckPeer(ConnectionId id);
  // `tail` starts at that offset of the stream, and ends it.
  void Disconnect(ConnectionId id, std::uint64_t offset, std::vector<std::byte> tail);
  void Forget(ConnectionId id);
  // Once the thread has stopped: tells the peers of all connections that are left.
  void ResetAll();

  // For the control thread. The connection must not have been forgotten.
  Connection& Get(ConnectionId id) { return records_.at(id); }

 private:
  struct Record : Connection, core::ListLink<Record> {
    core::Instant due{};            // Of its next keepalive, while it is in resting_.
    SetupChannel::Id exchange = 0;  // Our request that has no outcome yet.
    SetupChannel::Body disconnect;  // Sent in place of a keepalive until it is answered.
    bool accepted = false;
    bool reports_answer = false;
    // Each is reported once, so that a peer cannot fill the queue of a worker that computes.
    bool heard_disconnect = false;
    bool heard_reset = false;
  };

  SetupChannel::Answer OnRequest(const SetupChannel::Request& request) override;
  core::Instant OnStep() override;
  void OnOutOfMemory() noexcept override;

  Record& Add(Transport& transport, ConnectionId id, const Peer& peer);
  void SendReset(const Record& record, bool leaving);
  void Erase(Record& record);
  Status OnConnected(Record& record, const SetupChannel::Outcome& outcome);
  SetupChannel::Answer OnConnect(const SetupChannel::Request& request, core::WireReader in);
  Status Establish(Record& record, ConnectionId peer, core::WireReader& terms,
                   std::optional<Service> service);
  void Rest(Record& record);
  void AskPeer(Record& record);
  static void OnKeepalive(Record& record, std::uint32_t datagram_qp);
  void OnAnswer(Record& record, const Status& answer);

  Adapter& adapter_;
  std::vector<Transport*> transports_;
  std::map<ConnectionId, Record> records_;
  core::FlatMap<ConnectionId, Record*> by_caller_;  // Those that we accepted.
  core::IntrusiveList<Record, Record> resting_;     // All rest equally long, so it is in order.
  ControlThread thread_;
};

}  // namespace towline::ib
