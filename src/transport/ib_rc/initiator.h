#pragma once

#include <cstdint>
#include <optional>

#include "transport/ib_common/rdma_queue.h"
#include "transport/ib_rc/rc_transport.h"
#include "transport/ib_rc/read_requester.h"

namespace towline::rc {

// A queue pair for a lane's own RDMA work. It asks the control thread for one when there is work,
// and replaces it by destroying it, and asking again. That of kRequesterIndex is for served reads.
class Initiator final : private ib::RdmaQueue::SendQueue {
 public:
  // Set in the ids of its work requests.
  static constexpr std::uint64_t kIdBit = std::uint64_t{1} << 62;
  static constexpr std::uint32_t kSerialMask = 0x3fff;

  Initiator(RcTransport& transport, RcLane& lane, std::uint8_t index);
  ~Initiator() { Close(); }

  ib::RdmaQueue& rdma() { return rdma_; }
  std::uint32_t number() const { return pair_.number(); }
  bool used() const { return stage_ == Stage::kUsed; }
  // False if its first queue pair could not be made.
  bool available() const { return stage_ != Stage::kUnavailable; }
  void OnAttached(const Status& status, Attachment attachment);
  // The peer's ReadServer will answer no more. `serial` is its attachment's, in kSerialMask.
  void OnServerStopped(std::uint32_t serial);
  // For good, and at once. It needs no memory if it is repeated, or the adapter has halted.
  void Close();

  // Makes upcalls.
  void OnCompletion(ibv_wc completion);

 private:
  enum class Stage : std::uint8_t { kUnused, kFirstAttach, kUsed, kUnavailable };

  bool usable() const override { return pair_.is_open(); }
  bool Admit(const core::Work&, std::size_t held) override;
  std::uint32_t max_inline() const override { return pair_.max_inline(); }
  ibv_send_wr& Add(ibv_wr_opcode opcode, const ibv_sge& data, unsigned flags) override;
  void PostAdded() override;
  void OnRetired(std::size_t requests) override {
    transport_.ReturnEntries(requests * entries_each());
  }
  void OnBusy() override;
  bool Await(std::uint64_t id) override;
  void Replace() override;

  // A served read completes twice.
  std::size_t entries_each() const { return index_ == kRequesterIndex ? 2 : 1; }
  int Post(ib::WorkChain& chain);
  void Destroy();

  RcTransport& transport_;
  RcLane& lane_;
  std::optional<ReadRequester> requester_;  // With each queue pair for served reads.
  ib::RcQueuePair pair_;
  std::uint64_t serial_ = 0;
  ib::RdmaQueue rdma_;
  // Completions up to this id are of earlier queue pairs, which may have had the same number.
  std::uint64_t stale_ = UINT64_MAX;
  int silences_ = 0;
  core::Timer retry_;
  const std::uint8_t index_;
  Stage stage_ = Stage::kUnused;
  // The device has refused a post, so a later completion would vouch for work that was never done.
  bool refused_ = false;
};

}  // namespace towline::rc
