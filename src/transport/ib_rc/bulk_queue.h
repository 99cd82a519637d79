#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "core/base/block_pool.h"
#include "core/lane/remote_access.h"
#include "transport/ib_rc/queue_pair.h"

namespace towline::rc {

// A lane's RDMA reads, writes and atomics, on a queue pair that can be replaced.
//
// Posted work cannot be withdrawn, and an access error flushes all behind it. In both cases the
// queue pair is destroyed and another is asked for. Reads are then posted again; writes and atomics
// may have been executed, so they fail.
class BulkQueue final : public core::RemoteAccess {
 public:
  // Set in the ids of its work requests.
  static constexpr std::uint64_t kIdBit = std::uint64_t{1} << 62;

  class Owner {
   public:
    // These three come from within the queue's methods, so they must not call up.
    virtual void OnBulkBusy() = 0;
    virtual void OnBulkLost(std::uint32_t queue_pair) = 0;
    virtual void OnBulkFailed(const Status& cause) = 0;

   protected:
    ~Owner() = default;
  };

  struct Limits {
    std::size_t read_depth;
    std::size_t max_message;
  };

  BulkQueue(Resources& resources, core::BlockPool& pool, Owner& owner, QueuePair pair,
            Limits limits)
      : resources_(resources),
        pool_(pool),
        owner_(owner),
        limits_(limits),
        pair_(std::move(pair)) {}
  BulkQueue(const BulkQueue&) = delete;
  BulkQueue& operator=(const BulkQueue&) = delete;
  ~BulkQueue() { Close(); }

  std::size_t Post(const core::Work& work, core::WorkToken& token) override;
  void Commit() override;
  void Abandon(const core::WorkToken& token) override;

  // Lets go of a local region that is about to be deregistered.
  void Release(const ibv_mr& region);
  // For good, and at once.
  void Close();

  // 0 while it has none.
  std::uint32_t number() const { return pair_.qp == nullptr ? 0 : pair_.qp->qp_num; }
  void Renew(QueuePair pair) { pair_ = std::move(pair); }

  // These two call up. Resume deals with what a lost queue pair left, and returns false if it must
  // wait for places or slots.
  void OnCompletion(const ibv_wc& completion);
  bool Resume();

 private:
  struct Entry : core::ListLink<Entry> {
    Entry(const core::Work& work, core::WorkToken& token) : work(work), token(&token) {}

    core::Work work;
    core::WorkToken* token;  // Null once abandoned.
    std::uint64_t id = 0;
    // Where the device finds the local bytes: at most one of these, and none if they are inline.
    ib::SlotPool::Slot* slot = nullptr;
    const ibv_mr* region = nullptr;
    ib::MrPtr pinned;
  };

  std::size_t TryPost(const core::Work& work, core::WorkToken& token);
  bool PlaceLocalBytes(Entry& entry, ibv_sge& data, unsigned& flags);
  void Finish(Entry& entry);
  void OnError(Entry& entry, ibv_wc_status status);
  void FreeBuffers(absl::FunctionRef<bool(const Entry&)> selected);
  bool AwaitDevice(std::uint64_t id);
  void Retire(Entry& entry);
  void DestroyQueuePair();
  void Replace();

  Resources& resources_;
  core::BlockPool& pool_;
  Owner& owner_;
  const Limits limits_;
  QueuePair pair_;
  core::IntrusiveList<Entry, Entry> posted_;
  core::IntrusiveList<Entry, Entry> flushed_;
  std::uint64_t completed_ = 0;  // The newest id known to be.
  // Of posted_.
  std::size_t count_ = 0;
  std::size_t reads_ = 0;
  std::size_t bytes_ = 0;
  std::size_t slots_held_ = 0;
  std::size_t unsignalled_ = 0;
  std::size_t unpinnable_bytes_ = 0;  // To copy before trying to register again.
  int silences_ = 0;
};

}  // namespace towline::rc
