// Workers, their options and their listeners.
#include <new>
#include <string>

#include "c/messages.h"

using namespace towline;     // NOLINT(*-using-namespace)
using namespace towline::c;  // NOLINT(*-using-namespace)

static_assert(TOWLINE_LOG_DEBUG == static_cast<int>(LogLevel::kDebug));

namespace {

// A handler that gives the application a new handle each time. Without memory for that, the worker
// fails, as it would in C++, so that nothing is dropped unseen.
template <typename Handle, typename Value = decltype(Handle::value)>
Callback<Value> HandlerOf(towline_worker* worker, void (*handler)(void*, Handle*), void* context) {
  if (handler == nullptr) return {};
  return [=](Value value) {
    auto* handle = new (std::nothrow) Handle;
    if (handle == nullptr) return worker->value.Shutdown();
    handle->value = std::move(value);
    handler(context, handle);
  };
}

ConnectOptions ConnectOptionsOf(const towline_connect_options* theirs) {
  const towline_connect_options options = ReadStruct(theirs);
  return {.private_data = BytesAt(options.private_data, options.private_data_size),
          .timeout = UnlessZero(options.timeout)};
}

}  // namespace

towline_code towline_options_create(towline_options** options) {
  return Create(options, [] { return WorkerOptions(); });
}

towline_code towline_options_set(towline_options* options, const char* name, const char* value) {
  if (options == nullptr) return ReportNullHandle();
  return Guarded([&] { return Report(options->value.Set(TextAt(name), TextAt(value))); });
}

towline_code towline_options_set_log_sink(towline_options* options,
                                          void (*sink)(void* context, towline_log_level level,
                                                       const char* line),
                                          void* context) {
  if (options == nullptr) return ReportNullHandle();
  return Guarded([&] {
    options->value.log_sink = nullptr;
    if (sink == nullptr) return TOWLINE_OK;
    options->value.log_sink = [sink, context](LogLevel level, std::string_view line) {
      sink(context, static_cast<towline_log_level>(level), std::string(line).c_str());
    };
    return TOWLINE_OK;
  });
}

void towline_options_free(towline_options* options) { delete options; }

towline_code towline_worker_create(const towline_options* options, towline_worker** worker) {
  return Create(worker, [&] { return Worker::Create(Of(options)); });
}

void towline_worker_shutdown(towline_worker* worker) { Of(worker).Shutdown(); }

void towline_worker_free(towline_worker* worker) {
  if (worker != nullptr && &worker->value == &worker->owned) delete worker;
}

towline_code towline_worker_listen(towline_worker* worker, const char* host_port,
                                   void (*on_request)(void* context,
                                                      towline_connection_request* request),
                                   void* context, towline_listener** listener) {
  return Create(listener, [&] {
    Callback<ConnectionRequest> handler = HandlerOf(worker, on_request, context);
    return host_port != nullptr ? Of(worker).Listen(host_port, std::move(handler))
                                : Of(worker).Listen(std::move(handler));
  });
}

towline_code towline_worker_connect(towline_worker* worker, const char* host_port,
                                    const towline_connect_options* options,
                                    towline_endpoint** endpoint) {
  return Create(endpoint,
                [&] { return Of(worker).Connect(TextAt(host_port), ConnectOptionsOf(options)); });
}

towline_code towline_worker_advertise(towline_worker* worker, towline_address** address) {
  return Create(address, [&] { return Of(worker).Advertise(); });
}

towline_code towline_worker_connect_address(towline_worker* worker, const towline_address* address,
                                            const towline_connect_options* options,
                                            towline_endpoint** endpoint) {
  return Create(endpoint, [&] {
    return Of(worker).Connect(Required(address).value, ConnectOptionsOf(options));
  });
}

void towline_worker_on_endpoint(towline_worker* worker,
                                void (*handler)(void* context, towline_endpoint* endpoint),
                                void* context) {
  Of(worker).OnEndpoint(HandlerOf(worker, handler, context));
}

towline_code towline_worker_find_endpoint(towline_worker* worker, uint64_t id,
                                          towline_endpoint** endpoint) {
  return Create(endpoint, [&] { return Of(worker).FindEndpoint(EndpointId{id}); });
}

towline_code towline_worker_endpoints(towline_worker* worker,
                                      void (*visit)(void* context, towline_endpoint* endpoint),
                                      void* context) {
  if (visit == nullptr) return ReportInvalid("the function to call is NULL");
  return Guarded([&] {
    Result<std::vector<Endpoint>> all = Of(worker).Endpoints();
    for (Endpoint& endpoint : *all) visit(context, new towline_endpoint{{std::move(endpoint)}});
    return Report(all.status());
  });
}

towline_request* towline_worker_receive(towline_worker* worker, uint64_t tag, uint64_t mask,
                                        void* buffer, size_t size) {
  return Receive(worker, {tag, mask}, buffer, size);
}

towline_request* towline_worker_receive_list(towline_worker* worker, uint64_t tag, uint64_t mask,
                                             const towline_buffer* buffers, size_t count,
                                             const towline_receive_options* options) {
  return ReceiveList(worker, {tag, mask}, buffers, count, options);
}

towline_code towline_worker_probe(towline_worker* worker, uint64_t tag, uint64_t mask,
                                  towline_envelope* envelope) {
  return Probe(worker, {tag, mask}, envelope);
}

towline_request* towline_worker_claim(towline_worker* worker, uint64_t tag, uint64_t mask,
                                      towline_message* message) {
  return Claim(worker, {tag, mask}, message);
}

uint64_t towline_worker_discard(towline_worker* worker, uint64_t tag, uint64_t mask) {
  return Of(worker).Discard({tag, mask});
}

void towline_worker_on_active_message(towline_worker* worker, uint32_t id,
                                      void (*handler)(void* context, towline_message* message),
                                      void* context) {
  Of(worker).OnActiveMessage(id, HandlerOf(worker, handler, context));
}

bool towline_worker_progress(towline_worker* worker) {
  return Guarded([&] { return Of(worker).Progress(); });
}

bool towline_worker_wait(towline_worker* worker, int64_t timeout) {
  return Guarded([&] { return Of(worker).Wait(Duration(timeout)); });
}

int towline_worker_fd(const towline_worker* worker) { return Of(worker).fd(); }

bool towline_worker_arm(towline_worker* worker) { return Of(worker).Arm(); }

int64_t towline_worker_spin_time(towline_worker* worker) { return Of(worker).SpinTime().count(); }

towline_code towline_worker_post(towline_worker* worker, void (*task)(void* context),
                                 void* context) {
  if (worker == nullptr) return ReportNullHandle();
  if (task == nullptr) return ReportInvalid("the task is NULL");
  return Guarded([&] {
    worker->value.Post([task, context] { task(context); });
    return TOWLINE_OK;
  });
}

void towline_worker_wake(towline_worker* worker) { Of(worker).Wake(); }

bool towline_worker_has_secret(const towline_worker* worker) { return Of(worker).has_secret(); }

towline_code towline_worker_set_secret(towline_worker* worker, const char* secret) {
  return Guarded([&] { return Report(Of(worker).SetSecret(TextAt(secret))); });
}

uint64_t towline_worker_id(const towline_worker* worker) {
  return static_cast<uint64_t>(Of(worker).id());
}

towline_code towline_worker_counters(const towline_worker* worker, towline_counters* counters) {
  if (worker == nullptr) return ReportNullHandle();
  return Guarded([&] { return WriteCounters(counters, worker->value.counters()); });
}

size_t towline_worker_snapshot(const towline_worker* worker, towline_snapshot_format format,
                               char* text, size_t capacity) {
  return WriteText(text, capacity, [&] {
    return Of(worker).Snapshot(
        EnumOf(format, SnapshotFormat::kJson, "there is no such towline_snapshot_format"));
  });
}

size_t towline_listener_host_port(const towline_listener* listener, char* text, size_t capacity) {
  return WriteText(text, capacity, [&] { return Of(listener).host_port(); });
}

uint16_t towline_listener_port(const towline_listener* listener) { return Of(listener).port(); }

void towline_listener_free(towline_listener* listener) { delete listener; }

uint64_t towline_connection_request_peer(const towline_connection_request* request) {
  return static_cast<uint64_t>(Of(request).peer());
}

size_t towline_connection_request_peer_name(const towline_connection_request* request, char* text,
                                            size_t capacity) {
  return WriteText(text, capacity, [&] { return Of(request).peer_name(); });
}

const void* towline_connection_request_private_data(const towline_connection_request* request,
                                                    size_t* size) {
  return DataOf(Of(request).private_data(), size);
}

towline_code towline_connection_request_accept(towline_connection_request* request,
                                               towline_endpoint** endpoint) {
  return Create(endpoint, [&]() -> Result<Endpoint> {
    Endpoint accepted = request != nullptr ? request->value.Accept() : Endpoint();
    if (!accepted)
      return Status(Code::kStaleHandle,
                    "the request has been answered, or its worker has failed or gone");
    return accepted;
  });
}

void towline_connection_request_reject(towline_connection_request* request, const char* reason) {
  if (request != nullptr) request->value.Reject(reason == nullptr ? "" : reason);
}

towline_code towline_connection_request_hand_to(towline_connection_request* request,
                                                const towline_listener* listener) {
  return Report(Of(request).HandTo(Of(listener)));
}

void towline_connection_request_free(towline_connection_request* request) { delete request; }
