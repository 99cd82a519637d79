#include "transport/ib_dc/mlx5/self_test.h"

#include <cerrno>
#include <chrono>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "core/base/random.h"

namespace towline::dc {
namespace {

constexpr Duration kLongestTest = std::chrono::seconds(1);

Status TestFailure(std::string_view why) {
  return {Code::kUnavailable, "DC failed its test over loopback: " + std::string(why)};
}

std::uint64_t WordIn(Bytes bytes) {
  std::uint64_t word = 0;
  std::memcpy(&word, bytes.data(), std::min(bytes.size(), sizeof word));
  return word;
}

// Runs one work request at a time, with a word of its own as the local side.
class Loopback {
 public:
  Loopback(BackEnd& back_end, DcTransport& transport, const ib::Peer& self,
           std::uint32_t region_target)
      : back_end_(back_end), transport_(transport), self_(self), region_target_(region_target) {}
  ~Loopback() { queues_.slots.Return(slot_); }

  MutableBytes word() const { return slot_.bytes.first(sizeof(std::uint64_t)); }
  std::uint64_t received() const { return received_; }

  // Its id is below the pool's first, which so ignores a completion that comes late.
  ibv_send_wr& Add(ibv_wr_opcode opcode, unsigned flags = 0) {
    return chain_.Add(1, opcode, queues_.slots.Describe(word()), flags | IBV_SEND_SIGNALED);
  }
  void Reset() { back_end_.Reset(0); }
  unsigned inline_flag() const {
    return ib::FlagIf(back_end_.max_inline() >= word().size(), IBV_SEND_INLINE);
  }

  Status Run(std::string_view what, int completions = 1) {
    if (const int error = back_end_.Post(0, chain_, self_, region_target_)) {
      return ib::VerbsFailure("post", error);
    }
    ib::CompletionQueue& cq = queues_.cq;
    for (; completions != 0; --completions) {
      for (cq.PollBatch(); !cq.has_polled(); cq.PollBatch()) {
        transport_.adapter().system().pause(std::chrono::microseconds(20));
        if (transport_.runtime().clock->Now() >= deadline_) {
          return TestFailure(std::string(what) + " did not complete");
        }
      }
      const ibv_wc done = cq.Pop();
      if ((done.wr_id & ib::ReceiveQueue::kIdBit) != 0) {
        if (done.status == IBV_WC_SUCCESS) received_ = WordIn(queues_.receives.DataOf(done));
        queues_.receives.Release(done.wr_id);
      }
      if (done.status != IBV_WC_SUCCESS) {
        return TestFailure(ib::WorkFailure(what, done).message());
      }
    }
    return {};
  }

 private:
  BackEnd& back_end_;
  DcTransport& transport_;
  const ib::Peer& self_;
  const std::uint32_t region_target_;
  const core::Instant deadline_ = transport_.runtime().clock->Now() + kLongestTest;
  ib::SharedQueues& queues_ = transport_.queues();
  ib::SlotPool::Slot& slot_ = *queues_.slots.Take(0);
  ib::WorkChain chain_;
  std::uint64_t received_ = 0;
};

Status Exercise(Loopback& loopback, core::DeviceKey remote, bool atomics) {
  const std::uint64_t word = core::DrawRandom() | 1;
  std::memcpy(loopback.word().data(), &word, sizeof word);
  loopback.Add(IBV_WR_SEND);
  if (Status status = loopback.Run("a send", 2); !status.ok()) return status;
  loopback.Reset();
  loopback.Add(IBV_WR_SEND, loopback.inline_flag());
  if (Status status = loopback.Run("a small send after a reset", 2); !status.ok()) return status;
  loopback.Add(IBV_WR_RDMA_WRITE).wr.rdma = {remote.address, remote.key};
  if (Status status = loopback.Run("a write"); !status.ok()) return status;
  const std::uint64_t added = atomics ? 0x0102 : 0;
  if (atomics) {
    loopback.Add(IBV_WR_ATOMIC_FETCH_AND_ADD).wr.atomic = {remote.address, added, 0, remote.key};
    if (Status status = loopback.Run("an atomic"); !status.ok()) return status;
  }
  const std::uint64_t fetched = WordIn(loopback.word());
  std::ranges::fill(loopback.word(), std::byte{0});
  loopback.Add(IBV_WR_RDMA_READ).wr.rdma = {remote.address, remote.key};
  if (Status status = loopback.Run("a read"); !status.ok()) return status;
  const bool right =
      loopback.received() == word && fetched == word && WordIn(loopback.word()) == word + added;
  return right ? Status() : TestFailure("the data came back wrong");
}

}  // namespace

Status TestOverLoopback(BackEnd& back_end, DcTransport& transport, std::uint32_t region_target) {
  const ib::Device& device = transport.device();
  ibv_ah_attr route = device.PathTo(device.source().address);
  ib::AddressHandlePtr path(ib::Verbs().ibv_create_ah(device.domain(), &route));
  if (path == nullptr) return ib::VerbsFailure("find a path to our own port", errno);
  ib::Peer self{{}, std::move(path)};
  back_end.FillTerms(self.terms);

  const bool atomics = device.limits().atomic_cap != IBV_ATOMIC_NONE;
  const auto word = std::make_unique<std::uint64_t>();
  const Result<core::Registration> remote = transport.adapter().memory().Register(
      std::as_writable_bytes(std::span(word.get(), 1)), {true, true, atomics},
      core::Registrar::Lifetime::kOperation, nullptr);
  if (!remote.ok()) return remote.status();

  Loopback loopback(back_end, transport, self, region_target);
  // After a failure or an exception, its work may still be under way.
  absl::Cleanup stop = [&loopback] { loopback.Reset(); };
  const Status status = Exercise(loopback, remote->key(), atomics);
  if (status.ok()) std::move(stop).Cancel();
  return status;
}

}  // namespace towline::dc
