#include "support/memory_network.h"

#include <algorithm>
#include <cerrno>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/base/intrusive_list.h"
#include "core/base/wire.h"
#include "core/endpoint/authentication.h"
#include "support/random.h"
#include "transport/stream/frame_reader.h"
#include "transport/stream/frame_writer.h"

namespace towline::test {
namespace {

using Port = std::uint16_t;

constexpr std::size_t kPipeCapacity = std::size_t{96} << 10;
constexpr Duration kStallTime = std::chrono::milliseconds(300);
constexpr std::string_view kName = "memory";

using Connection = MemoryNetwork::Connection;

struct Backlog {
  std::size_t host = 0;
  std::deque<std::shared_ptr<Connection>> callers{};
};

std::string NameOf(Port port) { return std::string(kName) + ':' + std::to_string(port); }

std::uint8_t LinkOf(const core::Contact& contact) {
  core::WireReader in(contact.bytes);
  in.Get<Port>();
  return in.Get<std::uint8_t>();
}

core::Contact ContactOf(Port port, std::uint8_t link = 0) {
  core::WireWriter out;
  out.Put(port);
  out.Put(link);
  return {core::TransportId::kTest, false, std::move(out).Finish()};
}

}  // namespace

struct MemoryNetwork::State final : core::Clock {
  explicit State(std::uint64_t stream) : random(stream) {}

  core::Instant Now() const override { return now; }
  core::Instant CoarseNow() const override { return now; }

  core::Instant now{};
  Random random;
  std::map<Port, Backlog*> listening;
  Backlog tests_own;
  std::vector<std::weak_ptr<Connection>> connections;
  std::set<std::size_t> isolated;
  std::set<std::size_t> firewalled;
  std::uint8_t links = 1;
  std::set<std::uint8_t> cut_links;
  std::map<std::uint8_t, std::size_t> rates;
  Port last_port = 0;
  std::uint64_t bytes_carried = 0;
  std::uint64_t reset_at = UINT64_MAX;
  int connections_made = 0;
  int connections_to_reset = 0;
  stream::ReadSpace read_space{};
};

namespace {

using Network = MemoryNetwork::State;

class MemoryLane final : public core::Lane {
 public:
  enum class Side : std::uint8_t { kClient, kServer };

  MemoryLane(Network& network, std::shared_ptr<Connection> connection, Side side, Port port)
      : Lane(stream::FrameWriter::kMaxCopiedPiece),
        network_(network),
        connection_(std::move(connection)),
        in_(side == Side::kClient ? connection_->to_client : connection_->to_server),
        out_(side == Side::kClient ? connection_->to_server : connection_->to_client),
        name_(side == Side::kClient ? NameOf(port) : "a client of " + NameOf(port)),
        owes_writable_(side == Side::kClient),
        says_hello_(side == Side::kClient),
        read_at_(network.now) {}
  ~MemoryLane() override = default;

  core::FrameSpace ReserveFrame(std::size_t header_size, std::size_t payload_size,
                                core::FrameClass frame_class) override {
    if (Refuses(frame_class)) return {};
    const core::FrameSpace space = writer_.Reserve(header_size, payload_size);
    reserved_ = {space.payload, payload_size};
    return space;
  }
  bool CommitFrame() override {
    if (core::Hello hello; std::exchange(says_hello_, false) && hello.DecodePayload(reserved_)) {
      core::WireReader knock(hello.knock);
      connection_->joins =
          core::Addressee{knock.Get<WorkerId>(), knock.Get<std::uint64_t>()}.is_join();
    }
    Write(network_.random.Skewed(kPipeCapacity));
    return writer_.idle();
  }
  void TrackLastFrame(core::SendToken& token) override { writer_.TrackLastFrame(token); }
  SendResult SendByReference(Bytes header, core::Gather payload, core::SendToken& token) override {
    if (Refuses(core::FrameClass::kData)) return SendResult::kBusy;
    writer_.AppendByReference(header, payload);
    if (CommitFrame()) return SendResult::kDone;
    TrackLastFrame(token);
    return SendResult::kPending;
  }
  bool Reclaim(const core::SendToken& token) override { return writer_.Reclaim(token); }
  core::Frame PeekFrame() override { return reader_.Peek(); }
  void ConsumeFrame() override {
    ++in_.frames_read;
    reader_.Consume();
  }
  std::size_t Redirect(core::Scatter replacement) override { return reader_.Redirect(replacement); }
  std::size_t chunk_bytes() const override { return std::size_t{48} << 10; }
  std::string_view transport() const override { return kName; }
  std::string peer_name() const override { return name_; }
  core::Link link() const override { return {.id = connection_->link}; }
  bool LeadsTo(const core::Contact& contact) const override {
    return LinkOf(contact) == connection_->link;
  }
  bool AwaitsLink() const override { return !out_.bytes.empty(); }
  Traffic traffic() const override { return traffic_; }

  bool closed() const { return out_.finished; }

  bool Poll(Duration peer_timeout) {
    if (GivesUpOnSilence(peer_timeout) || ReportsStall()) return true;
    if (says_hello_ && silent_since_) return false;  // It has yet to connect.
    bool progressed = Write(1 + network_.random.Skewed(kPipeCapacity));
    while (core::SendToken* token = closed() ? nullptr : writer_.PopSent()) {
      token->OnSent();
      progressed = true;
    }
    if (!closed() && !writer_.full() && std::exchange(owes_writable_, false)) {
      events_->OnWritable();
      progressed = true;
    }
    return (!closed() && !silent_since_ && Read()) || progressed;
  }

 private:
  bool Refuses(core::FrameClass frame_class) {
    const bool refuses = writer_.full() || (frame_class == core::FrameClass::kData &&
                                            writer_.has_unwritten() && network_.random.OneIn(4));
    owes_writable_ |= refuses;
    return refuses;
  }

  bool GivesUpOnSilence(Duration peer_timeout) {
    const std::size_t client = connection_->client_host;
    const std::size_t server = connection_->server_host;
    const bool cut = network_.cut_links.contains(connection_->link) || connection_->firewalled ||
                     (client != server &&
                      (network_.isolated.contains(client) || network_.isolated.contains(server)));
    silent_since_ = cut ? silent_since_.value_or(network_.now) : std::optional<core::Instant>();
    if (!cut || network_.now - *silent_since_ < peer_timeout) return false;
    connection_->reset = true;
    out_.bytes.clear();
    events_->OnLaneFailed({Code::kPeerLost, "the pipe fell silent", ETIMEDOUT});
    return true;
  }

  // As over TCP, only a side that has sent something can tell.
  bool ReportsStall() {
    const bool stalled = silent_since_ && network_.now - *silent_since_ >= kStallTime &&
                         (!out_.bytes.empty() || writer_.has_unwritten());
    if (std::exchange(stalled_, stalled) == stalled) return false;
    events_->OnLinkState(stalled ? core::LinkState::kSilent : core::LinkState::kSound);
    return true;
  }

  // What the link's rate allows now.
  std::size_t Allowance() {
    const auto rate = network_.rates.find(connection_->link);
    if (rate == network_.rates.end()) return SIZE_MAX;
    if (std::exchange(read_at_, network_.now) != network_.now) allowance_ = rate->second;
    return allowance_;
  }

  bool Write(std::size_t limit) {
    if (connection_->reset || !writer_.has_unwritten()) return false;
    limit = std::min(
        {limit, kPipeCapacity - out_.bytes.size(), network_.reset_at - network_.bytes_carried});
    std::size_t written = 0;
    for (const iovec& piece : writer_.unwritten()) {
      const auto* data = static_cast<const std::byte*>(piece.iov_base);
      const std::size_t size = std::min(piece.iov_len, limit - written);
      out_.bytes.insert(out_.bytes.end(), data, data + size);
      written += size;
      if (written == limit) break;
    }
    writer_.MarkWritten(written);
    traffic_.sent += written;
    network_.bytes_carried += written;
    if (network_.bytes_carried == network_.reset_at) {
      network_.reset_at = UINT64_MAX;
      connection_->reset = true;
    }
    return written != 0 || connection_->reset;
  }

  bool Read() {
    if (in_.bytes.empty()) {
      if (!in_.finished && !connection_->reset) return false;
      events_->OnLaneFailed(
          {Code::kPeerLost, "the pipe ended", connection_->reset ? ECONNRESET : 0});
      return true;
    }
    const stream::FrameReader::ReadPlan plan = reader_.Plan(network_.read_space);
    const std::size_t size = std::min(
        {plan.total, in_.bytes.size(), Allowance(), 1 + network_.random.Skewed(kPipeCapacity)});
    if (size == 0) return false;
    allowance_ -= std::min(allowance_, size);
    traffic_.received += size;
    Bytes rest = Bytes(in_.bytes).first(size);
    for (const iovec& piece : plan.vectors) {
      const Bytes part = rest.first(std::min(rest.size(), piece.iov_len));
      core::Flatten(core::Gather(part), static_cast<std::byte*>(piece.iov_base));
      rest = rest.subspan(part.size());
    }
    in_.bytes.erase(in_.bytes.begin(), in_.bytes.begin() + static_cast<std::ptrdiff_t>(size));
    if (!reader_.OnRead(plan, size, network_.read_space, events_)) {
      events_->OnLaneFailed({Code::kProtocol, "the pipe does not carry frames"});
    }
    return true;
  }

  void Close() override {
    events_ = nullptr;
    Write(kPipeCapacity);
    out_.finished = true;
  }

  Network& network_;
  const std::shared_ptr<Connection> connection_;
  Connection::Direction& in_;
  Connection::Direction& out_;
  const std::string name_;
  bool owes_writable_;
  bool says_hello_;  // Its next frame is the dialer's first.
  bool stalled_ = false;
  Bytes reserved_;
  Traffic traffic_;
  core::Instant read_at_;
  std::size_t allowance_ = 0;
  std::optional<core::Instant> silent_since_;
  stream::FrameReader reader_;
  stream::FrameWriter writer_;
};

class MemoryAcceptor final : public core::Acceptor, public core::ListLink<MemoryAcceptor> {
 public:
  MemoryAcceptor(Network& network, std::size_t host, Port port, Handler handler)
      : handler(std::move(handler)), backlog{host}, network_(network), port_(port) {
    network_.listening[port_] = &backlog;
  }
  ~MemoryAcceptor() override {
    network_.listening.erase(port_);
    for (const auto& connection : backlog.callers) connection->reset = true;
  }

  std::vector<core::Contact> contacts() const override {
    std::vector<core::Contact> contacts;
    contacts.reserve(network_.links);
    for (std::uint8_t link = 0; link < network_.links; ++link)
      contacts.push_back(ContactOf(port_, link));
    return contacts;
  }
  std::string address() const override { return NameOf(port_); }
  Port port() const override { return port_; }

  Handler handler;
  Backlog backlog;

 private:
  Network& network_;
  const Port port_;
};

class MemoryTransport final : public core::Transport {
 public:
  MemoryTransport(Network& network, std::size_t host, Duration peer_timeout)
      : network_(network), host_(host), peer_timeout_(peer_timeout) {}

  core::TransportId id() const override { return core::TransportId::kTest; }
  std::string_view name() const override { return kName; }

  Result<std::vector<core::Contact>> Resolve(std::string_view host_port) override {
    return std::vector{ContactOf(PortOf(host_port))};
  }

  Result<std::unique_ptr<core::Acceptor>> Listen(std::string_view host_port,
                                                 core::Acceptor::Handler handler) override {
    const Port port = PortOf(host_port) == 0 ? ++network_.last_port : PortOf(host_port);
    if (network_.listening.contains(port)) {
      return Status(Code::kUnavailable, "cannot listen on " + NameOf(port), EADDRINUSE);
    }
    auto acceptor = std::make_unique<MemoryAcceptor>(network_, host_, port, std::move(handler));
    acceptors_.PushBack(*acceptor);
    return std::unique_ptr<core::Acceptor>(std::move(acceptor));
  }

  Result<std::unique_ptr<core::Acceptor>> Advertise(core::Acceptor::Handler handler) override {
    return Listen(NameOf(0), std::move(handler));
  }

  std::optional<core::Link> LinkTo(const core::Contact& contact) override {
    return core::Link{.id = LinkOf(contact)};
  }

  Result<core::LanePtr> Dial(const core::Contact& contact) override {
    const auto port = core::WireReader(contact.bytes).Get<Port>();
    const auto listener = network_.listening.find(port);
    if (listener == network_.listening.end()) {
      if (network_.cut_links.contains(LinkOf(contact))) {
        return Status(Code::kRefused, "cannot connect", EHOSTUNREACH);
      }
      return Status(Code::kRefused, "cannot connect", ECONNREFUSED).WithPeer(NameOf(port), kName);
    }
    const auto connection = std::make_shared<Connection>();
    ++network_.connections_made;
    if (network_.connections_to_reset > 0) {
      --network_.connections_to_reset;
      connection->reset = true;
    }
    connection->link = LinkOf(contact);
    connection->firewalled = network_.firewalled.contains(host_);
    connection->client_host = host_;
    connection->server_host = listener->second->host;
    std::erase_if(network_.connections, [](const auto& known) { return known.expired(); });
    network_.connections.push_back(connection);
    if (!connection->firewalled) listener->second->callers.push_back(connection);
    return AddLane(connection, MemoryLane::Side::kClient, port);
  }

  bool Poll(core::Instant) override {
    bool progressed = false;
    for (MemoryAcceptor& acceptor : acceptors_) {
      for (auto& connection : std::exchange(acceptor.backlog.callers, {})) {
        acceptor.handler(AddLane(connection, MemoryLane::Side::kServer, acceptor.port()));
        progressed = true;
      }
    }
    std::erase_if(lanes_, [](const auto& lane) { return lane->closed(); });
    // An upcall may add lanes.
    for (std::size_t i = 0, count = lanes_.size(); i < count; ++i) {  // NOLINT(*-loop-convert)
      if (!lanes_[i]->closed()) progressed |= lanes_[i]->Poll(peer_timeout_);
    }
    return progressed;
  }
  Activity TakeActivity() override { return {}; }
  void Flush() override {}
  bool Arm() override { return false; }

 private:
  static Port PortOf(std::string_view address) {
    return static_cast<Port>(std::stoi(std::string(address.substr(kName.size() + 1))));
  }

  core::LanePtr AddLane(std::shared_ptr<Connection> connection, MemoryLane::Side side, Port port) {
    lanes_.push_back(std::make_unique<MemoryLane>(network_, std::move(connection), side, port));
    return core::LanePtr(lanes_.back().get());
  }

  Network& network_;
  const std::size_t host_;
  const Duration peer_timeout_;
  core::IntrusiveList<MemoryAcceptor, MemoryAcceptor> acceptors_;
  std::vector<std::unique_ptr<MemoryLane>> lanes_;
};

}  // namespace

MemoryNetwork::MemoryNetwork(std::uint64_t stream) : state_(std::make_shared<State>(stream)) {}

core::Platform MemoryNetwork::platform(std::size_t host) {
  // As its clock, the network lives as long as the worker.
  core::Platform platform{.drivers = {}, .clock = state_};
  const auto open = [&network = *state_, host](core::Runtime& runtime, core::EventLoop&) {
    return Result<std::unique_ptr<core::Transport>>(
        std::make_unique<MemoryTransport>(network, host, runtime.settings.peer_timeout));
  };
  const auto inspect = [](const core::Settings&) {
    return std::vector<HostInfo::Device>{{std::string(kName), "lo", "", ""}};
  };
  platform.drivers.push_back({.name = kName, .bootstraps = true, .inspect = inspect, .open = open});
  return platform;
}

Duration MemoryNetwork::now() const { return state_->now.time_since_epoch(); }
void MemoryNetwork::Advance(Duration time) { state_->now += time; }
void MemoryNetwork::ResetAt(std::uint64_t n) { state_->reset_at = state_->bytes_carried + n; }
void MemoryNetwork::ResetConnections(int count) { state_->connections_to_reset = count; }
void MemoryNetwork::ResetNothing() { state_->reset_at = UINT64_MAX; }

void MemoryNetwork::ResetAllOf(std::size_t host) {
  for (const auto& known : state_->connections) {
    if (const auto connection = known.lock()) {
      connection->reset |= connection->client_host == host || connection->server_host == host;
    }
  }
}

void MemoryNetwork::Isolate(std::size_t host, bool isolated) {
  state_->isolated.erase(host);
  if (isolated) state_->isolated.insert(host);
}

void MemoryNetwork::SetLinks(std::uint8_t count) { state_->links = count; }

void MemoryNetwork::Cut(std::uint8_t link, bool cut) {
  state_->cut_links.erase(link);
  if (cut) state_->cut_links.insert(link);
}

void MemoryNetwork::Shape(std::uint8_t link, std::size_t bytes_per_millisecond) {
  state_->rates[link] = bytes_per_millisecond;
}

void MemoryNetwork::ForbidDialling(std::size_t host) { state_->firewalled.insert(host); }

void MemoryNetwork::ResetSurvivable(std::uint64_t n) {
  std::vector<std::shared_ptr<Connection>> survivable;
  for (const auto& known : state_->connections) {
    const auto connection = known.lock();
    if (connection == nullptr || connection->reset) continue;
    // The second frame has the sender's contacts.
    const int frames =
        std::min(connection->to_client.frames_read, connection->to_server.frames_read);
    if (connection->joins || frames > 2) survivable.push_back(connection);
  }
  if (!survivable.empty()) survivable[n % survivable.size()]->reset = true;
}

std::shared_ptr<Connection> MemoryNetwork::Dial(std::uint16_t port) {
  return state_->listening.at(port)->callers.emplace_back(std::make_shared<Connection>());
}

void MemoryNetwork::Listen(std::uint16_t port) { state_->listening[port] = &state_->tests_own; }

std::shared_ptr<Connection> MemoryNetwork::Accept() {
  auto& callers = state_->tests_own.callers;
  if (callers.empty()) return nullptr;
  auto connection = std::move(callers.front());
  callers.pop_front();
  return connection;
}

std::uint64_t MemoryNetwork::bytes_carried() const { return state_->bytes_carried; }
int MemoryNetwork::connections_made() const { return state_->connections_made; }

}  // namespace towline::test
