#pragma once

#include <array>
#include <cstdint>

#include "core/endpoint/access_frames.h"
#include "core/endpoint/channel.h"

namespace towline::core {

// Carries out work on any lane, by asking the peer's Responder.
class Requester final : public RemoteAccess {
 public:
  explicit Requester(Channel& channel) : channel_(channel) {}

  std::size_t Post(const Work& work, WorkToken& token) override;
  void Commit() override {}
  void Abandon(const WorkToken& token) override;

  Scatter OnAnswer(const Control& answer, std::size_t payload_size);
  // Returns whether a Post that found no room would now find some.
  bool OnAnswerEnd();

 private:
  struct Open final : SendToken {
    void OnSent() override { in_lane = false; }

    WorkToken* token = nullptr;  // Null once abandoned.
    std::byte* destination = nullptr;
    std::uint32_t size = 0;
    bool is_get = false;
    bool in_lane = false;
  };

  Open& At(std::uint64_t number) { return open_[number % open_.size()]; }

  Channel& channel_;
  std::array<Open, kMaxOpenRequests> open_;
  std::uint64_t asked_ = 0;
  std::uint64_t answered_ = 0;
  std::optional<Control> landing_;  // The answer to the oldest request.
};

}  // namespace towline::core
