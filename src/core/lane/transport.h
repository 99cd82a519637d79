// The contract between the core and a source of lanes.
#pragma once

#include <cerrno>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "core/base/event_loop.h"
#include "core/base/format.h"
#include "core/base/runtime.h"
#include "core/lane/lane.h"
#include "towline/options.h"
#include "towline/status.h"

namespace towline::core {

// One way to reach a worker or a listener.
struct Contact {
  // So that any one contact fits in a compact address.
  static constexpr std::size_t kMaxBytes = 24;

  bool operator==(const Contact&) const = default;

  TransportId transport{};
  bool host_only = false;        // Usable only within one host and network namespace.
  std::vector<std::byte> bytes;  // The transport's own; untrusted when it gets them back.
};

inline Status PastPeerLimit() {
  return {Code::kRefused, "the peer is past its limit of peers", EUSERS};
}

// Accepts lanes until it is destroyed.
class Acceptor {
 public:
  // Called while the worker polls, with a new lane or with why a connection could not become one.
  // It must not destroy the acceptor.
  using Handler = absl::AnyInvocable<void(Result<LanePtr>)>;

  virtual ~Acceptor() = default;

  // None once its device has failed.
  virtual std::vector<Contact> contacts() const = 0;
  // The first contact, as "host:port".
  virtual std::string address() const = 0;
  virtual std::uint16_t port() const = 0;
};

// One per worker, or for RDMA one for each of its ports. It outlives its acceptors and lanes.
class Transport {
 public:
  // How its lanes need to be watched, as of the latest poll.
  struct Activity {
    // Poll reads its busy lanes, so the event loop need not run in every Progress.
    bool bypasses_loop = false;
    bool has_lanes_in_loop = false;  // Which only the event loop can notice.
    bool loop_is_ready = false;
    // Not 0 if Poll has busy lanes to read, and needs no clock. A wait may then spin on this
    // transport alone, with a `now` that is out of date. It is the number of queues that one Poll
    // looks at, each for much less than it costs to read the clock.
    std::uint32_t queues_to_spin_on = 0;
  };

  // Whom it is for, which is all that the choice among transports needs to know.
  enum class Scope : std::uint8_t {
    kAnyPeer,
    kThisHost,
    kManyPeers,  // Slower than one that is listed before it, but a peer costs it next to nothing.
  };

  virtual ~Transport() = default;

  virtual TransportId id() const = 0;
  // As TransportDriver::name.
  virtual std::string_view name() const = 0;
  virtual Scope scope() const { return Scope::kAnyPeer; }
  // The lanes that it may add before new peers should use another transport. Negative beyond that.
  virtual std::ptrdiff_t lanes_below_limit() const { return PTRDIFF_MAX; }
  // Whether it can afford a lane that an endpoint could do without.
  virtual bool can_spare_lane() const { return true; }
  // How it works here, for people, if there is more than one way.
  virtual std::string variant() const { return {}; }
  // Null unless its lanes have a device.
  virtual Registrar* registrar() { return nullptr; }
  // Null if its lanes have no mapped_access, or if it fails. The caller then uses private memory.
  virtual std::unique_ptr<SharedPages> AllocateShared(std::size_t /*size*/) { return nullptr; }

  // Only these two may block, and only to resolve a name. `host_port` has no scheme.
  virtual Result<std::vector<Contact>> Resolve(std::string_view /*host_port*/) {
    return NoScheme();
  }
  virtual Result<std::unique_ptr<Acceptor>> Listen(std::string_view /*host_port*/,
                                                   Acceptor::Handler /*handler*/) {
    return NoScheme();
  }

  // Accepts on the worker's devices, for its address or for callers whom a listener moves here.
  // Fails with ENODEV if the settings leave it none.
  virtual Result<std::unique_ptr<Acceptor>> Advertise(Acceptor::Handler handler) = 0;
  // The same only for lanes that join a session, if that should differ. Otherwise it returns null.
  virtual Result<std::unique_ptr<Acceptor>> AcceptJoins(Acceptor::Handler /*handler*/,
                                                        bool /*same_host*/) {
    return std::unique_ptr<Acceptor>();
  }

  // Of a first port. Whether the worker may use others, and those that have become usable since the
  // last call. Opening one takes milliseconds.
  virtual bool has_other_ports() const { return false; }
  virtual std::vector<std::unique_ptr<Transport>> OpenOtherPorts() { return {}; }
  virtual bool Carries(const Lane& lane) const { return lane.transport() == name(); }
  // Higher for a contact that is more likely to be on the same network.
  virtual int AffinityTo(const Contact& /*contact*/) const { return 0; }
  // Of a first port: whether another would have a higher one.
  virtual bool HasNearerPortTo(const Contact& /*contact*/) const { return false; }

  // The link that a lane to this contact would take now. None if it could not lead to the peer.
  virtual std::optional<Link> LinkTo(const Contact& /*contact*/) { return Link(); }
  // The lane reports OnWritable when it is up. If it never comes up, it fails with Code::kRefused,
  // or with Code::kPeerLost after peer_timeout of silence.
  virtual Result<LanePtr> Dial(const Contact& contact) = 0;
  // The same, for a dialer that has another way. If the peer is past its limit of lanes, this one
  // may fail with PastPeerLimit before the peer has spent anything on it.
  virtual Result<LanePtr> DialUnlessFull(const Contact& contact) { return Dial(contact); }

  // Whether its lanes can move between workers. If so, AttachLane takes what Lane::Detach gave.
  virtual bool can_attach() const { return false; }
  virtual Result<LanePtr> AttachLane(DetachedLane& /*lane*/) { return Status(Code::kUnavailable); }

  // Does the work that needs no readiness event. Returns whether anything happened.
  virtual bool Poll(Instant now) = 0;
  virtual Activity TakeActivity() = 0;
  // Before the application runs again: send what was gathered meanwhile.
  virtual void Flush() = 0;
  // Before a sleep: returns true once any further work will make the event loop ready.
  virtual bool Arm() = 0;
  // Memory has run out, perhaps in the middle of one of its calls, or in an upcall. Its lanes are
  // closed next, and it will get no others.
  virtual void Halt() noexcept {}

 protected:
  static Status MalformedContact() {
    return {Code::kInvalidArgument, "bad worker address: a contact is malformed"};
  }

 private:
  Status NoScheme() const {
    return {Code::kInvalidArgument,
            Formatted("there is no %s:// scheme; write host:port, and the two sides move to %s",
                      name(), name())};
  }
};

// How the core learns of a transport without naming it.
struct TransportDriver {
  std::string_view name;
  // Whether "host:port" means this one. It then runs even if the settings keep data off it.
  bool bootstraps = false;
  // Whether its data crosses the network unencrypted, whatever the settings.
  bool always_in_clear = false;
  // An earlier transport that makes it needless, in automatic choice.
  std::string_view stands_in_for{};
  // Every device that it sees, usable or not.
  std::vector<HostInfo::Device> (*inspect)(const Settings& settings);
  // Fails with ENODEV if it has no device, which in automatic choice is not worth a warning.
  absl::AnyInvocable<Result<std::unique_ptr<Transport>>(Runtime&, EventLoop&) const> open;
};

// The transports of this build, best first.
std::vector<TransportDriver> BuiltInTransports();

}  // namespace towline::core
