#pragma once

#include <cstdint>

#include "core/protocol/port_keys.h"
#include "core/protocol/requester.h"

namespace towline::core {

// Carries out work with the RDMA devices of an endpoint's lanes, and outlasts any of them.
//
// Each piece of work takes a lane whose far end it has a key for, and among rails the one that
// would finish it first. A put or get that has no such lane goes to the peer's software. So does a
// put that was in flight as its lane was lost: those frames follow our kRetire, and so the peer
// executes them only once no write of the old lane can land any more (G2). A get is dealt out anew.
// Software cannot touch a GPU's memory, so such work fails instead, and its GpuAccess repeats it.
class DeviceRails final : public RemoteAccess {
 public:
  DeviceRails(Runtime& runtime, Channel& channel, Requester& software)
      : runtime_(runtime),
        channel_(channel),
        session_(channel.session()),
        software_(software),
        keys_(runtime.pool, software) {}
  DeviceRails(const DeviceRails&) = delete;
  DeviceRails& operator=(const DeviceRails&) = delete;
  // The lanes must be closed, and `software` cleared.
  ~DeviceRails();

  bool CanExecute(const Work& work) override;
  bool ReachesGpu(const Work& work) override;
  std::size_t Post(const Work& work, WorkToken& token) override;
  void Commit() override;
  void Reclaim(const WorkToken& token) override;

  // As Channel::Owner::OnDeviceLost.
  void OnLost(const Path& path);
  // Repeats or fails the work that lost lanes have left. It makes upcalls.
  void Resume();

 private:
  // What one Post has taken, less what has been reported.
  struct Piece final : WorkToken, ListLink<Piece>, ListLink<WorkToken> {
    Piece(DeviceRails& rails, const Work& work, WorkToken& token, Path* path)
        : rails(rails), work(work), token(token), path(path) {}

    void OnWorkDone(const Status& status, std::size_t size, std::uint64_t fetched) override {
      rails.OnDone(*this, status, size, fetched);
    }

    // If a repeat is lost too, it may be what fails the lanes.
    bool is_dealt_anew() const { return repeated && !is_repeat && work.kind == Work::Kind::kGet; }

    DeviceRails& rails;
    Work work;  // With its own key, and not that of the path.
    WorkToken& token;
    Path* path;                // Null for software.
    std::size_t unposted = 0;  // Its last bytes, which have yet to be repeated.
    bool repeated = false;
    bool is_repeat = false;  // Of another piece, which is its token.
    bool metered = false;
  };

  Path* FindPathTo(const PortKeys::Known& keys, const Work& work) const;
  PortKeys::Known KeysFor(const Work& work, bool striped, bool urgent);
  Stripe ChooseRail(const PortKeys::Known& keys, const Work& work);
  std::size_t PostOn(Path* path, const Work& work, const PortKeys::Known& keys, WorkToken& token);
  bool SeekFirstPort();
  bool Fence(const Work& fence, WorkToken& token);
  void OnDone(Piece& piece, const Status& status, std::size_t size, std::uint64_t fetched);

  Runtime& runtime_;
  Channel& channel_;
  Session& session_;
  Requester& software_;
  PortKeys keys_;
  IntrusiveList<Piece, Piece> posted_;
  IntrusiveList<Piece, Piece> orphans_;
  Path* uncommitted_ = nullptr;
  std::size_t run_bytes_ = 0;  // Posted there since it was chosen.
};

}  // namespace towline::core
