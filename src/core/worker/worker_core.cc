#include "core/worker/worker_core.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "core/base/variables.h"
#include "core/worker/snapshot.h"

namespace towline::core {

Result<WorkerCore*> WorkerCore::Create(const WorkerOptions& options, const Platform& platform) {
  Result<Settings> settings = ResolveSettings(options, platform);
  if (!settings.ok()) return settings.status();

  if (Status status = CheckDeviceNames(*settings, platform); !status.ok()) return status;

  Result<ForkMarker> fork_marker = ForkMarker::Create();
  if (!fork_marker.ok()) return fork_marker.status();

  Ticket ticket;
  while (ticket.worker == WorkerId::kNone) {
    if (Status status = DrawSecret(ticket); !status.ok()) return status;
  }
  Log log(settings->log, options.name.empty() ? FormatWorkerId(ticket.worker) : options.name,
          options.log_sink);
  WarnOfUnknownVariables(*settings, log);
  const Ref worker(*new WorkerCore(*std::move(settings), std::move(log), platform, ticket,
                                   *std::move(fork_marker)));
  if (Status status = worker->engine_.Start(platform.drivers); !status.ok()) return status;
  worker->LookForGpuDriver();
  worker->Retain();
  return &*worker;
}

WorkerCore::WorkerCore(Settings settings, Log log, const Platform& platform, const Ticket& ticket,
                       ForkMarker fork_marker)
    : Context(std::move(settings), std::move(log), platform.clock, platform.host),
      ticket_(ticket),
      fork_marker_(std::move(fork_marker)) {
  snapshots_.Start(this->settings.snapshot_interval);
  FollowSecretFile();
  acceptors_.emplace(accept_context_, [this](std::unique_ptr<IncomingConnection> incoming) {
    Admit(std::move(incoming));
  });
}

WorkerCounters WorkerCore::counters() const {
  return {.traffic = endpoints_.traffic(),
          .strangers_dropped = accept_context_.strangers_dropped,
          .packets_resent = packets.resent,
          .packets_dropped = packets.dropped,
          .endpoints = endpoints_.size(),
          .pending_operations = pending_operations(),
          .held_bytes = budget.held,
          .secret_mismatches = accept_context_.secret_mismatches};
}

Result<WorkerCore::Bootstrap> WorkerCore::FindBootstrap(std::string_view address) const {
  const std::size_t end = address.find("://");
  if (end == std::string_view::npos) {
    return Bootstrap{&engine_.bootstrap(), "", address, engine_.candidates()};
  }
  const std::string name =
      absl::AsciiStrToLower(absl::StripAsciiWhitespace(View(address.substr(0, end))));
  address.remove_prefix(end + 3);
  const Result<const Candidate*> named = engine_.FindDataTransport(name);
  if (!named.ok()) return named.status();
  return Bootstrap{*(*named)->transport, name + "://", address, {*named, 1}};
}

Result<std::unique_ptr<ListenerCore>> WorkerCore::Listen(std::string_view host_port) {
  const Result<Bootstrap> bootstrap = FindBootstrap(host_port);
  if (!bootstrap.ok()) return bootstrap.status();
  std::vector<Transport*> better;
  for (const auto& [name, transport] : bootstrap->candidates) {
    if (transport.ok() && *transport != bootstrap->transport) better.push_back(*transport);
  }
  auto listener = std::make_unique<ListenerCore>(accept_context_);
  const Status status =
      listener->Listen(*bootstrap->transport, bootstrap->host_port, bootstrap->scheme, better);
  if (!status.ok()) return status;
  listeners_.PushBack(*listener);
  return listener;
}

Result<std::unique_ptr<ListenerCore>> WorkerCore::ListenWithoutPort() {
  auto listener = std::make_unique<ListenerCore>(accept_context_);
  const Status status = listener->ListenWithoutPort(engine_.bootstrap(), engine_.data_transports());
  if (!status.ok()) return status;
  listeners_.PushBack(*listener);
  return listener;
}

Result<WorkerAddress> WorkerCore::Advertise() {
  if (Status status = acceptors_->Advertise(engine_.data_transports()); !status.ok()) return status;
  WorkerAddress address{.ticket = ticket_, .host = host, .contacts = acceptors_->advertised()};
  if (address.contacts.empty()) {
    return Status(Code::kDevice, "every device of this worker has failed");
  }
  address.contacts.resize(std::min(address.contacts.size(), kMaxContacts));
  // The compact form keeps the first. A handshake on a transport for many peers costs no queue
  // pair, and both sides can still choose a better transport, knowing their own load.
  std::ranges::stable_partition(address.contacts, [this](const Contact& contact) {
    const auto found =
        std::ranges::find(engine_.data_transports(), contact.transport, &Transport::id);
    return (*found)->scope() == Transport::Scope::kManyPeers;
  });
  return address;
}

Result<std::unique_ptr<Dialer::Plan>> WorkerCore::Resolve(std::string_view host_port) {
  Result<Bootstrap> bootstrap = FindBootstrap(host_port);
  if (!bootstrap.ok()) return bootstrap.status();
  Result<std::vector<Contact>> contacts = bootstrap->transport->Resolve(bootstrap->host_port);
  if (!contacts.ok()) return contacts.status();
  Dialer::Plan plan{.selector = {bootstrap->candidates, *this}, .routes = {}, .may_move = true};
  for (Contact& contact : *contacts) {
    plan.routes.push_back({bootstrap->transport, std::move(contact)});
  }
  return std::make_unique<Dialer::Plan>(std::move(plan));
}

Result<Ref<EndpointCore>> WorkerCore::Connect(Dialer::Plan plan, std::string_view host_port,
                                              const ConnectOptions& options) {
  if (options.private_data.size() > kMaxPrivateDataBytes) {
    return Status(Code::kLimit, Formatted("private data takes up to %d bytes, not %d",
                                          kMaxPrivateDataBytes, options.private_data.size()));
  }
  return endpoints_.ConnectToListener(std::move(plan), absl::StrJoin(SplitList(host_port), ""),
                                      options.private_data,
                                      options.timeout.value_or(settings.connect_timeout));
}

Result<Ref<EndpointCore>> WorkerCore::Connect(const WorkerAddress& address,
                                              const ConnectOptions& options) {
  if (!options.private_data.empty()) {
    return Status(Code::kInvalidArgument, "private data is for listeners, not worker addresses");
  }
  TransportSelector selector(engine_.candidates(), *this);
  std::vector<Route> routes = selector.RoutesTo(address.host, address.contacts);
  if (routes.empty()) {
    return Status(Code::kUnavailable,
                  Formatted("worker %s offers only another host's loopback, or transports "
                            "that are not enabled here; check TOWLINE_DEVICES on its side",
                            FormatWorkerId(address.ticket.worker)));
  }
  const bool compact = address.contacts.size() == 1;
  return endpoints_.ConnectToWorker(address.ticket,
                                    {std::move(selector), std::move(routes), compact},
                                    options.timeout.value_or(settings.connect_timeout));
}

// The other RDMA transports would fail together with the home one, whose port they share.
std::vector<Contact> WorkerCore::JoinContacts(std::string_view home, bool same_host) {
  std::vector<Contact> contacts;
  for (Transport* transport : engine_.data_transports()) {
    if (!acceptors_ || (transport->name() != home && transport != &engine_.bootstrap())) continue;
    std::ranges::move(acceptors_->JoinContacts(*transport, same_host),
                      std::back_inserter(contacts));
  }
  // With no fallback, the peer could not be told of these once the first port had failed.
  if (std::ranges::count(engine_.data_transports(), &engine_.bootstrap()) == 0) {
    for (Transport* port : OpenOtherPorts(home)) {
      std::ranges::move(JoinContacts(*port), std::back_inserter(contacts));
    }
  }
  contacts.resize(std::min(contacts.size(), kMaxContacts));
  return contacts;
}

RegionCore::Owner WorkerCore::AsRegionOwner() {
  const auto& transports = engine_.data_transports();
  const auto device = std::ranges::find_if(transports, &Transport::registrar);
  return {*this, id(), device == transports.end() ? nullptr : (*device)->registrar(), transports};
}

std::variant<Key, Refusal> WorkerCore::KeyFor(const Addressee& addressee) {
  if (addressee.worker != id()) return Refusal::kWrongWorker;
  if (!addressee.is_join()) return ticket_.key();
  if (const Key* key = endpoints_.FindSessionKey(EndpointId{addressee.endpoint})) return *key;
  return Refusal::kNoSession;
}

void WorkerCore::Admit(std::unique_ptr<IncomingConnection> incoming) {
  if (incoming->addressee().worker != id()) {
    accept_context_.CountStranger(incoming->peer_name(), "it lacks this worker's token");
    return incoming->Refuse(Refusal::kWrongWorker);
  }
  // One that came by a compact address has seen only one of our contacts so far.
  std::vector<Contact> contacts = incoming->Usable(acceptors_->advertised());
  const Transport& used = incoming->transport();
  if (!contacts.empty() &&
      (contacts.front().transport != used.id() || used.lanes_below_limit() < 0)) {
    return incoming->Move(std::move(contacts));
  }
  endpoints_.Admit(std::move(incoming));
}

void WorkerCore::SetMessageHandler(HandlerId id, SharedHandler<UnexpectedMessage&> handler) {
  // The old handler dies last: it may own handles.
  const bool set = handler != nullptr;
  const auto old = active_messages.SetHandler(id, std::move(handler));
  if (set == (old != nullptr)) return;
  for (const auto& [source, lookahead] : lookaheads) lookahead->OnHandler(id, set);
}

void WorkerCore::Shutdown() noexcept {
  Stop(shut_down_, /*tell_peers=*/true);
  engine_.DropUnseenLanes();
}

// A frame may be half written, and the peer must not take an abort frame for the rest of it.
void WorkerCore::OnOutOfMemory() noexcept {
  if (status_.ok()) log(LogLevel::kWarning, "op=progress fails the worker: out of memory");
  engine_.HaltTransports();
  Stop(OutOfMemory(), /*tell_peers=*/false);
}

// This needs no memory, and may be repeated.
void WorkerCore::Stop(const Status& cause, bool tell_peers) noexcept {
  if (status_.ok()) status_ = cause;
  snapshots_.Stop();
  secret_file_.Stop();
  acceptors_.reset();
  endpoints_.AbortAll(status_, tell_peers);
  regions.RevokeAll();
  if (copy_engine != nullptr) copy_engine->Halt();
  for (IncomingConnection& incoming : accept_context_.connections) incoming.HangUp(status_);
  while (auto* receive = static_cast<ReceiveOperation*>(posted.oldest())) {
    receive->Unpost();
    receive->Complete(status_);
  }
  // Any other is waiting for a GPU, or was between two queues when memory ran out.
  while (auto* rest = static_cast<Operation*>(pending.front())) rest->OnWorkerStopped(status_);
  while (auto* message = static_cast<UnexpectedMessage*>(unexpected.Find({}))) {
    message->receiver.Discard(*message);
  }
  active_messages.DiscardUnhandled();
  while (ListenerCore* listener = listeners_.front()) listener->Stop();
}

void WorkerCore::LookForGpuDriver() {
  // Threads read this without the lock, and for them it never changes.
  const bool changes = !settings.has_threads();
  if (changes) threads_or_gpus_ = &LibraryWatch::kAlways;
  LibraryWatch renewed;
  renewed.Renew();
  if (std::unique_ptr<GpuDriver> driver = FindGpuDriver()) {
    copy_engine = std::make_unique<CopyEngine>(*this, std::move(driver));
    if (!status_.ok()) copy_engine->Halt();
    libraries_ = {};
    return;
  }
  libraries_ = std::move(renewed);
  if (changes) threads_or_gpus_ = libraries_.signal();
}

void WorkerCore::LogSnapshot() {
  snapshots_.Start(settings.snapshot_interval);
  const std::string text = Snapshot(*this, SnapshotFormat::kText);
  for (const absl::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    log(LogLevel::kWarning, "op=snapshot %s", line);
  }
}

void WorkerCore::FollowSecretFile() {
  keyring.Reload(clock->Now(), log);
  secret_file_.StartAt(keyring.next_read());
}

void WorkerCore::Retire() {
  Shutdown();
  active_messages.DiscardUnhandled();  // Those that were still queued at an earlier Shutdown.
  engine_.Stop();
  log.Silence();
  // Handlers may own handles, which would keep this object alive for ever.
  const auto handlers = active_messages.TakeHandlers();
  endpoints_.SetEndpointHandler(nullptr);
}

}  // namespace towline::core
