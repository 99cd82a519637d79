#pragma once

#include <cstdint>
#include <memory>

#include "core/endpoint/access_frames.h"
#include "core/endpoint/channel.h"
#include "core/protocol/context.h"
#include "core/protocol/gpu_responder.h"
#include "core/protocol/regions.h"

namespace towline::core {

// Executes a peer's requests on this worker's regions, checking each whatever the peer's key says.
class Responder final : private RegionUser {
 public:
  Responder(Context& context, Channel& channel) : context_(context), channel_(channel) {}
  Responder(const Responder&) = delete;
  Responder& operator=(const Responder&) = delete;
  ~Responder() { Clear(); }

  Scatter OnRequest(const Work& work);
  void OnRequestEnd();
  // Sends the responses that wait. It must follow each run of requests.
  void Pump();
  // The lane is gone.
  void Clear();

 private:
  struct Response final : SendToken, ListLink<Responder> {
    explicit Response(Responder& responder) : responder(responder) {}

    void OnSent() override { responder.Retire(*this); }
    bool says_only_done() const {
      return result == AccessResult::kDone && size == 0 && fetched == 0 && on_gpu == nullptr;
    }

    Responder& responder;
    std::uint64_t fetched = 0;
    const RegionCore* region = nullptr;  // While its memory is still to be touched.
    const std::byte* data = nullptr;     // A get's.
    std::uint32_t size = 0;
    std::uint16_t further = 0;  // The later requests that it answers too.
    AccessResult result = AccessResult::kDone;
    std::unique_ptr<GpuResponder::Request> on_gpu;
  };

  void OnRevoked(const RegionCore& region) override;
  void AnswerWithKey(const RegionCore& region, std::uint64_t port, Response& response);
  Scatter BeginOnGpu(const Work& work, Response& response);
  static bool TakeOutcome(Response& response);
  void Retire(Response& response);
  void UnlinkIfIdle();

  Context& context_;
  Channel& channel_;
  std::unique_ptr<GpuResponder> gpu_;  // Made on first use.
  Response* incoming_ = nullptr;       // For the request whose frame is coming in.
  IntrusiveList<Response, Responder> unsent_;
  IntrusiveList<Response, Responder> in_lane_;
  std::size_t unanswered_ = 0;
  bool owes_ack_ = false;  // For a put whose data the peer's session has borrowed.
};

}  // namespace towline::core
