// Streams and events.

#include <thread>
#include <utility>

#include "cuda_model/state.h"

struct CUevent_st {
  CUcontext context = nullptr;
  std::shared_ptr<towline::cuda_model::Stream> stream{};  // Null until it is recorded.
  std::uint64_t position = 0;
  int queries = 0;
};

namespace towline::cuda_model {
namespace {

constexpr std::chrono::milliseconds kDelay(2);
constexpr int kQueriesInVain = 2;

struct Handles {
  std::map<CUstream, std::shared_ptr<Stream>> streams;
  std::map<CUevent, std::unique_ptr<CUevent_st>> events;
};

Handles& Live() {
  static auto& handles = *new Handles;
  return handles;
}

// NOLINTNEXTLINE(*-non-const-global-variables)
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

std::shared_ptr<Stream> NewStream() {
  auto stream = std::make_shared<Stream>();
  stream->context = CurrentContext();
  stream->id = ++Model().last_id;
  return stream;
}

CUevent_st& EventOf(CUevent handle) {
  if (!Live().events.contains(handle)) Violation("an event is used that does not exist");
  return *handle;
}

std::uint64_t End(const Stream& stream) { return stream.done + stream.work.size(); }

// Does its copies up to `position`, as far as nothing holds them up.
void Advance(Stream& stream, std::uint64_t position) {  // NOLINT(misc-no-recursion)
  while (stream.done < position && !stream.work.front().host_function) {
    const Stream::Work& work = stream.work.front();
    if (work.awaited != nullptr) {
      Advance(*work.awaited, work.position);
      if (work.awaited->done < work.position) return;
    }
    if (work.copy && stream.context->error == CUDA_SUCCESS) stream.context->error = Fault("copy");
    if (work.copy && stream.context->error == CUDA_SUCCESS) work.copy();
    stream.work.pop_front();
    ++stream.done;
  }
}

// The stream's own thread, which ends once it has had no work for a while.
void Run(const std::shared_ptr<Stream>& stream) {
  Lock lock(Model().mutex);
  for (int idle = 0; idle < 10 || !stream->work.empty(); ++idle) {
    while (!stream->work.empty() && stream->work.front().due <= std::chrono::steady_clock::now()) {
      const std::uint64_t before = stream->done;
      if (const auto function = stream->work.front().host_function) {
        lock.unlock();
        {
          static std::mutex one_at_a_time;
          const std::lock_guard turn(one_at_a_time);
          function();
        }
        lock.lock();
        stream->work.pop_front();
        ++stream->done;
      } else {
        Advance(*stream, before + 1);
      }
      Model().changed.notify_all();
      if (stream->done == before) break;
    }
    if (!stream->work.empty()) idle = 0;
    Model().changed.wait_for(lock, kDelay / 2);
  }
  stream->has_thread = false;
}

CUresult AwaitPosition(Lock& lock, Stream& stream, std::uint64_t position) {
  const std::shared_ptr<Stream> kept = stream.shared_from_this();
  for (Advance(stream, position); stream.done < position; Advance(stream, position)) {
    stream.work.front().due = {};
    Model().changed.notify_all();
    Model().changed.wait_for(lock, kDelay);
  }
  return stream.context->error;
}

// As during a capture in the global mode, by any thread.
void CheckUnsafeCall() {
  for (const auto& [handle, stream] : Live().streams) {
    if (stream->capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
      Violation("a call has spoilt the capture of a graph");
    }
  }
}

}  // namespace

Stream& StreamOf(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY) {
    std::shared_ptr<Stream>& stream = CurrentContext()->default_stream;
    return *(stream != nullptr ? stream : stream = NewStream());
  }
  const auto found = Live().streams.find(handle);
  if (found == Live().streams.end()) Violation("a stream is used that does not exist");
  return *found->second;
}

void Enqueue(Stream& stream, Stream::Work work) {
  work.due = std::chrono::steady_clock::now() + kDelay;
  stream.work.push_back(std::move(work));
  if (!std::exchange(stream.has_thread, true)) std::thread(Run, stream.shared_from_this()).detach();
}

CUresult Synchronize(Lock& lock, Stream& stream) {
  return AwaitPosition(lock, stream, End(stream));
}

void SynchronizeAll(Lock& lock, CUcontext context) {
  ++Model().blocking_calls;
  if (context->default_stream != nullptr) Synchronize(lock, *context->default_stream);
  for (const auto& [handle, stream] : std::map(Live().streams)) {
    if (stream->context == context) Synchronize(lock, *stream);
  }
  --Model().blocking_calls;
  Model().changed.notify_all();
}

void DestroyStreamsOf(Lock& lock, CUcontext context) {
  SynchronizeAll(lock, context);
  Model().counts["streams"] -= static_cast<std::int64_t>(std::erase_if(
      Live().streams, [context](const auto& stream) { return stream.second->context == context; }));
  Model().counts["events"] -= static_cast<std::int64_t>(std::erase_if(
      Live().events, [context](const auto& event) { return event.second->context == context; }));
}

extern "C" {

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return Call(__func__, Needs::kContext, [&] {
    if (flags != CU_STREAM_NON_BLOCKING) Violation("the model has only non-blocking streams");
    std::shared_ptr<Stream> stream = NewStream();
    *handle = reinterpret_cast<CUstream>(stream.get());
    Live().streams[*handle] = std::move(stream);
    ++Model().counts["streams"];
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  return Call(__func__, Needs::kInit, [&] {
    StreamOf(handle);
    Model().counts["streams"] -= static_cast<std::int64_t>(Live().streams.erase(handle));
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  const bool is_default = handle == nullptr || handle == CU_STREAM_LEGACY;
  return Call(__func__, is_default ? Needs::kContext : Needs::kInit, [&] {
    *context = StreamOf(handle).context;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {  // NOLINT(google-runtime-int)
  return Call(__func__, Needs::kContext, [&] {
    *id = StreamOf(handle).id;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamQuery(CUstream handle) {
  return Call(__func__, Needs::kContext, [&] {
    CheckUnsafeCall();
    if (StreamOf(handle).capturing) Violation("a query has spoilt the capture of a graph");
    return StreamOf(handle).work.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return Call(__func__, Needs::kInit,
              [&](Lock& lock) { return Synchronize(lock, StreamOf(handle)); });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned) {
  return Call(__func__, Needs::kContext, [&] {
    Enqueue(StreamOf(handle), {.awaited = EventOf(event).stream, .position = event->position});
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamAddCallback(CUstream handle, CUstreamCallback callback, void* argument, unsigned) {
  return Call(__func__, Needs::kContext, [&] {
    Enqueue(StreamOf(handle), {.host_function = [=] { callback(handle, CUDA_SUCCESS, argument); }});
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode) {
  return Call(__func__, Needs::kContext, [&] {
    StreamOf(handle).capturing = true;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return Call(__func__, Needs::kContext, [&] {
    StreamOf(handle).capturing = false;
    *graph = nullptr;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return Call(__func__, Needs::kContext, [&] {
    *status = StreamOf(handle).capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                         : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* handle, unsigned) {
  return Call(__func__, Needs::kContext, [&] {
    auto event = std::make_unique<CUevent_st>(CUevent_st{CurrentContext()});
    *handle = event.get();
    Live().events[*handle] = std::move(event);
    ++Model().counts["events"];
    return CUDA_SUCCESS;
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return Call(__func__, Needs::kInit, [&] {
    EventOf(handle);
    Model().counts["events"] -= static_cast<std::int64_t>(Live().events.erase(handle));
    return CUDA_SUCCESS;
  });
}

CUresult cuEventRecord(CUevent handle, CUstream on) {
  return Call(__func__, Needs::kContext, [&] {
    CUevent_st& event = EventOf(handle);
    Stream& stream = StreamOf(on);
    if (event.context != stream.context) return CUDA_ERROR_INVALID_HANDLE;
    event = {event.context, stream.shared_from_this(), End(stream)};
    return CUDA_SUCCESS;
  });
}

CUresult cuEventQuery(CUevent handle) {
  return Call(__func__, Needs::kInit, [&] {
    CheckUnsafeCall();
    CUevent_st& event = EventOf(handle);
    if (event.stream == nullptr) return CUDA_SUCCESS;
    // Even if the stream's thread has got there, so that a test can catch a transfer half done.
    if (++event.queries <= kQueriesInVain) return CUDA_ERROR_NOT_READY;
    Advance(*event.stream, event.position);
    return event.stream->done < event.position ? CUDA_ERROR_NOT_READY : event.context->error;
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return Call(__func__, Needs::kInit, [&](Lock& lock) {
    CheckUnsafeCall();
    const CUevent_st& event = EventOf(handle);
    return event.stream == nullptr ? CUDA_SUCCESS
                                   : AwaitPosition(lock, *event.stream, event.position);
  });
}

}  // extern "C"
}  // namespace towline::cuda_model
