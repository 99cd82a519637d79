// Requests, and the queues that they report to.
#include <list>
#include <mutex>

#include "c/bridge.h"

using namespace towline;     // NOLINT(*-using-namespace)
using namespace towline::c;  // NOLINT(*-using-namespace)

struct towline_queue {
  struct Entry {
    void* context;
    Completion completion{};
  };
  // The requests that report to it share this.
  struct State {
    std::mutex mutex;
    std::list<Entry> entries;
  };

  const std::shared_ptr<State> state = std::make_shared<State>();
};

namespace {

// It also reports a failure.
towline_completion ToCompletion(const Completion& completion, void* context) {
  const Envelope& envelope = completion.envelope;
  return {.struct_size = sizeof(towline_completion),
          .context = context,
          .code = Report(completion.status),
          .delivery = static_cast<towline_delivery>(completion.status.delivery()),
          .fetched = completion.fetched,
          .tag = envelope.tag,
          .length = envelope.length,
          .source = static_cast<std::uint64_t>(envelope.source),
          .sender = static_cast<std::uint64_t>(envelope.sender),
          .immediate = envelope.immediate,
          .reserved = 0};
}

towline_code WhyNoRequest() {
  return towline_last_code() != TOWLINE_OK ? towline_last_code() : ReportNullHandle();
}

}  // namespace

bool towline_request_done(const towline_request* request) { return Of(request).done(); }

towline_code towline_request_wait(towline_request* request, towline_completion* completion) {
  return Guarded([&] {
    towline_completion done{};
    if (request != nullptr) {
      done = ToCompletion(request->value.Wait(), nullptr);
    } else {
      done.code = WhyNoRequest();
      done.delivery = towline_last_delivery();
    }
    if (completion != nullptr) WriteStruct(completion, done);
    return done.code;
  });
}

towline_code towline_request_finish(towline_request* request, towline_completion* completion) {
  const std::unique_ptr<towline_request> owned(request);
  return towline_request_wait(request, completion);
}

bool towline_request_wait_for(towline_request* request, int64_t timeout) {
  return Guarded([&] { return Of(request).WaitFor(Duration(timeout)); });
}

void towline_request_set_timeout(towline_request* request, int64_t timeout) {
  Of(request).SetTimeout(Duration(timeout));
}

void towline_request_cancel(towline_request* request) { Of(request).Cancel(); }

bool towline_request_try_cancel(towline_request* request) { return Of(request).TryCancel(); }

towline_code towline_request_on_complete(towline_request* request,
                                         void (*callback)(const towline_completion* completion),
                                         void* context) {
  if (request == nullptr) return WhyNoRequest();
  return Guarded([&] {
    const auto call = [callback, context](const Completion& completion) {
      const towline_completion done = ToCompletion(completion, context);
      callback(&done);
    };
    request->value.OnComplete(callback != nullptr ? call : Callback<const Completion&>());
    return TOWLINE_OK;
  });
}

towline_code towline_request_report_to(towline_request* request, towline_queue* queue,
                                       void* context) {
  if (request == nullptr) return WhyNoRequest();
  if (queue == nullptr) return ReportNullHandle();
  return Guarded([&] {
    // The entry is made now, so that no lack of memory can lose the completion.
    std::list<towline_queue::Entry> entry{{context}};
    request->value.OnComplete(
        [state = queue->state, entry = std::move(entry)](const Completion& completion) mutable {
          entry.front().completion = completion;
          const std::lock_guard lock(state->mutex);
          state->entries.splice(state->entries.end(), entry);
        });
    return TOWLINE_OK;
  });
}

void towline_request_free(towline_request* request) { delete request; }

towline_code towline_queue_create(towline_queue** queue) {
  return Guarded([&] {
    Required(queue) = nullptr;
    *queue = new towline_queue;
    return TOWLINE_OK;
  });
}

towline_code towline_queue_pop(towline_queue* queue, towline_completion* completion) {
  if (queue == nullptr) return ReportNullHandle();
  return Guarded([&] {
    SizeOf(completion);
    const std::lock_guard lock(queue->state->mutex);
    std::list<towline_queue::Entry>& entries = queue->state->entries;
    if (entries.empty()) return TOWLINE_NO_MESSAGE;
    WriteStruct(completion, ToCompletion(entries.front().completion, entries.front().context));
    entries.pop_front();
    return TOWLINE_OK;
  });
}

void towline_queue_free(towline_queue* queue) { delete queue; }
