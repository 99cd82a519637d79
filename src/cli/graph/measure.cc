#include "cli/graph/measure.h"

#include <chrono>
#include <coroutine>
#include <cstdio>

#include "absl/strings/str_format.h"
#include "cli/graph/tags.h"

namespace towline::cli {
namespace {

// A coroutine that starts at once, and whose result is the rate in MiB/s.
class Flow {
 public:
  struct promise_type {
    Flow get_return_object() { return Flow(Handle::from_promise(*this)); }
    static std::suspend_never initial_suspend() { return {}; }
    static std::suspend_always final_suspend() noexcept { return {}; }
    void return_value(Result<double> value) { rate = std::move(value); }
    [[noreturn]] static void unhandled_exception() { throw; }

    Result<double> rate = 0;
  };

  Flow(const Flow&) = delete;
  Flow& operator=(const Flow&) = delete;
  ~Flow() { coroutine_.destroy(); }

  bool done() const { return coroutine_.done(); }
  const Result<double>& rate() const { return coroutine_.promise().rate; }

 private:
  using Handle = std::coroutine_handle<promise_type>;

  explicit Flow(Handle coroutine) : coroutine_(coroutine) {}

  Handle coroutine_;
};

double RateSince(std::chrono::steady_clock::time_point start, const Load& load) {
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  return static_cast<double>(load.size * load.iterations * load.window) / (1 << 20) / time.count();
}

std::string Describe(const Load& load) {
  return absl::StrFormat("--size %d --iterations %d --window %d", load.size, load.iterations,
                         load.window);
}

// It waits until the receiver has come to this step, so no rank ever receives from two at once. The
// first message is not timed.
Flow SendTo(Endpoint& peer, Load load, Bytes data) {
  std::string theirs(128, ' ');
  Completion done =
      co_await peer.Receive(graph_tag::kReady, std::as_writable_bytes(std::span(theirs)));
  if (!done.ok()) co_return done.status;
  theirs.resize(done.envelope.length);
  if (theirs != Describe(load)) {
    co_return Status(
        Code::kInvalidArgument,
        absl::StrFormat("the receiver has %s, and the sender %s", theirs, Describe(load)));
  }
  done = co_await peer.Send(graph_tag::kData, data, {.mode = SendMode::kSynchronous});
  if (!done.ok()) co_return done.status;

  const auto start = std::chrono::steady_clock::now();
  std::vector<Request> window(load.window);
  for (std::uint64_t iteration = 0; iteration < load.iterations; ++iteration) {
    for (Request& send : window) send = peer.Send(graph_tag::kData, data);
    for (Request& send : window) {
      done = co_await send;
      if (!done.ok()) co_return done.status;
    }
  }
  done = co_await peer.Receive(graph_tag::kDone);
  if (!done.ok()) co_return done.status;
  co_return RateSince(start, load);
}

Flow ReceiveFrom(Endpoint& peer, Load load, MutableBytes buffer) {
  const std::string ours = Describe(load);
  Completion done = co_await peer.Send(graph_tag::kReady, std::as_bytes(std::span(ours)));
  if (done.ok()) done = co_await peer.Receive(graph_tag::kData, buffer);
  if (!done.ok()) co_return done.status;

  const auto start = std::chrono::steady_clock::now();
  std::vector<Request> window(load.window);
  for (Request& receive : window) receive = peer.Receive(graph_tag::kData, buffer);
  for (std::uint64_t left = load.iterations; left != 0; --left) {
    for (Request& receive : window) {
      done = co_await receive;
      if (!done.ok()) co_return done.status;
      if (left > 1) receive = peer.Receive(graph_tag::kData, buffer);
    }
  }
  const double rate = RateSince(start, load);
  done = co_await peer.Send(graph_tag::kDone);
  if (!done.ok()) co_return done.status;
  co_return rate;
}

// Returns whether the flow is over. The other end of one that has failed must not wait for it.
bool Settle(Peers& peers, std::size_t rank, const Flow& flow, Reading& reading) {
  if (!flow.done()) return false;
  if (flow.rate().ok()) {
    reading.mib_per_s = *flow.rate();
    reading.lanes = static_cast<std::size_t>(std::ranges::count_if(
        peers[rank].lanes(), [](const LaneInfo& lane) { return lane.role != LaneRole::kStandby; }));
    reading.failovers = peers[rank].counters().failovers;
  } else if (reading.ok()) {
    reading.error = peers.CauseOf(rank, flow.rate().status());
    peers.GiveUp(rank, reading.error);
  }
  return true;
}

}  // namespace

Row MeasureRow(Peers& peers, const Load& load) {
  const std::size_t ranks = peers.size();
  const std::vector<std::byte> data(load.size, std::byte{1});
  std::vector<std::byte> buffer(load.size);
  Row row(ranks);
  for (std::size_t step = 1; step < ranks; ++step) {
    const std::size_t to = (peers.self() + step) % ranks;
    const std::size_t from = (peers.self() + ranks - step) % ranks;
    const Flow in = ReceiveFrom(peers[from], load, buffer);
    const Flow out = SendTo(peers[to], load, data);
    while (true) {
      const bool sent = Settle(peers, to, out, row.sent[to]);
      if (Settle(peers, from, in, row.received[from]) && sent) break;
      peers.Wait();
    }
    if (peers.self() == 0) absl::FPrintF(stderr, "[%d/%d] steps measured\n", step, ranks - 1);
  }
  return row;
}

}  // namespace towline::cli
