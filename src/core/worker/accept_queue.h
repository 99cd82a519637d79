// The passive side of connecting.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "absl/functional/any_invocable.h"
#include "core/base/hash_table.h"
#include "core/endpoint/half_open_lane.h"
#include "core/lane/transport.h"
#include "core/protocol/context.h"

namespace towline::core {

class AcceptQueue;
class IncomingConnection;

// What a worker's accept queues share.
struct AcceptContext final : Gatekeeper {
  // Connections whose hello has not been answered. More are told to try again.
  static constexpr std::size_t kMaxUnanswered = 4096;

  // Its worker.
  class Owner {
   public:
    // As Gatekeeper's, unless it is a listener.
    virtual std::variant<Key, Refusal> KeyFor(const Addressee& addressee) = 0;
    // A lane may join a session by way of any acceptor.
    virtual void OnJoin(IncomingConnection& incoming) = 0;

   protected:
    ~Owner() = default;
  };

  AcceptContext(Context& context, Owner& owner) : context(context), owner(owner) {}

  std::variant<Key, Refusal> KeyFor(const Addressee& addressee) override;
  std::span<const Key> secrets() override { return context.secrets(); }
  bool wants_encryption() const override { return context.settings.wants_encryption(); }
  bool IsFresh(std::uint64_t nonce) override;

  // Each of these is for a connection that the application never sees.
  void CountStranger(std::string_view peer_name, std::string_view why);
  void LogFailure(std::string_view peer_name, const Status& cause);

  Context& context;
  Owner& owner;
  IntrusiveList<IncomingConnection, AcceptContext> connections;  // Whoever owns them.
  std::size_t unanswered = 0;
  std::uint64_t strangers_dropped = 0;
  std::uint64_t secret_mismatches = 0;
  bool warned_of_descriptors = false;
  RateLimit mismatch_warnings{5, std::chrono::minutes(1)};
  std::array<FlatSet<std::uint64_t>, 2> nonces;  // The latest, and those before them.
};

// An IncomingConnection on its way from one worker to another.
struct DetachedConnection {
  std::unique_ptr<DetachedLane> lane;
  Handshake handshake;
  Hello hello;
};

// An accepted lane that has no endpoint yet. A ConnectionRequest handle owns one.
class IncomingConnection final : public ListLink<AcceptContext>, private HalfOpenLane::Observer {
 public:
  IncomingConnection(AcceptContext& shared, AcceptQueue& queue, std::uint64_t serial,
                     const Transport& transport, LanePtr lane);
  // For a listener's caller whose hello another worker has taken.
  IncomingConnection(AcceptContext& shared, const Transport& transport, LanePtr lane,
                     Handshake handshake, Hello hello);
  ~IncomingConnection();

  Context& context() const { return shared_.context; }
  const Hello& hello() const { return hello_; }
  const Addressee& addressee() const { return addressee_; }  // Whose key its dialer has proved.
  const std::string& peer_name() const { return peer_name_; }
  const Transport& transport() const { return transport_; }
  // Not OK once the lane is gone.
  const Status& failure() const { return failure_; }

  // It needs failure() to be OK.
  Lane& lane() const { return half_open_->lane(); }
  // Those of `contacts` that its dialer could move to.
  std::vector<Contact> Usable(std::vector<Contact> contacts) const;

  // Each of these lets go of the lane. Welcome needs failure() to be OK.
  NewLane Welcome(const Hello& welcome);
  void Refuse(Refusal refusal, std::string_view reason = {});
  void Move(std::vector<Contact> contacts, std::optional<Referral> referral = std::nullopt);
  // The same, unless it returns null because the lane cannot be detached.
  std::unique_ptr<DetachedConnection> Detach();
  void HangUp(const Status& cause);

 private:
  void OnSilence();
  void OnHello(Hello hello) override;
  void OnHandshakeFailed(const Status& cause) override;

  AcceptContext& shared_;
  AcceptQueue* queue_;  // Its owner, until its hello has come.
  const std::uint64_t serial_;
  const Transport& transport_;
  const std::string peer_name_;
  std::optional<HalfOpenLane> half_open_;
  PeerTimeout silence_;
  bool overdue_ = false;
  Hello hello_;
  Addressee addressee_;
  Status failure_;
};

// Holds new connections until they have sent a valid hello and proved what they must, so that the
// application never sees a port scanner or another protocol.
class AcceptQueue {
 public:
  // Beyond either limit, the one that has been silent longest is dropped. A real client then
  // retries. All of a burst are silent at first, so the low limit counts only those that are
  // overdue: silent past kHelloGrace, with no valid knock.
  static constexpr std::size_t kMaxOverdue = 256;
  static constexpr std::size_t kMaxSilent = 65'536;

  using OnHello = absl::AnyInvocable<void(std::unique_ptr<IncomingConnection>)>;

  AcceptQueue(AcceptContext& shared, OnHello on_hello)
      : shared_(shared), on_hello_(std::move(on_hello)) {}
  AcceptQueue(const AcceptQueue&) = delete;
  AcceptQueue& operator=(const AcceptQueue&) = delete;
  ~AcceptQueue() = default;

  // For an acceptor of `transport` that does not outlive this.
  Acceptor::Handler HandlerFor(const Transport& transport) {
    return [this, &transport](Result<LanePtr> lane) { Add(transport, std::move(lane)); };
  }

 private:
  friend IncomingConnection;

  void Add(const Transport& transport, Result<LanePtr> lane);
  void MarkOverdue(std::uint64_t serial);
  std::unique_ptr<IncomingConnection> Take(std::uint64_t serial);
  void PassOn(std::uint64_t serial);
  void Drop(std::uint64_t serial, std::string_view why);

  AcceptContext& shared_;
  OnHello on_hello_;
  std::map<std::uint64_t, std::unique_ptr<IncomingConnection>> silent_;
  std::set<std::uint64_t> overdue_;  // Those of silent_ that are past kHelloGrace.
  std::uint64_t next_serial_ = 0;
};

}  // namespace towline::core
