#pragma once

#include <memory>

#include "core/base/hash_table.h"
#include "core/endpoint/channel.h"
#include "core/memory/copy_queue.h"
#include "core/protocol/regions.h"

namespace towline::core {

class Responder;

// Makes a Responder's copies to and from the regions that are on a GPU.
class GpuResponder final : private CopyQueue {
 public:
  // One put or get. Once it is destroyed, no copy of its own touches the region.
  class Request : public ListLink<Request> {
   public:
    Request(GpuResponder& owner, const Work& work, const RegionCore& region);
    Request(const Request&) = delete;
    Request& operator=(const Request&) = delete;
    ~Request() { owner_.staged_bytes_ -= ahead_; }

    bool is_put() const { return is_put_; }
    // Where the request's payload goes. OnArrived follows, whether it has one or not.
    Scatter destination();
    void OnArrived();

    // None until it can be answered. Then the payload lasts as long as this.
    struct Outcome {
      AccessResult result = AccessResult::kDone;
      Bytes payload{};
    };
    std::optional<Outcome> outcome();

   private:
    friend GpuResponder;

    GpuResponder& owner_;
    const RegionCore& region_;
    const MutableBytes place_;
    const bool is_put_;
    const bool by_reference_;
    bool refused_ = false;
    std::size_t ahead_ = 0;  // Its part of staged_bytes_.
    IpcReference::Encoded reference_{};
    Staged staged_;
    Copies copies_;
  };

  GpuResponder(CopyEngine& engine, Channel& channel, Responder& responder)
      : CopyQueue(engine), channel_(channel), responder_(responder) {}
  GpuResponder(const GpuResponder&) = delete;
  GpuResponder& operator=(const GpuResponder&) = delete;
  // Its requests must be gone.
  ~GpuResponder();

  // Starts the copies of the requests that have arrived, as far as there is room.
  void Pump();
  // Whether the peer may be reading a region by itself, until that is revoked.
  bool has_references_out() const { return !referenced_.empty(); }
  void OnRevoked(const RegionCore& region);

 private:
  void OnCopied() override;

  Channel& channel_;
  Responder& responder_;
  const std::shared_ptr<IpcGuard> guard_ = channel_.session().lane().ipc_guard();
  IntrusiveList<Request, Request> unstaged_gets_;
  std::size_t staged_bytes_ = 0;       // Of gets that have yet to be answered.
  FlatSet<std::uint64_t> referenced_;  // Regions, as the guard's users.
};

}  // namespace towline::core
