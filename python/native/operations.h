// What Python's Request holds.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>

#include "buffers.h"
#include "worker.h"

namespace towline::python {

// All of its methods need the interpreter's lock, unless they say otherwise.
class Operation : public std::enable_shared_from_this<Operation> {
 public:
  explicit Operation(WorkerPtr worker) : worker_(std::move(worker)) {}
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  WorkerState& worker() const { return *worker_; }

  virtual bool Done() = 0;
  virtual void Cancel() = 0;
  // Nobody needs to be warned if it fails unseen.
  virtual void Ignore() {}
  virtual void SetTimeout(Timeout timeout) = 0;
  // Without the interpreter's lock. It may return sooner.
  virtual void WaitFor(Timeout timeout) = 0;
  // Returns whether it is done. If not, the token will be among the worker's ready ones.
  virtual bool Watch(Token token) = 0;
  // These two are for one that is done. The second raises its failure.
  virtual Code code() = 0;
  virtual nb::object TakeResult() = 0;

 protected:
  const WorkerPtr worker_;
};

// A wrapper, so that Python's object and the library's callback can each have a count of their own.
struct OperationHandle {
  std::shared_ptr<Operation> operation;
};

// What a plain Request gives Python.
enum class Yield : std::uint8_t { kNothing, kEnvelope, kFetched };

OperationHandle Track(WorkerPtr worker, Request request, Yield yield, PinsPtr pins = {});

// Starts a claim. With `receives` it goes on to receive the message into memory
// of its own, and otherwise yields it.
OperationHandle StartClaim(WorkerPtr worker, const std::function<Request(Message&)>& claim,
                           bool receives);

nb::tuple EnvelopeTuple(const Envelope& envelope);

// A buffer, or a list or tuple of them.
template <typename Span>
std::vector<Span> PinAll(Pins& pins, nb::handle buffers, Use use) {
  if (!nb::isinstance<nb::list>(buffers) && !nb::isinstance<nb::tuple>(buffers))
    return {pins.Add(buffers, use)};
  std::vector<Span> spans;
  for (const nb::handle buffer : buffers) spans.push_back(pins.Add(buffer, use));
  return spans;
}

// The calls that receive, for a Worker or an Endpoint. `get` returns a pointer to that.
template <typename Class, typename Get>
void BindReceives(Class& bound, Get get) {
  using Self = typename Class::Type;
  const auto match_of = [](nb::handle tag, nb::handle mask) {
    if (tag.is_none()) return kAnyTag;
    return TagMatch(Unsigned(tag, "tag"), mask.is_none() ? ~Tag{0} : Unsigned(mask, "mask"));
  };
  const auto any = nb::arg().none();
  bound.def(
      "receive",
      [=](Self& self, nb::handle tag, nb::handle mask, nb::handle into) {
        const TagMatch match = match_of(tag, mask);
        const auto source = get(self);
        if (into.is_none()) {
          return StartClaim(
              self.worker, [&](Message& message) { return source->Claim(match, message); }, true);
        }
        PinsPtr pins(new Pins);
        const auto buffers = PinAll<MutableBytes>(*pins, into, Use::kWrite);
        Request request = buffers.size() == 1 ? source->Receive(match, buffers[0])
                                              : source->Receive(match, buffers);
        return Track(self.worker, std::move(request), Yield::kEnvelope, std::move(pins));
      },
      any, any, any);
  bound.def(
      "claim",
      [=](Self& self, nb::handle tag, nb::handle mask) {
        const TagMatch match = match_of(tag, mask);
        const auto source = get(self);
        return StartClaim(
            self.worker, [&](Message& message) { return source->Claim(match, message); }, false);
      },
      any, any);
  bound.def(
      "probe",
      [=](Self& self, nb::handle tag, nb::handle mask) {
        const Result<Envelope> found = get(self)->Probe(match_of(tag, mask));
        return found.status().code() == Code::kNoMessage ? nb::none()
                                                         : nb::object(EnvelopeTuple(Unwrap(found)));
      },
      any, any);
  bound.def(
      "discard",
      [=](Self& self, nb::handle tag, nb::handle mask) {
        return get(self)->Discard(match_of(tag, mask));
      },
      any, any);
}

// Takes the next item of an Inbox, but only when Python asks whether it is done. So cancelling it
// loses none.
template <typename Item>
class Take final : public Operation {
 public:
  using Convert = nb::object (*)(const WorkerPtr&, Item);

  static OperationHandle Start(WorkerPtr worker, std::shared_ptr<Inbox<Item>> inbox,
                               Convert convert) {
    worker->CheckProcess();
    return {std::make_shared<Take>(std::move(worker), std::move(inbox), convert)};
  }

  Take(WorkerPtr worker, std::shared_ptr<Inbox<Item>> inbox, Convert convert)
      : Operation(std::move(worker)), inbox_(std::move(inbox)), convert_(convert) {}
  ~Take() override {
    if (worker_->inherited()) return;
    if (!taken_) inbox_->Unwatch(token_);
    if (taken_ && taken_->ok() && !result_.is_valid())
      inbox_->Add(*std::move(*taken_), /*as_oldest=*/true);
  }

  bool Done() override {
    if (!taken_) taken_ = inbox_->Take(token_);
    if (!taken_ && worker_->Find() == nullptr) Fail(WorkerClosed());
    if (!taken_ && Clock::now() - start_ >= timeout_) Fail({Code::kDeadline, "nothing has come"});
    return taken_.has_value();
  }
  void Cancel() override {
    if (!taken_) Fail(Status(Code::kCancelled));
  }
  void SetTimeout(Timeout timeout) override {
    start_ = Clock::now();
    timeout_ = timeout;
  }
  void WaitFor(Timeout timeout) override {
    if (const auto worker = worker_->Find()) worker->Wait(timeout);
  }
  bool Watch(Token token) override {
    token_ = token;
    return Done();
  }
  Code code() override { return taken_->status().code(); }
  nb::object TakeResult() override {
    if (!result_.is_valid()) {
      Check(taken_->status());
      result_ = convert_(worker_, std::move(**taken_));
    }
    return result_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  void Fail(const Status& cause) {
    taken_ = cause;
    inbox_->Unwatch(token_);
    if (token_ != 0) worker_->peers->ready->Add(token_);
    if (const auto worker = worker_->Find()) worker->Wake();  // Another thread may wait for this.
  }

  const std::shared_ptr<Inbox<Item>> inbox_;
  const Convert convert_;
  Token token_ = 0;
  Clock::time_point start_;
  Duration timeout_ = kForever;
  std::optional<Result<Item>> taken_;
  nb::object result_;  // No callback holds a Take, so it always ends with the interpreter's lock.
};

void BindOperations(nb::module_& module);

}  // namespace towline::python
