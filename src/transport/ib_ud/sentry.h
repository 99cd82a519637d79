#pragma once

#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "core/base/event_loop.h"
#include "core/base/runtime.h"
#include "transport/ib_common/handoff.h"
#include "transport/ib_common/services.h"
#include "transport/ib_common/setup_channel.h"
#include "transport/ib_common/sideline.h"
#include "transport/ib_ud/engine/packet.h"

namespace towline::ud {

// Does on a sideline what must not wait for either side's Progress. It finds the way to a peer,
// asks peers whether they still know our connections and answers them in turn (G6), and takes the
// last packets of a worker that is leaving. It knows connections only by name.
class Sentry final : private ib::Chore, private ib::SetupChannel::Client {
 public:
  static constexpr std::size_t kMaxRelayedPacket = ib::SetupChannel::kMaxBody - 1;

  // A worker's queue pair for data.
  struct Door {
    std::uint32_t qp = 0;
    std::uint16_t packet_bytes = 0;
  };

  // The other end of a connection. Until that has a name, the service stands in for it.
  struct Subject {
    ib::DatagramAddress sentry;
    Incarnation connection = Incarnation::kNone;
    ib::Service service = 0;
  };

  struct News {
    enum class Kind : std::uint8_t {
      kLocated,  // The service is there: `path` and `door` lead to it.
      kLost,     // `subject` is gone or cannot be reached, for `cause`.
      kRelayed,  // One Relay is over, for better or worse.
      kPacket,   // A peer has relayed `packet`.
    };

    Kind kind;
    Incarnation connection{};
    Incarnation subject{};
    Status cause{};
    ib::Path path{};
    Door door{};
    std::vector<std::byte> packet{};
  };

  Sentry(const core::Runtime& runtime, core::EventLoop& loop, const ib::Device& device,
         const ib::Services& services, Door door, std::launch launch);
  Status Start(const ib::Threading& threading);

  // The worker's side.
  ib::DatagramAddress address() const { return channel_.address(); }
  // From now on we vouch for `connection`. Calling it again changes the subject.
  void Watch(Incarnation connection, const Subject& subject);
  void Forget(Incarnation connection);
  void Relay(Incarnation connection, const Packet& packet);
  // Null if it is not known yet. It may be by the time that the peer sends again.
  ib::Path PathTo(const ib::PortAddress& port);
  // Afterwards there is no further news.
  void Stop() { sideline_.reset(); }

  bool has_news() const { return !news_.empty(); }
  std::vector<News> TakeNews() { return news_.TakeAll(); }

 private:
  using Body = ib::SetupChannel::Body;
  using ExchangeId = ib::SetupChannel::Id;

  struct Watched : core::ListLink<Watched> {
    Incarnation id{};
    Subject subject;
    core::Instant due{};      // While it rests.
    ExchangeId question = 0;  // While it does not.
    bool located = false;
  };

  void Command(absl::AnyInvocable<void()> command);

  // The sideline's side.
  core::Instant Step() override;
  int fd() const override { return channel_.fd(); }
  std::optional<Body> OnRequest(const ib::DatagramAddress& from, Bytes request) override;
  void OnOutcome(ExchangeId exchange, const Result<Bytes>& reply) override;

  void RunCommands();
  void Rest(Watched& watched);
  void Question(Watched& watched);
  void DropQuestion(Watched& watched);
  Status Judge(Watched& watched, const Result<Bytes>& reply);
  void Report(News news);

  const core::Clock& clock_;
  const Duration peer_timeout_;
  core::EventLoop& loop_;
  const ib::Services& services_;
  const Door door_;
  ib::SetupChannel channel_;
  absl::node_hash_map<Incarnation, Watched> watched_;
  core::IntrusiveList<Watched, Watched> resting_;  // All rest equally long, so it is in order.
  absl::flat_hash_map<ExchangeId, Incarnation> exchanges_;
  ib::Handoff<absl::AnyInvocable<void()>> commands_;
  ib::Handoff<News> news_;

  std::unique_ptr<ib::Sideline> sideline_;  // Last, so that it ends first.
};

}  // namespace towline::ud
