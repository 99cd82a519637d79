// Remote calls on tensors, as coroutines. Workers 0 and 1 each call the three others. Workers 2 and
// 3 leave in the middle of those calls, which fails them and nothing else.
#include <towline/towline.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <syncstream>
#include <thread>
#include <tuple>
#include <vector>

namespace {

using towline::Completion;
using towline::Endpoint;
using towline::Message;
using towline::Worker;
using Tensor = std::vector<float>;

constexpr towline::HandlerId kKeepPositives = 1;
constexpr towline::Tag kGoodbye = towline::Tag{1} << 32;  // A reply's tag is its call's id.
constexpr std::uint64_t kMaxCallBytes = 1 << 30;
constexpr auto kTimeout = std::chrono::seconds(30);
constexpr std::size_t kWorkers = 4;
constexpr std::size_t kCallers = 2;

// A coroutine that starts at once and frees itself. Any task type can await a Request.
struct Task {
  struct promise_type {  // NOLINTBEGIN(readability-*): the language fixes these.
    Task get_return_object() { return {}; }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { std::terminate(); }
  };  // NOLINTEND(readability-*)
};

towline::MutableBytes BytesOf(Tensor& tensor) { return std::as_writable_bytes(std::span(tensor)); }

// Returning early drops the message, which declines it.
Task Serve(Worker& worker, Message call) {
  if (call.envelope().length > kMaxCallBytes) co_return;
  std::vector<Tensor> arguments;
  std::vector<towline::MutableBytes> places;
  for (const std::uint64_t bytes : call.segment_sizes()) {
    places.push_back(BytesOf(arguments.emplace_back(bytes / sizeof(float))));
  }
  const Completion got = co_await call.Receive(places).WithTimeout(kTimeout);
  if (!got.ok()) co_return;

  Tensor result;
  for (const Tensor& tensor : arguments) {
    std::ranges::copy_if(tensor, std::back_inserter(result), [](float x) { return x > 0; });
  }
  // If the caller has gone, so has its endpoint, and the send fails.
  Endpoint caller = *worker.FindEndpoint(got.envelope.source);
  std::ignore = co_await caller.Send(got.envelope.immediate, BytesOf(result)).WithTimeout(kTimeout);
}

Task Call(Endpoint callee, std::uint32_t id, std::string name, std::size_t& running) {
  Tensor small(3, 1.0F);
  Tensor negative(1000, -1.0F);
  Tensor large(1'000'000, 2.0F);
  const std::array<towline::Bytes, 3> tensors{BytesOf(small), BytesOf(negative), BytesOf(large)};
  const auto deadline = std::chrono::steady_clock::now() + kTimeout;
  const auto left = [deadline] { return deadline - std::chrono::steady_clock::now(); };

  Message reply;
  Completion step =
      co_await callee.SendActiveMessage(kKeepPositives, {}, tensors, {.immediate = id})
          .WithTimeout(left());
  if (step.ok()) step = co_await callee.Claim(id, reply).WithTimeout(left());
  Tensor result(std::min(reply.envelope().length, kMaxCallBytes) / sizeof(float));
  if (step.ok()) step = co_await reply.Receive(BytesOf(result)).WithTimeout(left());

  // The callee may still be calling us, so close only once it has said goodbye too.
  if (step.ok()) step = co_await callee.Send(kGoodbye, towline::Bytes());
  if (step.ok())
    step = co_await callee.Receive(kGoodbye, towline::MutableBytes()).WithTimeout(kTimeout);
  if (step.ok()) step = co_await callee.Close();
  std::osyncstream(std::cout) << name << ": "
                              << (step.ok() ? std::to_string(result.size()) + " values"
                                            : step.status.ToString())
                              << '\n';
  --running;
}

void CallTheOthers(Worker worker, std::size_t self, std::span<const towline::Address> all) {
  worker.OnActiveMessage(kKeepPositives, [&](Message call) { Serve(worker, std::move(call)); });
  std::size_t running = kWorkers - 1;
  for (std::uint32_t other = 0; other < kWorkers; ++other) {
    const std::string name = std::to_string(self) + " called " + std::to_string(other);
    if (other != self) Call(*worker.Connect(all[other]), /*id=*/other, name, running);
  }
  while (running != 0) worker.Wait();
  // This resumes every coroutine that still waits. Destroying the worker would not.
  worker.Shutdown();
  worker.Progress();
}

void LeaveInMidCall(Worker worker) {
  std::vector<Message> calls;
  worker.OnActiveMessage(kKeepPositives, [&](Message call) { calls.push_back(std::move(call)); });
  while (calls.size() < kCallers) worker.Wait();
  worker.Shutdown();
}

}  // namespace

int main() {
  std::vector<Worker> workers;
  std::vector<towline::Address> addresses;
  while (workers.size() < kWorkers) {
    towline::Result<Worker> worker = Worker::Create();
    const auto address = worker.ok() ? worker->address() : worker.status();
    if (!address.ok()) {
      std::cerr << "tensor_rpc: " << address.status() << '\n';
      return 1;
    }
    addresses.push_back(*address);
    workers.push_back(*std::move(worker));
  }
  std::vector<std::jthread> threads;
  for (std::size_t i = 0; i < kWorkers; ++i) {
    threads.push_back(
        i < kCallers ? std::jthread(CallTheOthers, std::move(workers[i]), i, std::span(addresses))
                     : std::jthread(LeaveInMidCall, std::move(workers[i])));
  }
}
