// Eight threads send, receive, cancel, close and destroy at random. A seed fixes what each chooses,
// but not how they interleave.
#include <mutex>

#include "support/random.h"
#include "threads/thread_test.h"

namespace towline::test {
namespace {

// Things that any thread may take, share or replace.
template <typename T>
class Shelf {
 public:
  void Put(Random& random, T item) {
    auto owned = std::make_shared<T>(std::move(item));
    const std::lock_guard lock(mutex_);
    owned.swap(slots_[random.Between(0, slots_.size() - 1)]);
  }
  std::shared_ptr<T> Any(Random& random) {
    const std::lock_guard lock(mutex_);
    return slots_[random.Between(0, slots_.size() - 1)];
  }

 private:
  std::mutex mutex_;
  std::array<std::shared_ptr<T>, 6> slots_;
};

class ThreadStress : public ThreadTest {
 protected:
  static constexpr int kThreads = 8;
  static constexpr std::size_t kLargest = 300 * kKiB;

  // The request goes first, since it may still use the buffer.
  struct Pending {
    Buffer buffer;
    Request request;
  };

  // One worker. What its callbacks count needs no lock, because they never overlap.
  struct Side {
    Worker* worker = nullptr;
    Listener listener;
    Region region;
    Random random{kThreads};
    std::uint64_t callbacks = 0;
  };

  void Open(Side& side, bool progress_thread) {
    side.worker = &AddWorker({.log = LogLevel::kOff,
                              .close_timeout = 20ms,
                              .shared = true,
                              .progress_thread = progress_thread});
    side.region = Must(side.worker->Allocate(kLargest));
    side.listener = Must(side.worker->Listen(any_port(), [this, &side](ConnectionRequest request) {
      ++side.callbacks;
      endpoints_.Put(side.random, request.Accept());
    }));
    SetHandler(side);
  }

  void SetHandler(Side& side) {
    side.worker->OnActiveMessage(1, [this, &side](Message message) {
      ++side.callbacks;
      auto buffer = std::make_unique<Buffer>(message.envelope().length);
      Request receive = message.Receive(*buffer);
      receive.OnComplete([this, &side, buffer = std::move(buffer)](const Completion& got) {
        ++side.callbacks;
        Check(got, *buffer);
      });
    });
  }

  void Check(const Completion& got, Bytes buffer) {
    if (!got.ok() || got.envelope.source == EndpointId::kNone) return;
    EXPECT_TRUE(SameBytes(buffer.first(got.envelope.length),
                          Bytes(data_).subspan(got.envelope.immediate, got.envelope.length)));
    ++verified_;
  }

  Pending Start(Random& random, Endpoint& endpoint) {
    const auto offset = static_cast<std::uint32_t>(random.Between(0, 1000));
    const Bytes piece = Bytes(data_).subspan(offset, random.Skewed(kLargest));
    const SendOptions options{.immediate = offset, .mode = SynchronousIf(random.OneIn(8))};
    const Side& owner = sides_[endpoint.peer() == sides_[0].worker->id() ? 0 : 1];
    Pending pending;
    switch (random.Between(0, 9)) {
      case 0:
      case 1:
      case 2: pending.request = endpoint.Send(1, piece, options); break;
      case 3: pending.request = endpoint.SendActiveMessage(1, {}, {&piece, 1}, options); break;
      case 4:
        pending.request = endpoint.Atomic64(owner.region.key(), 0, AtomicOp::kAdd, 1);
        endpoint.Fence();
        break;
      case 5: pending.request = random.OneIn(8) ? endpoint.Close() : endpoint.Flush(); break;
      default:
        pending.buffer.resize(kLargest);
        pending.request = random.OneIn(2) ? endpoint.Receive(1, pending.buffer)
                                          : owner.worker->Receive(1, pending.buffer);
    }
    pending.request = std::move(pending.request).WithTimeout(Duration(random.Skewed(20'000'000)));
    return pending;
  }

  void Act(Random& random) {
    Side& side = sides_[random.Between(0, 1)];
    const std::shared_ptr<Endpoint> endpoint = endpoints_.Any(random);
    if (endpoint == nullptr || !endpoint->status().ok() || random.OneIn(200)) {
      Worker& other = *sides_[&side == sides_.data() ? 1 : 0].worker;
      Endpoint made = Must(other.Connect(side.listener.host_port()));
      made.OnEnd([](const Status& status) { EXPECT_FALSE(status.ok()); });
      if (random.OneIn(2)) made.Flush().WaitFor(50ms);
      return endpoints_.Put(random, std::move(made));
    }
    const std::shared_ptr<Pending> other = pending_.Any(random);
    switch (random.Between(0, 15)) {
      case 0:
        if (other != nullptr) other->request.Cancel();
        break;
      case 1:
        if (other != nullptr) Check(other->request.Wait(), other->buffer);
        break;
      case 2:
        if (other != nullptr) other->request.OnComplete([other](const Completion&) {});
        break;
      case 3: random.OneIn(2) ? side.worker->Progress() : side.worker->Wait(100us); break;
      case 4:
        random.OneIn(2) ? side.worker->Wake() : side.worker->Post([&side] { ++side.callbacks; });
        break;
      case 5: random.OneIn(30) ? endpoint->Abort() : SetHandler(side); break;
      case 6:
        EXPECT_FALSE(side.worker->Snapshot().empty());
        Must(side.region.Lease(0, 8, {.get = true}));
        break;
      case 7:
      case 8:
      case 9: pending_.Put(random, Start(random, *endpoint)); break;
      default: {
        Pending pending = Start(random, *endpoint);
        Check(pending.request.Wait(), pending.buffer);
      }
    }
  }

  void Run(bool progress_thread) {
    for (Side& side : sides_) Open(side, progress_thread);
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (std::uint64_t index = 0; index < kThreads; ++index) {
      threads.emplace_back([this, random = Random(index)]() mutable {
        const auto deadline = std::chrono::steady_clock::now() + kPatience;
        for (int step = 0; step < 1500 || verified_ < 300; ++step) {
          ASSERT_LT(std::chrono::steady_clock::now(), deadline);
          Act(random);
        }
      });
    }
    threads.clear();

    // The workers go while threads still wait on them.
    for (Side& side : sides_) {
      threads.emplace_back([request = side.worker->Receive(2)]() mutable {
        EXPECT_FAILS(request.Wait(), Code::kAborted);
      });
    }
    for (Side& side : sides_) {
      *side.worker = {};
      EXPECT_GT(side.callbacks, 0);
    }
  }

 private:
  const Buffer data_ = Pattern(kLargest + 1000);
  std::atomic<int> verified_ = 0;
  std::array<Side, 2> sides_;
  Shelf<Endpoint> endpoints_;
  Shelf<Pending> pending_;
};
TOWLINE_RUN_ON(ThreadTransports(), ThreadStress);

TEST_P(ThreadStress, WithOnlyTheApplicationsThreads) { Run(/*progress_thread=*/false); }
TEST_P(ThreadStress, BesideProgressThreads) { Run(/*progress_thread=*/true); }

}  // namespace
}  // namespace towline::test
