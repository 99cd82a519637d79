#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "core/lane/remote_access.h"
#include "transport/ib_common/adapter.h"
#include "transport/ib_common/slots.h"

namespace towline::ib {

// A lane's RDMA reads, writes and atomics: its puts and gets, and the reads of a rendezvous.
//
// Posted work cannot be withdrawn, and an access error flushes all behind it. In both cases the
// send queue is stopped, and the work goes on with another. Reads and writes are then posted again.
// An atomic may have been executed, so it fails.
class RdmaQueue final : public core::RemoteAccess, private Memory::User {
 public:
  // Where the work is posted: an rc::Initiator or a dc::SendQueue. It makes no upcalls.
  class SendQueue {
   public:
    // False before the first, and from Replace until there can be another.
    virtual bool usable() const = 0;
    // Whether it takes up to two requests for `work` now, beside the `held` that are posted.
    virtual bool Admit(const core::Work& work, std::size_t held) = 0;
    // Whether its own sends have all completed. If not, it lets them drain for the caller.
    virtual bool Fence() { return true; }
    virtual std::uint32_t max_inline() const = 0;
    // Gives it an id above all that are posted.
    virtual ibv_send_wr& Add(ibv_wr_opcode opcode, const ibv_sge& data, unsigned flags) = 0;
    // Posts what was added, the last of it signalled.
    virtual void PostAdded() = 0;
    virtual void OnRetired(std::size_t /*requests*/) {}
    // Post has taken nothing, so the lane must be serviced once there is room.
    virtual void OnBusy() = 0;
    // Whether the device completes this work within a moment.
    virtual bool Await(std::uint64_t id) = 0;
    // Stops the device at once, and calls OnStopped.
    virtual void Replace() = 0;

   protected:
    ~SendQueue() = default;
  };

  // The peer's `terms` must last, and be known by the first Post.
  RdmaQueue(SendQueue& queue, Adapter& adapter, SlotPool& slots, const Terms& terms)
      : queue_(queue), adapter_(adapter), slots_(slots), terms_(terms) {}
  ~RdmaQueue() { DropFlushed(); }

  std::size_t Post(const core::Work& work, core::WorkToken& token) override;
  void Commit() override;
  void Reclaim(const core::WorkToken& token) override;

  // Whether Post has refused work, so that the lane owes an OnWritable.
  bool core_waits() const { return core_waits_; }
  bool TakeCoreWaits() { return std::exchange(core_waits_, false); }

  bool idle() const { return posted_.empty(); }
  bool has_work() const { return !idle() || has_flushed() || core_waits_; }
  bool has_flushed() const { return !flushed_.empty(); }
  // The device will touch none of the posted work's memory again.
  void OnStopped();
  // Drops what a stop has left.
  void DropFlushed();

  // These two make upcalls. OnCompletion deals with an access error, and returns any other failure
  // of this queue's work for the send queue to judge. Resume deals with what a stop has left, and
  // returns false if it must wait for room.
  Status OnCompletion(const ibv_wc& completion);
  bool Resume();

 private:
  struct Entry : core::ListLink<Entry> {
    Entry(const core::Work& work, core::WorkToken& token) : work(work), token(&token) {}

    core::Work work;
    core::WorkToken* token;      // Null once abandoned.
    std::uint64_t id = 0;        // Of its last request.
    std::uint32_t requests = 1;  // A read may take two.
    bool repeated = false;
    // Where the device finds the local bytes: at most one of these, and none if they are inline.
    SlotPool::Slot* slot = nullptr;
    const ibv_mr* region = nullptr;
    Memory::Pinned pinned;
  };

  void Release(Bytes memory) override;

  std::size_t TryPost(const core::Work& work, core::WorkToken& token);
  bool MustWait(const core::Work& work);
  std::uint64_t AddRequest(const core::Work& work, const ibv_sge& data, unsigned flags);
  bool PlaceLocalBytes(Entry& entry, ibv_sge& data, unsigned& flags);
  void Finish(Entry& entry);
  Status OnError(Entry& entry, const ibv_wc& completion);
  void FreeBuffers(absl::FunctionRef<bool(const Entry&)> selected);
  void Retire(Entry& entry);

  core::BlockPool& pool() const { return adapter_.runtime().pool; }

  SendQueue& queue_;
  Adapter& adapter_;
  SlotPool& slots_;
  const Terms& terms_;
  core::IntrusiveList<Entry, Entry> posted_;
  core::IntrusiveList<Entry, Entry> flushed_;
  std::uint64_t completed_ = 0;  // The newest id in posted_ that is known to have completed.
  // Of posted_.
  std::size_t requests_ = 0;
  std::size_t reads_ = 0;  // The requests that are reads or atomics.
  std::size_t bytes_ = 0;
  std::size_t slots_held_ = 0;
  std::size_t unsignalled_ = 0;
  CopyOrRegister choice_;
  std::size_t unpinnable_bytes_ = 0;  // To copy before trying to register again.
  bool core_waits_ = false;
};

}  // namespace towline::ib
