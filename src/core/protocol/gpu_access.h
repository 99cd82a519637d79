#pragma once

#include <memory>

#include "core/endpoint/channel.h"
#include "core/memory/copy_queue.h"
#include "core/protocol/access.h"

namespace towline::core {

// Carries out the puts and gets whose local bytes are on a GPU, by another RemoteAccess. Each piece
// of work takes the first of these that can take it, and the last if that one then fails:
//
//   in place      A NIC reaches the GPU's memory.
//   by reference  The region is on a GPU of this host. The side that the bytes are for copies them.
//   staged        They pass through host memory.
class GpuAccess final : private RemoteAccess, private CopyQueue {
 public:
  // `guard` is null unless work may go by reference, and then `backend` is `software`.
  GpuAccess(CopyEngine& engine, Channel& channel, RemoteAccess& backend, RemoteAccess& software,
            std::shared_ptr<IpcGuard> guard);
  GpuAccess(const GpuAccess&) = delete;
  GpuAccess& operator=(const GpuAccess&) = delete;
  ~GpuAccess() { Clear(); }

  void Start(Access& access) { queue_.Start(access); }
  // The backend may have gained room.
  void Pump();
  // As AccessQueue::FailAll.
  void FailAll(const Status& cause);

 private:
  enum class Way : std::uint8_t { kInPlace, kByReference, kStaged };

  // What one Post has taken.
  struct Piece final : WorkToken, ListLink<Piece> {
    Piece(GpuAccess& owner, const Work& work, WorkToken& token, RemoteAccess& backend, Way way)
        : owner(owner), work(work), token(token), backend(&backend), way(way) {}
    void OnWorkDone(const Status& status, std::size_t size, std::uint64_t) override {
      owner.OnDone(*this, status, size);
    }

    GpuAccess& owner;
    Work work;
    WorkToken& token;
    RemoteAccess* backend;
    Way way;
    bool is_repeat = false;
    std::size_t posted = 0;
    std::size_t done = 0;
    Status status;
    IpcReference::Encoded reference{};
    Staged staged;
    Copies copies;
  };
  using Pieces = IntrusiveList<Piece, Piece>;

  std::size_t Post(const Work& work, WorkToken& token) override;
  bool CanExecute(const Work& work) override;
  void Commit() override;
  void Reclaim(const WorkToken& token) override;
  void OnCopied() override;

  Piece& NewPiece(const Work& work, std::size_t most, WorkToken& token, RemoteAccess& backend,
                  Way way);
  std::size_t PostAtOnce(Piece& piece, const Work& work);
  std::optional<std::size_t> PostByReference(const Work& work, WorkToken& token);
  Piece* PostStaged(const Work& work, WorkToken& token, RemoteAccess& backend);
  void PostRepeats();
  void Forward();
  void OnDone(Piece& piece, const Status& status, std::size_t size);
  void Land(Piece& piece);
  void Repeat(Piece& piece);
  void Report(Piece& piece, const Status& status);
  void TakeBack(Piece& piece);
  void RevokeIfOpen(const Piece& piece);
  void Delete(Piece& piece);
  void Clear();

  BlockPool& pool_;
  Channel& channel_;
  RemoteAccess& backend_;
  RemoteAccess& software_;
  const std::shared_ptr<IpcGuard> guard_;
  AccessQueue queue_{*this, AccessQueue::Atomics::kAll};

  // A piece passes through these in this order, or through some of them.
  Pieces repeats_;   // To be staged after all.
  Pieces unposted_;  // A put may still be on its way to host memory.
  Pieces posted_;
  Pieces landing_;  // A get may still be on its way to the GPU.
  std::size_t pieces_ = 0;
  std::size_t staged_bytes_ = 0;
  std::size_t bytes_to_stage_ = 0;  // After a reference has failed, before the next is tried.
};

}  // namespace towline::core
