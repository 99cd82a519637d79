// The bridge between the public handles and the core.
#pragma once

#include <memory>
#include <new>
#include <type_traits>
#include <utility>

#include "core/handles/worker_lock.h"
#include "core/protocol/posting.h"
#include "core/worker/worker_core.h"
#include "towline/towline.h"

namespace towline::core {

// Makes public handles of the core's objects. Each Wrap takes over the count or the ownership that
// its argument comes with, and adds a reference to the worker.
struct Handles {
  static Request Wrap(Operation& operation) {
    return Hold(&Request::operation_, operation, operation.context());
  }
  static Message Wrap(UnexpectedMessage& claimed) {
    return Hold(&Message::message_, claimed, claimed.receiver.context());
  }
  // The handle must have been counted.
  static Endpoint Wrap(EndpointCore& endpoint) {
    endpoint.Retain();
    return Hold(&Endpoint::core_, endpoint, endpoint.context());
  }
  static Listener Wrap(std::unique_ptr<ListenerCore> listener) {
    Context& context = listener->context();
    return Hold(&Listener::core_, *listener.release(), context);
  }
  static ConnectionRequest Wrap(std::unique_ptr<IncomingConnection> incoming) {
    Context& context = incoming->context();
    return Hold(&ConnectionRequest::incoming_, *incoming.release(), context);
  }
  static Region Wrap(std::unique_ptr<RegionCore> region) {
    Context& context = region->context();
    return Hold(&Region::core_, *region.release(), context);
  }
  static RemoteKey Wrap(const RegionKey& contents) {
    RemoteKey key;
    key.bytes_ = contents.Encode();
    return key;
  }
  static Address Wrap(const WorkerAddress& contents) {
    Address address;
    address.bytes_ = contents.Encode();
    return address;
  }

  // Runs the body of a public call that returns a Request. The body returns its operation, or null
  // if it has succeeded at once, and may take the Envelope or the fetched value to set in that
  // case. If memory runs out, the worker fails and the Request says so (G8).
  template <typename Body>
  static Request Start(Context& context, Body body) {
    const WorkerLock lock(context);
    return StartLocked(context, body);
  }
  template <typename Body>
  [[gnu::always_inline]] static Request StartLocked(Context& context, Body body) {
    Request request;
    Operation* operation = nullptr;
    try {
      if constexpr (std::is_invocable_v<Body, Envelope&>) {
        operation = body(request.envelope_);
      } else if constexpr (std::is_invocable_v<Body, std::uint64_t&>) {
        operation = body(request.fetched_);
      } else {
        operation = body();
      }
    } catch (const std::bad_alloc&) {
      context.OnOutOfMemory();
      operation = &WorkerCore::Of(context).out_of_memory();
      operation->AddHandle();
    }
    WorkerCore::Of(context).Retain();
    // Unlike reset, this does not look for something to release in the empty handle.
    if (operation != nullptr) {
      std::construct_at(&request.operation_, operation);
    } else {
      std::construct_at(&request.succeeded_on_, &context);
    }
    return request;
  }

  static Result<Worker> MakeWorker(const WorkerOptions& options, const Platform& platform);
  static WorkerCore& CoreOf(const Worker& worker) { return *worker.core_; }

 private:
  template <typename Public, typename Core>
  [[gnu::always_inline]] static Public Hold(Handle<Core> Public::* member, Core& core,
                                            Context& context) {
    WorkerCore::Of(context).Retain();
    Public handle;
    (handle.*member).reset(&core);
    return handle;
  }
};

// Runs the body of a public call that returns no Request. If memory runs out, the worker fails.
template <typename Body>
[[gnu::always_inline]] inline auto Guarded(Context& context, Body body) -> decltype(body()) {
  using Returned = decltype(body());
  try {
    return body();
  } catch (const std::bad_alloc&) {
    context.OnOutOfMemory();
    if constexpr (std::is_constructible_v<Returned, Status>) {
      return OutOfMemory();
    } else {
      return Returned();
    }
  }
}

// The same for a call that does nothing else, with the lock.
template <typename Body>
[[gnu::always_inline]] inline auto Locked(Context& context, Body body) -> decltype(body()) {
  const WorkerLock lock(context);
  return Guarded(context, body);
}

// For a call that changes nothing, and so may let std::bad_alloc through.
template <typename Body>
auto Inspect(Context& context, Body body) {
  const WorkerLock lock(context, Effect::kReads);
  return body();
}

// As Worker::Post.
void Post(WorkerCore& worker, Callback<> task);

// What the methods of an empty handle return.
Status EmptyHandle(std::string_view type);

// Probe and Discard, for a worker or (with a `source`) an endpoint.
Result<Envelope> ProbeEnvelope(Context& context, const Receiver* source, TagMatch match);
std::uint64_t DiscardMessages(Context& context, const Receiver* source, TagMatch match);

// The same for Claim. It needs the lock.
Operation& ClaimInto(Message& message, Context& context, Receiver* source, TagMatch match);

}  // namespace towline::core
