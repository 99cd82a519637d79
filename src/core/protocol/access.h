// Cuts accesses to a peer's memory into Work for a RemoteAccess, and adds up the results.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/base/intrusive_list.h"
#include "core/lane/remote_access.h"
#include "core/memory/gpu_buffers.h"

namespace towline::core {

class AccessQueue;

// A put, get or atomic in progress, or the read of a rendezvous: any number of pieces in one
// region, with one outcome.
class Access : public ListLink<Access>, private WorkToken {
 public:
  using Piece = GetPiece;  // A put only reads its buffer.

  // Stops it for good, with its buffers free (G2). Does nothing if it has finished.
  void Withdraw();
  // Null unless some of its buffers are on a GPU.
  const GpuBuffers* gpu() const {
    return gpu_ != nullptr && gpu_->has_gpu_memory() ? gpu_ : nullptr;
  }
  // Before it starts. As Registrar::RegisterForWork, for each piece and until it is withdrawn.
  void RegisterGpuMemory(Registrar& port);

  // Whether it may have had an effect.
  Delivery delivery() const { return posted_ == 0 ? Delivery::kNotDelivered : Delivery::kUnknown; }

 protected:
  // `work` is the first piece, and `more` the rest. That must last, and so must `gpu`.
  // Field by field: a copy of the whole would stall on the stores that have just filled it.
  Access(const Work& work, std::span<const Piece> more, const GpuBuffers* gpu)
      : work_{work.kind,
              work.op,
              work.yields,
              false,
              {work.region[0], work.region[1]},
              {work.device.address, work.device.key, work.device.port},
              work.shared_at,
              work.offset,
              work.local,
              work.size,
              work.operand,
              work.expected},
        more_(more),
        gpu_(gpu) {}
  ~Access() = default;

  const Work& work() const { return work_; }
  // For one that has finished or was withdrawn. Starting it then waits until no earlier work can
  // land, as Work::Kind::kFence.
  void BecomeFence();

  // Once, unless it is withdrawn. It may destroy the access.
  virtual void OnFinished(const Status& status, std::uint64_t fetched) = 0;

 private:
  friend AccessQueue;

  void OnWorkDone(const Status& status, std::size_t size, std::uint64_t fetched) final;

  // Moves on to a piece with bytes left. Returns false if there is none.
  bool Advance();
  void Finish(const Status& status, std::uint64_t fetched);

  // A device has only 64-bit add and compare-swap. Any other atomic guesses the word that holds its
  // operand, and swaps in the result until the guess was right.
  Work NextGuess() const;
  void OnGuessed(std::uint64_t word);
  unsigned Shift() const;
  std::uint64_t Field(std::uint64_t word) const;

  Work work_;  // What is left of the current piece.
  std::span<const Piece> more_;
  const GpuBuffers* gpu_;
  std::vector<Registration> registrations_;
  AccessQueue* queue_ = nullptr;
  std::uint64_t posted_ = 0;
  std::uint64_t done_ = 0;
  bool emulated_ = false;
  std::uint64_t guess_ = 0;
};

// Posts accesses first come, first served.
class AccessQueue {
 public:
  enum class Atomics : std::uint8_t { kAll, kOfADevice };

  AccessQueue(RemoteAccess& backend, Atomics atomics) : backend_(&backend), atomics_(atomics) {}

  // An access with no bytes finishes within this call, and so may a fence. So does one that the
  // backend cannot execute, with Code::kUnavailable.
  void Start(Access& access);
  void Pump();
  // The backend is gone, and has let go of all buffers.
  void FailAll(const Status& cause);

 private:
  friend Access;

  RemoteAccess* backend_;
  const Atomics atomics_;
  IntrusiveList<Access, Access> waiting_;
  IntrusiveList<Access, Access> posted_;
};

}  // namespace towline::core
