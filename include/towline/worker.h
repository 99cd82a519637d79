#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "towline/address.h"
#include "towline/callback.h"
#include "towline/detail/handle.h"
#include "towline/endpoint.h"
#include "towline/listener.h"
#include "towline/message.h"
#include "towline/options.h"
#include "towline/region.h"
#include "towline/request.h"
#include "towline/status.h"
#include "towline/types.h"

namespace towline {

// Owns endpoints and moves their data. One thread at a time uses a worker and the handles that came
// from it, apart from Post and Wake, unless it is WorkerOptions::shared. Then any number do, but as
// with a smart pointer, a handle must not be in use while it is moved, emptied or destroyed.
//
// Callbacks run only inside Progress and the waits, or on a progress thread that is asked to. They
// never nest or overlap, and may call anything. A wait inside one runs no other, so it must not
// wait for what another would do. If one is running on another thread, replacing it or taking it
// back waits for its return, and so does the destruction of its Listener or of the Worker.
//
// The destructor does what Shutdown does, and runs no callback: it destroys those still owed. It
// waits for nobody, except that its last packets over RDMA take a round trip, or a second or two if
// a peer does not take them. Other handles may outlive the worker; their operations fail.
class Worker {
 public:
  Worker() = default;

  // Fails on a bad setting, or a transport that was asked for and cannot work.
  static Result<Worker> Create(const WorkerOptions& options = {});

  explicit operator bool() const { return core_ != nullptr; }

  // Listens on "host:port": a name, an IPv4 address, "[IPv6]", or "*" for every interface. Port 0
  // picks a free one. With "tcp://" or "rc://" in front, only that transport is used. Blocks only
  // to resolve a name. Fails with Code::kInvalidArgument, or Code::kUnavailable if it cannot bind.
  Result<Listener> Listen(std::string_view host_port, Callback<ConnectionRequest> on_request);
  // A listener with no port, for the callers that ConnectionRequest::HandTo passes to it.
  Result<Listener> Listen(Callback<ConnectionRequest> on_request);

  // Starts a new connection to a listener. Blocks only to resolve a name. Fails here for bad input;
  // an unreachable peer fails the endpoint later.
  Result<Endpoint> Connect(std::string_view host_port, const ConnectOptions& options = {});

  // Returns this worker's address. The first call starts accepting whoever presents it, and fails
  // if no transport can.
  Result<Address> Advertise();

  // Returns the endpoint to the worker at `address`, which may be this one, connecting if there is
  // none. Two workers share one such endpoint pair, whoever connects and when. Never blocks.
  // Fails here if the two have no transport in common; an unreachable peer fails the endpoint
  // later.
  Result<Endpoint> Connect(const Address& address, const ConnectOptions& options = {});

  // `handler` is given each endpoint that a peer opens by this worker's address. With no handler,
  // the worker keeps such an endpoint until it ends or Connect asks for it.
  void OnEndpoint(Callback<Endpoint> handler);

  // Another handle to an endpoint, such as a message's source. Code::kStaleHandle once it has
  // ended.
  Result<Endpoint> FindEndpoint(EndpointId id);
  // The same for all that have not ended, as for closing them.
  Result<std::vector<Endpoint>> Endpoints();

  // Receives the oldest matching tagged message from any peer. A longer message fills the buffer
  // and fails with Code::kTruncated. Lists of buffers are copied.
  Request Receive(TagMatch match, MutableBytes buffer = {}, const ReceiveOptions& options = {});
  Request Receive(TagMatch match, std::span<const MutableBytes> buffers,
                  const ReceiveOptions& options = {});
  // For {} as the buffer, which fits both of the above.
  Request Receive(TagMatch match, std::nullptr_t, const ReceiveOptions& options = {}) {
    return Receive(match, MutableBytes(), options);
  }

  // Looks at the message that Receive would take now, or fails with Code::kNoMessage. It makes no
  // progress.
  Result<Envelope> Probe(TagMatch match);

  // Matches as Receive does, but leaves the message unreceived in `message`, so that its buffer can
  // be chosen by its length. `message` is emptied first, and is the library's until the completion.
  Request Claim(TagMatch match, Message& message);
  // Drops the matching tagged messages that have arrived and wait for a receive, and returns how
  // many. A send that still waits for one of them fails with Code::kDeclined.
  std::uint64_t Discard(TagMatch match);

  // `handler` is given the active messages sent to `id`, in order. Messages wait while their id has
  // no handler. An empty callback removes the handler.
  void OnActiveMessage(HandlerId id, Callback<Message> handler);

  // Opens `memory` to the peers that are given its key. It must stay mapped, with the access that
  // the options allow, until the region is revoked. If the RDMA device cannot register it, that is
  // logged, and Progress serves it as it does over TCP. Only AtomicsBy::kNic makes that a failure.
  // It may be a GPU's memory, whose earlier work must have ended before a peer gets the key.
  Result<Region> Register(MutableBytes memory, const RegionOptions& options = {});
  // The same for zeroed, page-aligned memory that the Region owns. Peers on this host map it. Fails
  // with Code::kUnavailable if there is not that much.
  Result<Region> Allocate(std::size_t size, const RegionOptions& options = {});

  // Does a bounded amount of work and runs callbacks, without blocking. Returns whether anything
  // happened.
  bool Progress();

  // Makes progress until something happens or Wake is called: spins briefly, then sleeps. Returns
  // false if `timeout` passed first, or the worker is shut down and has nothing left to do.
  bool Wait(Timeout timeout = kForever);

  // For a foreign event loop. If Arm returns true, fd() becomes readable when there is work, timers
  // included; make no other call before sleeping on it. Otherwise call Progress and try again.
  int fd() const;
  [[nodiscard]] bool Arm();
  // For such a loop, each time that it starts to await an answer: how long to call Progress before
  // Arm, as Wait would. That is the setting `spin`, or zero while other threads need this CPU.
  Duration SpinTime();

  // From any thread, while the Worker exists. Post has Progress run `task`; Wake ends each
  // thread's current or next Worker::Wait or Request::WaitFor.
  void Post(Callback<> task);
  void Wake();

  // Aborts every endpoint, revokes every region, stops listening, and fails all operations, later
  // ones too, with Code::kAborted. Their callbacks run in the next Progress.
  void Shutdown();

  // Whether its peers must prove a secret. If so, SetSecret replaces it for the connections that
  // follow, as WorkerOptions::secret, and open endpoints go on. A failure changes nothing.
  bool has_secret() const;
  Status SetSecret(std::string_view secret);

  WorkerId id() const;
  WorkerCounters counters() const;
  // What it is doing and waiting for: each endpoint with its lane and credit, the oldest pending
  // operations and the oldest unreceived messages. Empty for an empty handle.
  std::string Snapshot(SnapshotFormat format = SnapshotFormat::kText) const;

 private:
  friend core::Handles;

  core::Handle<core::WorkerCore> core_;
};

}  // namespace towline
