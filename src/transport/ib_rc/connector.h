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
#include "transport/ib_rc/queue_pair.h"
#include "transport/ib_rc/setup_format.h"

namespace towline::rc {

// Queue pairs that are ready to use.
struct Connection {
  ib::PortAddress peer;
  QueuePair messages;
  QueuePair initiator;
  std::shared_ptr<ibv_qp> responder;  // The connector rewires it for as long as it exists.
  std::size_t read_depth = 0;
  std::size_t max_message = 0;
};

// Connects queue pairs on a sideline, as a kernel does sockets: calls that may block stay off the
// progress path, and a worker that computes still answers. The two meet only in a queue of commands
// and one of news.
//
// One exchange makes a connection. The dialler sends first, so the other side need not learn that
// its reply arrived. Nothing is remembered of a peer but its live connections, so nothing can
// outlive the queue pair that it names.
class Connector final : private ib::Chore, private ib::SetupChannel::Client {
 public:
  struct News {
    enum class Kind : std::uint8_t { kDialed, kAccepted, kRenewed };

    Kind kind;
    LinkId link;
    Result<Connection> connection;  // When renewed, only its initiator.
    ib::Service service = 0;
  };

  static Result<std::unique_ptr<Connector>> Start(const core::Runtime& runtime,
                                                  core::EventLoop& loop, const Resources& resources,
                                                  const ib::Services& services,
                                                  const ib::Threading& threading);
  Connector(const core::Runtime& runtime, core::EventLoop& loop, const Resources& resources,
            const ib::Services& services, std::launch launch);

  // The worker's side.
  ib::DatagramAddress address() const { return channel_.address(); }
  // Each yields one piece of news, unless the link is forgotten first.
  void Dial(LinkId link, const ib::Destination& to);
  void Renew(LinkId link);
  void Forget(LinkId link);
  // Afterwards there is no further news.
  void Stop() { sideline_.reset(); }

  bool has_news() const { return !news_.empty(); }
  std::vector<News> TakeNews() { return news_.TakeAll(); }

 private:
  using Body = ib::SetupChannel::Body;

  struct Link {
    ib::DatagramAddress peer;
    Terms ours{};
    Terms theirs{};
    std::weak_ptr<ibv_qp> responder{};
    Connection unfinished{};            // While we dial or renew.
    ib::SetupChannel::Id exchange = 0;  // Our latest.
    std::uint32_t our_renewals = 0;
    std::uint32_t their_renewals = 0;
  };

  void Command(absl::AnyInvocable<void()> command);

  // The sideline's side.
  core::Instant Step() override;
  int fd() const override { return channel_.fd(); }
  std::optional<Body> OnRequest(const ib::DatagramAddress& from, Bytes request) override;
  void OnOutcome(ib::SetupChannel::Id exchange, const Result<Bytes>& reply) override;

  void StartDial(LinkId id, const ib::Destination& to);
  void StartRenewal(LinkId id);
  void Ask(LinkId id, Link& link, core::WireWriter request);
  std::optional<Body> OnConnect(const ib::DatagramAddress& from, LinkId id, core::WireReader in);
  Body OnRenew(const ib::DatagramAddress& from, LinkId id, core::WireReader in);
  Status Finish(Link& link, Bytes reply);
  Status CreateQueuePairs(Link& link) const;
  Status WireAll(Link& link) const;
  std::uint8_t ReadDepth(const Link& link) const;
  Status WireOne(const Link& link, ibv_qp& qp, Role role, std::uint32_t peer_qp) const;
  void Report(News news);

  const Duration peer_timeout_;
  core::EventLoop& loop_;
  const Resources& resources_;
  const ib::Services& services_;
  ib::SetupChannel channel_;
  absl::node_hash_map<LinkId, Link> links_;
  absl::flat_hash_map<ib::SetupChannel::Id, LinkId> exchanges_;
  ib::Handoff<absl::AnyInvocable<void()>> commands_;
  ib::Handoff<News> news_;

  std::unique_ptr<ib::Sideline> sideline_;  // Last, so that it ends first.
};

}  // namespace towline::rc
