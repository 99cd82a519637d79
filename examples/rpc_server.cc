// An RPC server with a pool of threads, deadlines and a graceful shutdown, and a client that tries
// it.
//
// The worker is shared, and its progress thread runs the callbacks. They receive the calls, and
// the pool's threads only compute and start the answers. So no stalled client holds up a thread.
#include <towline/towline.h>

#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <thread>
#include <vector>

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr towline::HandlerId kSum = 1;
constexpr std::size_t kMaxArgumentBytes = std::size_t{64} << 20;
constexpr std::size_t kMaxCalls = 256;
constexpr std::chrono::milliseconds kLongestDeadline = 60s;

struct Header {
  towline::Tag answer_tag;
  std::uint32_t deadline_ms;  // From its arrival, since the two sides' clocks differ.
  std::uint32_t work_ms;      // Stands for a long computation.
};

// An answer's immediate data.
enum Outcome : std::uint32_t { kAnswered, kTooLate, kUnavailable };

class Server {
 public:
  Server(towline::Worker worker, int threads) : worker_(std::move(worker)) {
    worker_.OnActiveMessage(kSum,
                            [this](towline::Message message) { Receive(std::move(message)); });
    for (int i = 0; i < threads; ++i) pool_.emplace_back([this] { Serve(); });
  }
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() {
    // A running handler uses the Worker handle, so it must have returned before that is emptied.
    worker_.OnActiveMessage(kSum, {});
    Drain();
    worker_ = {};  // Waits for any other callback, before what that uses goes.
  }

  towline::Result<std::string> Listen(std::string_view host_port) {
    auto listener = worker_.Listen(
        host_port, [this](towline::ConnectionRequest request) { Accept(request.Accept()); });
    if (!listener.ok()) return listener.status();
    listener_ = *std::move(listener);
    return listener_.host_port();
  }

  // Takes no more clients or calls, answers those that it has taken, and closes in order.
  towline::Status Shutdown() {
    listener_ = {};
    Drain();
    std::vector<towline::Request> closes;
    {
      const std::lock_guard lock(mutex_);
      for (auto& [id, client] : clients_) closes.push_back(client.Close().WithTimeout(5s));
    }
    towline::Status status;
    for (towline::Request& close : closes) {
      if (const towline::Completion closed = close.Wait(); !closed.ok()) status = closed.status;
    }
    return status;
  }

  std::uint64_t calls_taken() {
    const std::lock_guard lock(mutex_);
    return calls_taken_;
  }

 private:
  struct Call {
    Header header{};
    Clock::time_point deadline;
    std::vector<double> values;
    towline::Endpoint client;
  };

  void Accept(towline::Endpoint client) {
    const towline::EndpointId id = client.id();
    client.OnEnd([this, id](const towline::Status&) {
      const std::lock_guard lock(mutex_);
      clients_.erase(id);
    });
    const std::lock_guard lock(mutex_);
    clients_.emplace(id, std::move(client));
  }

  void Receive(towline::Message message) {
    auto call = std::make_unique<Call>();
    auto client = worker_.FindEndpoint(message.envelope().source);
    if (!client.ok() || message.header().size() != sizeof call->header) return;
    std::memcpy(&call->header, message.header().data(), sizeof call->header);
    call->deadline = Clock::now() + std::min(std::chrono::milliseconds(call->header.deadline_ms),
                                             kLongestDeadline);
    call->client = *std::move(client);
    if (message.envelope().length > kMaxArgumentBytes || !Admit())
      return Answer(*call, kUnavailable);

    call->values.resize(message.envelope().length / sizeof(double));
    towline::Request receive = message.Receive(std::as_writable_bytes(std::span(call->values)));
    receive.SetTimeout(call->deadline - Clock::now());
    receive.OnComplete([this, call = std::move(call)](const towline::Completion& received) {
      if (!received.ok()) return Finish(*call, std::nullopt);
      const std::lock_guard lock(mutex_);
      calls_.push_back(std::move(*call));
      changed_.notify_one();
    });
  }

  bool Admit() {
    const std::lock_guard lock(mutex_);
    if (draining_ || unanswered_ == kMaxCalls) return false;
    ++unanswered_;
    ++calls_taken_;
    return true;
  }

  void Finish(Call& call, std::optional<double> sum) {
    Answer(call, sum ? kAnswered : kTooLate, sum.value_or(0));
    const std::lock_guard lock(mutex_);
    if (--unanswered_ == 0) changed_.notify_all();
  }

  // It does not wait. The callback owns the buffer until the worker is done with it.
  static void Answer(Call& call, Outcome outcome, double sum = 0) {
    auto value = std::make_unique<double>(sum);
    towline::Request send = call.client.Send(
        call.header.answer_tag, std::as_bytes(std::span(value.get(), 1)), {.immediate = outcome});
    send.SetTimeout(kLongestDeadline);
    send.OnComplete([value = std::move(value)](const towline::Completion&) {});
  }

  std::optional<Call> Dequeue() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !calls_.empty() || (draining_ && unanswered_ == 0); });
    if (calls_.empty()) return std::nullopt;
    Call call = std::move(calls_.front());
    calls_.pop_front();
    return call;
  }

  void Serve() {
    while (std::optional<Call> call = Dequeue()) Finish(*call, Compute(*call));
  }

  static std::optional<double> Compute(const Call& call) {
    std::this_thread::sleep_until(
        std::min(Clock::now() + std::chrono::milliseconds(call.header.work_ms), call.deadline));
    if (Clock::now() >= call.deadline) return std::nullopt;
    return std::reduce(call.values.begin(), call.values.end());
  }

  void Drain() {
    {
      const std::lock_guard lock(mutex_);
      draining_ = true;
    }
    changed_.notify_all();
    pool_.clear();
  }

  towline::Worker worker_;
  towline::Listener listener_;
  std::mutex mutex_;  // Never held in a wait, which may run a callback that wants it.
  std::condition_variable changed_;
  std::map<towline::EndpointId, towline::Endpoint> clients_;
  std::deque<Call> calls_;
  std::uint64_t calls_taken_ = 0;
  std::size_t unanswered_ = 0;
  bool draining_ = false;
  std::vector<std::jthread> pool_;
};

// Any number of threads may call at once, each with a tag of its own.
std::string CallSum(towline::Endpoint& server, const Header& header, std::size_t count) {
  const std::vector<double> values(count, 1.0);
  const towline::Bytes arguments = std::as_bytes(std::span(values));
  double sum = 0;
  towline::Request answer =
      server.Receive(header.answer_tag, std::as_writable_bytes(std::span(&sum, 1)));
  towline::Request call =
      server.SendActiveMessage(kSum, std::as_bytes(std::span(&header, 1)), {&arguments, 1});
  const towline::Completion got =
      std::move(answer).WithTimeout(std::chrono::milliseconds(header.deadline_ms) + 30s).Wait();
  call.Cancel();  // On purpose, if the server has answered without reading the arguments.
  if (!got.ok()) return got.status.ToString();
  if (got.envelope.immediate == kTooLate) return "too late";
  return got.envelope.immediate == kAnswered ? std::to_string(static_cast<std::uint64_t>(sum))
                                             : "unavailable";
}

towline::Status Demonstrate() {
  auto server_worker = towline::Worker::Create({.shared = true, .progress_thread = true});
  auto client_worker = towline::Worker::Create({.shared = true, .progress_thread = true});
  if (!server_worker.ok()) return server_worker.status();
  if (!client_worker.ok()) return client_worker.status();
  Server server(*std::move(server_worker), /*threads=*/4);
  const auto address = server.Listen("127.0.0.1:0");
  if (!address.ok()) return address.status();
  auto endpoint = client_worker->Connect(*address);
  if (!endpoint.ok()) return endpoint.status();

  std::cout << "a call past its deadline: " << CallSum(*endpoint, {0, 20, 60'000}, 10) << '\n';

  // Twice as many calls as threads, so that some are still queued at the shutdown.
  std::vector<std::string> answers(8);
  std::vector<std::jthread> callers;
  callers.reserve(answers.size());
  for (std::size_t i = 0; i < answers.size(); ++i) {
    callers.emplace_back(
        [&, i] { answers[i] = CallSum(*endpoint, {1 + i, 60'000, 50}, 100'000 * (1 + i)); });
  }
  while (server.calls_taken() < 1 + answers.size() && endpoint->status().ok())
    std::this_thread::sleep_for(1ms);
  towline::Status status = server.Shutdown();
  callers.clear();
  std::cout << "calls that the shutdown finished:";
  for (const std::string& answer : answers) std::cout << ' ' << answer;
  std::cout << "\na call after it: " << CallSum(*endpoint, {100, 1000, 0}, 10) << '\n';
  return status;
}

}  // namespace

int main() {
  const towline::Status status = Demonstrate();
  if (!status.ok()) std::cerr << "rpc_server: " << status << '\n';
  return status.ok() ? 0 : 1;
}
