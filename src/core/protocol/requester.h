#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/base/block_pool.h"
#include "core/endpoint/access_frames.h"
#include "core/endpoint/channel.h"

namespace towline::core {

// Carries out work on any lane, by asking the peer's Responder.
class Requester final : public RemoteAccess {
 public:
  Requester(BlockPool& pool, Channel& channel) : pool_(pool), channel_(channel) {}

  std::size_t Post(const Work& work, WorkToken& token) override;
  void Commit() override {}
  void Reclaim(const WorkToken& token) override;

  Scatter OnResponse(const Control& response, std::size_t payload_size);
  // Returns whether a Post that had to wait may now succeed.
  bool OnResponseEnd();
  // The lane is gone. It must be, before this is destroyed.
  void Clear();

 private:
  // A request that awaits its response.
  struct Open final : SendToken, ListLink<Open>, ListLink<WorkToken> {
    void OnSent() override { in_lane = false; }

    WorkToken* token = nullptr;  // Null once abandoned.
    std::byte* destination = nullptr;
    std::uint32_t size = 0;
    std::uint32_t payload = 0;  // As AccessRequest::PayloadOf.
    bool is_get = false;
    bool in_lane = false;
  };

  bool full() const;
  bool CanShareResponse(std::uint64_t further);
  void Conclude(Open& open, const Status& status, std::uint64_t fetched);

  BlockPool& pool_;
  Channel& channel_;
  IntrusiveList<Open, Open> open_;
  std::size_t open_count_ = 0;
  std::size_t open_bytes_ = 0;
  std::size_t abandoned_writes_ = 0;  // Open puts and atomics, which may yet land.
  std::optional<Control> incoming_;   // The response to the oldest request.
  std::vector<std::byte> reason_;     // Its payload, if the peer's GPU has failed.
};

}  // namespace towline::core
