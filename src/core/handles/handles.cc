#include "core/handles/handles.h"

#include "absl/cleanup/cleanup.h"

namespace towline::core {
namespace {

// Ends a handle's hold on its worker, after `let_go` has ended its hold on the object.
template <typename LetGo>
[[gnu::always_inline]] inline void ReleaseLocked(Context& context, LetGo let_go) {
  Guarded(context, let_go);
  WorkerCore::Of(context).Release();
}

// In a forked child, a thread that is not there may hold the lock.
bool IsInherited(Context& context) { return WorkerCore::Of(context).inherited(); }

template <typename LetGo>
void ReleaseHandle(Context& context, LetGo let_go, Effect effect = Effect::kChanges) {
  if (IsInherited(context)) return;
  const WorkerLock lock(context, effect);
  ReleaseLocked(context, let_go);
}

[[gnu::noinline]] void ReleaseWithLock(Context& context) {
  ReleaseHandle(context, [] {}, Effect::kReads);
}

[[gnu::noinline]] void ReleaseAmongThreads(Context& context) {
  Sharing* sharing = WorkerCore::Of(context).sharing;
  if (sharing == nullptr || !sharing->TryRelease()) ReleaseWithLock(context);
}

[[gnu::noinline]] void ReleaseWithLock(Operation& operation) {
  Sharing* sharing = WorkerCore::Of(operation.context()).sharing;
  const auto let_go = [&] {
    // Most are done, and no sleeping thread needs to hear of those.
    if (sharing != nullptr && !operation.done()) sharing->waiters().OnChange();
    operation.DropHandle();
  };
  ReleaseHandle(operation.context(), let_go, Effect::kReads);
}

[[gnu::always_inline]] inline void ReleaseMessage(UnexpectedMessage& message) {
  ReleaseLocked(message.receiver.context(), [&message] { message.receiver.Discard(message); });
}

}  // namespace

void Release::operator()(Context* context) const {
  NeedsLock(*context) ? ReleaseAmongThreads(*context) : WorkerCore::Of(*context).Release();
}

void Release::operator()(Operation* operation) const {
  Context& context = operation->context();
  if (NeedsLock(context)) return ReleaseWithLock(*operation);
  if (!IsInherited(context)) ReleaseLocked(context, [operation] { operation->DropHandle(); });
}

void Release::operator()(UnexpectedMessage* message) const {
  if (!IsInherited(message->receiver.context())) WithLock<ReleaseMessage>::Call(*message);
}

void Release::operator()(EndpointCore* endpoint) const {
  ReleaseHandle(endpoint->context(), [endpoint] {
    const absl::Cleanup release = [endpoint] { endpoint->Release(); };
    endpoint->DropHandle();
  });
}

void Release::operator()(IncomingConnection* incoming) const {
  ReleaseHandle(incoming->context(), [incoming] {
    std::unique_ptr<IncomingConnection>(incoming)->Refuse(Refusal::kRejected);
  });
}

void Release::operator()(ListenerCore* listener) const {
  WorkerCore& worker = WorkerCore::Of(listener->context());
  ReleaseHandle(worker, [&worker, listener] {
    const std::unique_ptr<ListenerCore> owned(listener);
    if (worker.sharing == nullptr) return;
    listener->Stop();
    worker.sharing->AwaitReturnOf({listener});
  });
}

void Release::operator()(RegionCore* region) const {
  ReleaseHandle(region->context(), [region] { delete region; });
}

void Release::operator()(WorkerCore* worker) const {
  ReleaseHandle(*worker, [worker] {
    const absl::Cleanup close = [worker] {
      if (worker->sharing != nullptr) worker->sharing->Close();
    };
    worker->Retire();
  });
}

Result<Worker> Handles::MakeWorker(const WorkerOptions& options, const Platform& platform) {
  const Result<WorkerCore*> core = WorkerCore::Create(options, platform);
  if (!core.ok()) return core.status();
  Worker worker;
  worker.core_.reset(*core);
  if ((*core)->settings.has_threads()) {
    if (Status status = Sharing::Attach(**core); !status.ok()) return status;
  }
  return worker;
}

void Post(WorkerCore& worker, Callback<> task) {
  if (worker.sharing != nullptr) return worker.sharing->Post(std::move(task));
  worker.engine().mailbox().Post(std::move(task));
}

Status EmptyHandle(std::string_view type) {
  return {Code::kStaleHandle, Formatted("the %s is empty or has been moved from", type)};
}

Result<Envelope> ProbeEnvelope(Context& context, const Receiver* source, TagMatch match) {
  const WorkerLock lock(context);
  const Result<UnexpectedMessage*> found =
      Guarded(context, [&] { return Probe(context, source, match); });
  if (!found.ok()) return found.status();
  return (*found)->receiver.EnvelopeOf((*found)->header);
}

std::uint64_t DiscardMessages(Context& context, const Receiver* source, TagMatch match) {
  return Locked(context, [&] { return DiscardMatching(context, source, match); });
}

Operation& ClaimInto(Message& message, Context& context, Receiver* source, TagMatch match) {
  context.hand_over = [](UnexpectedMessage& claimed, Message& handle) {
    handle = Handles::Wrap(claimed);
  };
  return PostClaim(context, source, match, message);
}

}  // namespace towline::core
