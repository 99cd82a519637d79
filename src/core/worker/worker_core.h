#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "core/base/fork_marker.h"
#include "core/base/library_watch.h"
#include "core/base/ref.h"
#include "core/base/system_failure.h"
#include "core/endpoint/address_format.h"
#include "core/protocol/context.h"
#include "core/worker/endpoint_table.h"
#include "core/worker/engine.h"
#include "core/worker/listener_core.h"
#include "core/worker/own_acceptors.h"
#include "core/worker/platform.h"
#include "towline/options.h"

namespace towline::core {

class Sharing;

// What a Worker handle refers to. Every public handle holds a reference, so its memory lasts as
// long as any of them; Retire frees everything else.
class WorkerCore final : public RefCounted, public Context, private AcceptContext::Owner {
 public:
  // Returned with one reference.
  static Result<WorkerCore*> Create(const WorkerOptions& options, const Platform& platform);

  static WorkerCore& Of(Context& context) { return static_cast<WorkerCore&>(context); }

  Engine& engine() { return engine_; }
  EndpointTable& endpoints() { return endpoints_; }
  WorkerId id() const { return ticket_.worker; }
  WorkerCounters counters() const;

  // Stands for every operation that could not be allocated. The worker keeps a handle to it.
  Operation& out_of_memory() { return out_of_memory_; }

  // Not OK after Shutdown. Check it before calling any of the seven below.
  const Status& status() const { return status_; }

  Result<std::unique_ptr<ListenerCore>> Listen(std::string_view host_port);
  Result<std::unique_ptr<ListenerCore>> ListenWithoutPort();
  Result<WorkerAddress> Advertise();
  Result<Ref<EndpointCore>> Connect(Dialer::Plan plan, std::string_view host_port,
                                    const ConnectOptions& options);
  Result<Ref<EndpointCore>> Connect(const WorkerAddress& address, const ConnectOptions& options);
  RegionCore::Owner AsRegionOwner();
  void SetMessageHandler(HandlerId id, SharedHandler<UnexpectedMessage&> handler);

  // The way to a listener. It may block on a name, and touches nothing that changes.
  Result<std::unique_ptr<Dialer::Plan>> Resolve(std::string_view host_port);

  void Shutdown() noexcept;
  void OnOutOfMemory() noexcept override;
  void Retire();
  bool retired() const { return engine_.stopped(); }

  // Whether this is a copy in a forked child. Its descriptors have been closed, and its shared
  // memory is the parent's too, so the child's destructors must leave it alone.
  bool inherited() const { return fork_marker_.forked(); }

  // Null while the process uses no GPU.
  GpuDriver* gpu_driver() {
    if (copy_engine == nullptr && may_have_gpus()) LookForGpuDriver();
    return copy_engine != nullptr && copy_engine->driver().initialized() ? &copy_engine->driver()
                                                                         : nullptr;
  }
  // Whether that might not be null, and the same or whether it has threads. Each is one branch.
  bool may_have_gpus() const { return LibraryWatch::HasNews(libraries_.signal()); }
  bool has_threads_or_gpus() const { return LibraryWatch::HasNews(threads_or_gpus_); }

  // These two are the handles'. The first is null unless the settings have threads. The second is
  // the thread that is in a call otherwise, in a debug build.
  Sharing* sharing = nullptr;
  std::atomic<std::thread::id> caller;

 private:
  // The transport that "host:port" or "scheme://host:port" asks for.
  struct Bootstrap {
    Transport* transport = nullptr;
    std::string scheme;  // With its "://". Empty for the usual one.
    std::string_view host_port;
    std::span<const Candidate> candidates;
  };

  WorkerCore(Settings settings, Log log, const Platform& platform, const Ticket& ticket,
             ForkMarker fork_marker);
  ~WorkerCore() override = default;
  void Destroy() override {
    if (!inherited()) delete this;
  }

  WorkerId self() const override { return id(); }
  std::span<const Candidate> candidates() const override { return engine_.candidates(); }
  std::vector<Contact> JoinContacts(std::string_view home, bool same_host) override;
  bool HasOtherPorts(std::string_view home) const override { return engine_.HasOtherPorts(home); }
  std::span<Transport* const> OpenOtherPorts(std::string_view home) override {
    return engine_.OpenOtherPorts(home);
  }
  std::vector<Contact> JoinContacts(Transport& port) override {
    return acceptors_ ? acceptors_->JoinContacts(port, /*same_host=*/false)
                      : std::vector<Contact>();
  }

  std::variant<Key, Refusal> KeyFor(const Addressee& addressee) override;
  void OnJoin(IncomingConnection& incoming) override { endpoints_.Join(incoming); }

  Result<Bootstrap> FindBootstrap(std::string_view address) const;
  void Admit(std::unique_ptr<IncomingConnection> incoming);
  void Stop(const Status& cause, bool tell_peers) noexcept;
  void LookForGpuDriver();
  void LogSnapshot();
  void FollowSecretFile();

  const Ticket ticket_;
  const ForkMarker fork_marker_;
  LibraryWatch libraries_;
  LibraryWatch::Signal threads_or_gpus_ = &LibraryWatch::kAlways;
  Status status_;
  const Status shut_down_{Code::kAborted, "the worker was shut down"};
  CompletedOperation out_of_memory_{*this, {OutOfMemory().WithDelivery(Delivery::kUnknown)}};
  Timer snapshots_{timers, [this] { LogSnapshot(); }};
  Timer secret_file_{timers, [this] { FollowSecretFile(); }};
  Engine engine_{*this};
  AcceptContext accept_context_{*this, *this};
  EndpointTable endpoints_{*this, ticket_.worker};
  IntrusiveList<ListenerCore, ListenerCore> listeners_;
  std::optional<OwnAcceptors> acceptors_;  // Until it stops.
};

}  // namespace towline::core
