// The ways to learn of a completion, and what a callback may do.
#include <coroutine>
#include <memory>

#include "support/testbed.h"

namespace towline::test::placed {
namespace {

using Requests = PairTest;
TOWLINE_RUN_ON(Transports(), Requests);

// Starts at once, and is destroyed with its owner.
class Coroutine {
 public:
  // NOLINTBEGIN(readability-identifier-naming,readability-convert-member-functions-to-static)
  struct promise_type {
    Coroutine get_return_object() { return Coroutine(Handle::from_promise(*this)); }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { throw; }
  };
  // NOLINTEND(readability-identifier-naming,readability-convert-member-functions-to-static)

  Coroutine(Coroutine&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  ~Coroutine() {
    if (handle_) handle_.destroy();
  }
  bool done() const { return handle_.done(); }

 private:
  using Handle = std::coroutine_handle<promise_type>;
  explicit Coroutine(Handle handle) : handle_(handle) {}

  Handle handle_;
};

Coroutine EchoUntilClosed(Endpoint* peer, Status* ending) {
  Buffer buffer(kRendezvousSize);
  while (ending->ok()) {
    const Completion received = co_await peer->Receive(1, buffer);
    *ending = received.status;
    if (received.ok()) {
      EXPECT_OK(co_await peer->Send(2, Bytes(buffer).first(received.envelope.length)));
    }
  }
}

TEST_P(Requests, ACoroutineAwaitsThem) {
  Status ending;
  const Coroutine echo = EchoUntilClosed(&to_alice, &ending);
  for (const std::size_t size : {kEagerSize, kRendezvousSize}) {
    const Buffer data = Pattern(size);
    Buffer buffer(size);
    Request send = to_bob.Send(1, data);
    EXPECT_OK(Await(to_bob.Receive(2, buffer)));
    EXPECT_TRUE(SameBytes(buffer, data));
  }
  EXPECT_OK(Await(to_bob.Close()));
  RunUntil([&echo] { return echo.done(); });
  EXPECT_FAILS(ending, Code::kPeerClosed);
}

TEST_P(Requests, DestroyingASuspendedCoroutineCancelsItsOperation) {
  Status ending;
  {
    const Coroutine echo = EchoUntilClosed(&to_alice, &ending);
    EXPECT_EQ(bob.counters().pending_operations, 1);
  }
  EXPECT_EQ(bob.counters().pending_operations, 0);
  Request send = to_bob.Send(1, BytesOf("for nobody"));
  RunUntil([this] { return bob.Probe(1).ok(); });
}

TEST_P(Requests, ACallbackRunsOnceAndOnlyInProgress) {
  int calls = 0;
  Request send = to_bob.Send(1);
  ASSERT_OK(Await(send));
  send.OnComplete([&calls](const Completion& sent) { calls += sent.ok() ? 1 : 100; });
  EXPECT_EQ(calls, 0);
  RunUntilQuiet();
  EXPECT_EQ(calls, 1);
}

TEST_P(Requests, ASecondCallbackIsRefusedAndTheFirstStays) {
  std::vector<Code> told;
  Request receive = to_alice.Receive(1);
  for (int i = 0; i < 2; ++i) {
    receive.OnComplete([&told](const Completion& got) { told.push_back(got.status.code()); });
  }
  Request::Awaiter awaiter = receive.operator co_await();
  ASSERT_TRUE(awaiter.await_ready());
  EXPECT_FAILS(awaiter.await_resume(), Code::kInvalidArgument);
  Request send = to_bob.Send(1);
  RunUntil([&told] { return told.size() == 2; });
  EXPECT_EQ(told, (std::vector{Code::kInvalidArgument, Code::kOk}));
}

TEST_P(Requests, ACallbackThatIsTakenBackNeverRuns) {
  Request receive = to_alice.Receive(1);
  receive.OnComplete([](const Completion&) { ADD_FAILURE(); });
  receive.Cancel();
  receive.OnComplete({});
  RunUntilQuiet();
  EXPECT_FAILS(receive.Wait(), Code::kCancelled);
}

TEST_P(Requests, ACallbackKeepsTheOperationAliveAndMayOwnItsBuffer) {
  auto buffer = std::make_unique<Buffer>(4);
  std::string text;
  Request receive = to_alice.Receive(1, *buffer);
  receive.OnComplete(
      [&text, buffer = std::move(buffer)](const Completion&) { text = TextOf(*buffer); });
  receive = {};
  Request send = to_bob.Send(1, BytesOf("kept"));
  RunUntil([&text] { return !text.empty(); });
  EXPECT_EQ(text, "kept");
}

TEST_P(Requests, CallbacksNeverNestEvenIfOneWaits) {
  Endpoint self = Must(alice.Connect(Must(alice.Advertise())));
  std::string order;
  self.Receive(1).OnComplete([&](const Completion&) {
    order += "(";
    self.Receive(2).OnComplete([&order](const Completion&) { order += "inner"; });
    EXPECT_OK(self.Send(2, Bytes(), {.mode = SendMode::kSynchronous}).Wait());
    alice.Progress();
    order += ")";
  });
  Request send = self.Send(1);
  RunUntil([&order] { return order.size() == 7; });
  EXPECT_EQ(order, "()inner");
}

TEST_P(Requests, AChainOfCallbacksDoesNotTrapProgress) {
  int links = 0;
  const std::function<void()> again = [&] {
    ++links;
    alice.Post([&again] { again(); });
  };
  again();
  alice.Progress();
  EXPECT_EQ(links, 2);
}

TEST_P(Requests, ACallbackMayCloseAbortOrDestroyAnything) {
  const std::vector<std::function<void(Worker&, Endpoint&)>> deeds = {
      [](Worker&, Endpoint& endpoint) { endpoint.Close().OnComplete([](const Completion&) {}); },
      [](Worker&, Endpoint& endpoint) { endpoint.Abort(); },
      [](Worker&, Endpoint& endpoint) { endpoint = {}; },
      [](Worker& worker, Endpoint&) { worker.Shutdown(); },
      [](Worker& worker, Endpoint&) { worker = {}; }};
  for (const auto& deed : deeds) {
    Worker& carol = AddWorker();
    Link carols = Connect(alice, carol);
    carols.server.Receive(1).OnComplete([&](const Completion&) { deed(carol, carols.server); });
    Request bystander = carols.server.Receive(2);
    Request first = carols.client.Send(1);
    Request second = carols.client.Send(1);
    EXPECT_FALSE(Await(bystander).ok());
    RunUntil([this] { return alice.counters().endpoints == 1; });
  }
}

TEST_P(Requests, AnExceptionFromACallbackLeavesTheWorkerUsable) {
  bool ran = false;
  alice.Post([] { throw std::logic_error("the application's"); });
  alice.Post([&ran] { ran = true; });
  EXPECT_THROW(alice.Progress(), std::logic_error);
  RunUntil([&ran] { return ran; });
  EXPECT_OK(Await(to_bob.Flush()));
}

TEST_P(Requests, HandlesOutliveTheirWorker) {
  Request send = to_alice.Send(1, BytesOf("data"));
  RunUntil([this] { return alice.Probe(1).ok(); });
  Message message = ClaimNow(alice, 1);
  Request receive = to_bob.Receive(2);
  const Listener listener = Must(alice.Listen(any_port(), [](ConnectionRequest) {}));
  const auto owned = std::make_shared<int>();
  alice.Receive(3).OnComplete([owned](const Completion&) { ADD_FAILURE(); });
  alice = {};

  EXPECT_EQ(owned.use_count(), 1);
  EXPECT_FAILS(receive.Wait(), Code::kAborted);
  EXPECT_FAILS(to_bob.Send(1).Wait(), Code::kAborted, Delivery::kNotDelivered);
  EXPECT_FAILS(to_bob.Close().Wait(), Code::kAborted);
  Buffer buffer(4);
  EXPECT_OK(message.Receive(buffer).Wait());
  EXPECT_EQ(TextOf(buffer), "data");
}

TEST_P(Requests, EmptyHandlesReturnErrors) {
  Worker worker;
  Endpoint endpoint;
  EXPECT_FAILS(Request().Wait(), Code::kStaleHandle);
  EXPECT_FAILS(worker.Connect(any_port()), Code::kStaleHandle);
  EXPECT_FAILS(worker.Advertise(), Code::kStaleHandle);
  EXPECT_FAILS(worker.Receive(1).Wait(), Code::kStaleHandle);
  EXPECT_FALSE(worker.Wait());
  EXPECT_FAILS(endpoint.status(), Code::kStaleHandle);
  EXPECT_FAILS(endpoint.Send(1).Wait(), Code::kStaleHandle);
  EXPECT_FAILS(endpoint.Probe(1), Code::kStaleHandle);
  EXPECT_FAILS(endpoint.Close().Wait(), Code::kStaleHandle);
  EXPECT_FAILS(Message().Receive(MutableBytes()).Wait(), Code::kStaleHandle);
  EXPECT_FALSE(ConnectionRequest().Accept());
}

}  // namespace
}  // namespace towline::test::placed
