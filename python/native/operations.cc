#include "operations.h"

#include <algorithm>
#include <mutex>

namespace towline::python {
namespace {

using Clock = std::chrono::steady_clock;

// How soon a wait notices Ctrl-C.
constexpr Duration kBetweenSignalChecks = std::chrono::milliseconds(100);

// One that the library completes. Its callback holds it, so it outlives Python's interest.
class Watched : public Operation {
 public:
  using Operation::Operation;

  bool Watch(Token token) final {
    token_ = token;
    return Done();
  }

 protected:
  void Signal() {
    if (const Token token = token_.exchange(0)) worker_->peers->ready->Add(token);
  }

 private:
  std::atomic<Token> token_ = 0;
};

class Plain final : public Watched {
 public:
  Plain(WorkerPtr worker, Request request, Yield yield, PinsPtr pins)
      : Watched(std::move(worker)),
        pins_(std::move(pins)),
        request_(std::move(request)),
        yield_(yield) {}
  ~Plain() override {
    if (seen_ || yield_ == Yield::kEnvelope || worker_->inherited() || !request_.done()) return;
    const Status status = request_.Wait().status;
    if (!status.ok() && status.code() != Code::kAborted) WarnLater(status);
  }

  void Start() {
    if (Done()) return;
    request_.OnComplete([this, keep_alive = shared_from_this()](const Completion&) { Signal(); });
  }

  bool Done() override {
    if (!request_.done()) return false;
    Unpin(pins_);
    return true;
  }
  void Cancel() override {
    seen_ = true;
    request_.Cancel();
  }
  void Ignore() override { seen_ = true; }
  void SetTimeout(Timeout timeout) override { request_.SetTimeout(timeout); }
  void WaitFor(Timeout timeout) override { request_.WaitFor(timeout); }
  Code code() override { return request_.Wait().status.code(); }
  nb::object TakeResult() override {
    seen_ = true;
    const Completion completion = request_.Wait();
    Check(completion.status);
    if (yield_ == Yield::kEnvelope) return EnvelopeTuple(completion.envelope);
    return yield_ == Yield::kFetched ? nb::cast(completion.fetched) : nb::none();
  }

 private:
  PinsPtr pins_;
  Request request_;
  const Yield yield_;
  bool seen_ = false;
};

// The claim, and then the receive, are each a stage. Whoever first sees one done starts the next.
class Claiming final : public Watched {
 public:
  Claiming(WorkerPtr worker, bool receives) : Watched(std::move(worker)), receives_(receives) {}
  ~Claiming() override {
    if (!handed_over_ && !worker_->inherited()) message_->PutBack();
  }

  void Start(const std::function<Request(Message&)>& claim) {
    const std::lock_guard lock(mutex_);
    Begin(claim(*message_));
    Advance();
  }

  bool Done() override {
    const std::lock_guard lock(mutex_);
    Advance();
    return outcome_.has_value();
  }
  void Cancel() override {
    const std::lock_guard lock(mutex_);
    for (; !outcome_; Advance()) stage_->Cancel();
  }
  void SetTimeout(Timeout timeout) override {
    const std::lock_guard lock(mutex_);
    timeout_start_ = Clock::now();
    timeout_ = std::max<Duration>(timeout, Duration());
    stage_->SetTimeout(timeout);
  }
  void WaitFor(Timeout timeout) override {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Request> stage = stage_;
    lock.unlock();
    stage->WaitFor(timeout);
  }
  Code code() override { return outcome_->status.code(); }
  nb::object TakeResult() override {
    Check(outcome_->status);
    const Envelope& envelope = outcome_->envelope;
    if (receives_)
      return EnvelopeTuple(envelope) +
             nb::make_tuple(ViewOf({data_.get(), envelope.length}, data_));
    handed_over_ = true;
    return nb::cast(Owned<Message>{worker_, message_});
  }

 private:
  void Begin(Request request) {
    stage_ = std::make_shared<Request>(std::move(request));
    if (stage_->done()) return;
    if (timeout_ != kForever) stage_->SetTimeout(timeout_ - (Clock::now() - timeout_start_));
    stage_->OnComplete([this, keep_alive = shared_from_this()](const Completion&) { Done(); });
  }

  void Advance() {
    while (!outcome_ && stage_->done()) {
      const Completion completion = stage_->Wait();
      if (!completion.ok() || !receives_ || data_ != nullptr) return Finish(completion);
      const std::uint64_t length = completion.envelope.length;
      const Result<std::shared_ptr<std::byte>> memory = AllocateMessage(length);
      if (!memory.ok()) return Finish({memory.status()});
      data_ = *memory;
      Begin(message_->Receive(MutableBytes(data_.get(), length)));
    }
  }

  void Finish(const Completion& completion) {
    if (receives_) message_->PutBack();  // Only after a failure is there anything to put back.
    outcome_ = completion;
    Signal();
  }

  const bool receives_;
  std::recursive_mutex mutex_;  // Once the worker is gone, OnComplete calls back at once.
  const std::shared_ptr<Message> message_ = std::make_shared<Message>();
  bool handed_over_ = false;
  std::shared_ptr<std::byte> data_;
  std::shared_ptr<Request> stage_;
  Clock::time_point timeout_start_;
  Duration timeout_ = kForever;
  std::optional<Completion> outcome_;
};

Operation& Checked(const OperationHandle& handle) {
  handle.operation->worker().CheckProcess();
  return *handle.operation;
}

bool WaitFor(Operation& operation, Duration timeout) {
  if (operation.Done()) return true;
  const Clock::time_point start = Clock::now();
  for (Duration left = std::max(timeout, Duration());;) {
    Blocking([&] { operation.WaitFor(std::min(left, kBetweenSignalChecks)); });
    NeedsGil::DeletePending();
    if (operation.Done()) return true;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (timeout <= Clock::now() - start) return false;
    left = timeout - (Clock::now() - start);
  }
}

nb::object Wait(Operation& operation, Timeout timeout) {
  if (!operation.Done()) {
    if (timeout != kForever) operation.SetTimeout(timeout);
    // After the timeout, the library needs a moment to act on it.
    if (!WaitFor(operation, timeout)) WaitFor(operation, kForever);
  }
  return operation.TakeResult();
}

}  // namespace

nb::tuple EnvelopeTuple(const Envelope& envelope) {
  return nb::make_tuple(envelope.tag, envelope.length, envelope.immediate,
                        static_cast<std::uint64_t>(envelope.source),
                        static_cast<std::uint64_t>(envelope.sender));
}

OperationHandle Track(WorkerPtr worker, Request request, Yield yield, PinsPtr pins) {
  NeedsGil::DeletePending();
  auto operation =
      std::make_shared<Plain>(std::move(worker), std::move(request), yield, std::move(pins));
  operation->Start();
  return {std::move(operation)};
}

OperationHandle StartClaim(WorkerPtr worker, const std::function<Request(Message&)>& claim,
                           bool receives) {
  auto operation = std::make_shared<Claiming>(std::move(worker), receives);
  operation->Start(claim);
  return {std::move(operation)};
}

void BindOperations(nb::module_& module) {
  using Handle = const OperationHandle&;
  nb::class_<OperationHandle>(module, "Operation")
      .def("done", [](Handle handle) { return Checked(handle).Done(); })
      .def("cancel", [](Handle handle) { Checked(handle).Cancel(); })
      .def("ignore", [](Handle handle) { handle.operation->Ignore(); })
      .def("watch", [](Handle handle, Token token) { return Checked(handle).Watch(token); })
      .def(
          "set_timeout",
          [](Handle handle, nb::handle seconds) { Checked(handle).SetTimeout(TimeoutOf(seconds)); },
          nb::arg().none())
      .def("cancelled",
           [](Handle handle) {
             return Checked(handle).Done() && Checked(handle).code() == Code::kCancelled;
           })
      .def("wait_for",
           [](Handle handle, nb::handle seconds) {
             return WaitFor(Checked(handle), TimeoutOf(seconds));
           })
      .def(
          "wait",
          [](Handle handle, nb::handle seconds) {
            return Wait(Checked(handle), TimeoutOf(seconds));
          },
          nb::arg().none());
}

}  // namespace towline::python
