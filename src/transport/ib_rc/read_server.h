#pragma once

#include <array>
#include <cstdint>

#include "transport/ib_rc/rc_transport.h"

namespace towline::rc {

// Answers a peer's requests for served reads, on one queue pair. Posted work cannot be withdrawn,
// so if memory is wanted back in mid-send it stops for good, and the peer attaches another.
class ReadServer final : private ib::Memory::User {
 public:
  // Set in the ids of its work requests.
  static constexpr std::uint64_t kIdBit = std::uint64_t{1} << 61;

  ReadServer(RcTransport& transport, RcLane& lane, Attachment attachment);
  ReadServer(const ReadServer&) = delete;
  ReadServer& operator=(const ReadServer&) = delete;
  ~ReadServer() = default;

  // For good, and at once. It needs no memory if it is repeated, or the adapter has halted.
  void Destroy();

  bool is_answering() const;
  // Posts receives for requests, as far as the completion queue can spare entries.
  void Replenish();
  void OnCompletion(const ibv_wc& completion);

 private:
  // A buffer for a request. It holds one entry of the completion queue unless it is idle: first for
  // the receive, and then for the answer.
  struct Exchange final : ServedWindows::Reader {
    enum class Stage : std::uint8_t { kIdle, kReceiving, kAnswering };

    void Finish() override { server->Finish(*this); }
    void ForgetSource() {
      Unlink();
      source = {};
    }

    ReadServer* server = nullptr;
    Stage stage = Stage::kIdle;
    Bytes source;  // That the device may be reading.
  };

  void Release(Bytes memory) override;

  std::size_t IndexOf(const Exchange& exchange) const {
    return static_cast<std::size_t>(&exchange - exchanges_.data());
  }
  std::uint64_t IdOf(std::size_t index) const { return first_id_ + index; }
  void Answer(Exchange& exchange, std::size_t request_size);
  void Finish(Exchange& exchange);
  void Stop();

  RcTransport& transport_;
  RcLane& lane_;
  Attachment attachment_;
  // Earlier servers' completions have other ids, though their queue pair may have had this number.
  const std::uint64_t first_id_;
  std::array<Exchange, kMaxServedReads> exchanges_;
  std::size_t entries_ = 0;
};

}  // namespace towline::rc
