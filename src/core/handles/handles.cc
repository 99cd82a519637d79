#include "core/handles/handles.h"

#include "absl/cleanup/cleanup.h"

namespace towline::core {
namespace {

// Ends a handle's hold on its worker, after `let_go` has ended its hold on the object.
template <typename LetGo>
inline void ReleaseHandle(Context& context, LetGo let_go) {
  WorkerCore& worker = WorkerCore::Of(context);
  if (worker.inherited()) return;
  Guarded(context, let_go);
  worker.Release();
}

}  // namespace

void Release::operator()(Context* context) const { WorkerCore::Of(*context).Release(); }

void Release::operator()(Operation* operation) const {
  ReleaseHandle(operation->context(), [operation] { operation->DropHandle(); });
}

void Release::operator()(UnexpectedMessage* message) const {
  ReleaseHandle(message->receiver.context(), [message] { message->receiver.Discard(*message); });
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
  ReleaseHandle(listener->context(), [listener] { delete listener; });
}

void Release::operator()(RegionCore* region) const {
  ReleaseHandle(region->context(), [region] { delete region; });
}

void Release::operator()(WorkerCore* worker) const {
  ReleaseHandle(*worker, [worker] { worker->Retire(); });
}

Result<Worker> Handles::MakeWorker(const WorkerOptions& options, const Platform& platform) {
  const Result<WorkerCore*> core = WorkerCore::Create(options, platform);
  if (!core.ok()) return core.status();
  Worker worker;
  worker.core_.reset(*core);
  return worker;
}

Status EmptyHandle(std::string_view type) {
  return {Code::kStaleHandle, Formatted("the %s is empty or has been moved from", type)};
}

Result<Envelope> ProbeEnvelope(Context& context, const Receiver* source, TagMatch match) {
  const Result<UnexpectedMessage*> found =
      Guarded(context, [&] { return Probe(context, source, match); });
  if (!found.ok()) return found.status();
  return (*found)->receiver.EnvelopeOf((*found)->header);
}

std::uint64_t DiscardMessages(Context& context, const Receiver* source, TagMatch match) {
  return Guarded(context, [&] { return DiscardMatching(context, source, match); });
}

Request ClaimMessage(Context& context, Receiver* source, TagMatch match, Message& message) {
  const auto hand_over = [](UnexpectedMessage& claimed, Message& handle) {
    handle = Handles::Wrap(claimed);
  };
  return Handles::Start(context,
                        [&] { return &PostClaim(context, source, match, {&message, hand_over}); });
}

}  // namespace towline::core
