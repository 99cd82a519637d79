// Remote calls on tensors, as coroutines. Workers 0 and 1 each call the three others. Workers 2 and
// 3 leave in the middle of those calls, which fails them and nothing else.
#include <towline/towline.h>

#include <algorithm>
#include <array>
#include <future>
#include <iostream>
#include <map>
#include <syncstream>
#include <tuple>
#include <vector>

namespace {

using towline::Completion;
using towline::Endpoint;
using towline::Message;
using towline::Worker;
using Clock = std::chrono::steady_clock;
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

Task Call(Endpoint& callee, std::uint32_t id, std::string name, std::size_t& running) {
  Tensor small(3, 1.0F);
  Tensor negative(1000, -1.0F);
  Tensor large(1'000'000, 2.0F);
  const std::array<towline::Bytes, 3> tensors{BytesOf(small), BytesOf(negative), BytesOf(large)};
  const auto left = [deadline = Clock::now() + kTimeout] { return deadline - Clock::now(); };

  Message reply;
  Completion step =
      co_await callee.SendActiveMessage(kKeepPositives, {}, tensors, {.immediate = id})
          .WithTimeout(left());
  if (step.ok()) step = co_await callee.Claim(id, reply).WithTimeout(left());
  Tensor result(std::min(reply.envelope().length, kMaxCallBytes) / sizeof(float));
  if (step.ok()) step = co_await reply.Receive(BytesOf(result)).WithTimeout(left());
  std::osyncstream(std::cout) << name << ": "
                              << (step.ok() ? std::to_string(result.size()) + " values"
                                            : step.status.ToString())
                              << '\n';
  --running;
}

// The peer may still be calling us, so this closes only once it has said goodbye too.
Task Part(Endpoint& peer, std::size_t& running) {
  Completion step = co_await peer.Send(kGoodbye);
  if (step.ok()) step = co_await peer.Receive(kGoodbye).WithTimeout(kTimeout);
  if (step.ok()) step = co_await peer.Close();
  --running;
}

// Coroutines resume within Wait.
void AwaitNone(Worker& worker, const std::size_t& running) {
  while (running != 0) worker.Wait();
}

towline::Status CallTheOthers(Worker worker, std::size_t self,
                              std::span<const towline::Address> all) {
  std::map<std::size_t, Endpoint> peers;
  for (std::size_t other = 0; other < all.size(); ++other) {
    if (other == self) continue;
    towline::Result<Endpoint> peer = worker.Connect(all[other]);
    if (!peer.ok()) return peer.status();
    peers[other] = *std::move(peer);
  }
  worker.OnActiveMessage(kKeepPositives, [&](Message call) { Serve(worker, std::move(call)); });

  std::uint32_t last_id = 0;
  std::size_t running = peers.size();
  for (auto& [other, peer] : peers) {
    Call(peer, ++last_id, std::to_string(self) + " called " + std::to_string(other), running);
  }
  AwaitNone(worker, running);
  running = peers.size();
  for (auto& [other, peer] : peers) Part(peer, running);
  AwaitNone(worker, running);
  // This resumes every coroutine that still waits. Destroying the worker would not.
  worker.Shutdown();
  worker.Progress();
  return {};
}

towline::Status LeaveInMidCall(Worker worker) {
  std::vector<Message> calls;
  worker.OnActiveMessage(kKeepPositives, [&](Message call) { calls.push_back(std::move(call)); });
  while (calls.size() < kCallers) {
    if (!worker.Wait(kTimeout)) return {towline::Code::kDeadline, "nobody calls"};
  }
  worker.Shutdown();
  return {};
}

towline::Status Run() {
  std::vector<Worker> workers;
  std::vector<towline::Address> addresses;
  while (workers.size() < kWorkers) {
    towline::Result<Worker> worker = Worker::Create();
    const auto address = worker.ok() ? worker->Advertise() : worker.status();
    if (!address.ok()) return address.status();
    addresses.push_back(*address);
    workers.push_back(*std::move(worker));
  }
  std::array<std::future<towline::Status>, kWorkers> threads;
  for (std::size_t i = 0; i < kWorkers; ++i) {
    threads.at(i) = std::async(std::launch::async, [&, i] {
      return i < kCallers ? CallTheOthers(std::move(workers[i]), i, addresses)
                          : LeaveInMidCall(std::move(workers[i]));
    });
  }
  for (auto& thread : threads) {
    if (towline::Status status = thread.get(); !status.ok()) return status;
  }
  return {};
}

}  // namespace

int main() {
  const towline::Status status = Run();
  if (!status.ok()) std::cerr << "tensor_rpc: " << status << '\n';
  return status.ok() ? 0 : 1;
}
