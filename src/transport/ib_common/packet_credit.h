// Flow control for RC and DC, so that each packet finds a buffer in the shared receive queue.
//
// Packets are numbered, and a sender may send those below a limit. The receiver keeps that limit a
// window ahead of what it has read. A window doubles when its sender runs dry, and shrinks while it
// is more than twice the buffers that are in no window. So busy lanes converge on equal shares, and
// leave some for a newcomer.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "core/base/wire.h"

namespace towline::ib {

// Counts a lane's packets in one direction, and wraps.
using PacketNumber = std::uint32_t;
// Just before the wrap, so that ordinary traffic meets it.
inline constexpr PacketNumber kFirstPacket = 0xffff'ffe0;

inline constexpr int kMinWindow = 4;
inline constexpr int kMaxWindow = 48;

// The sender's side: the packets that it may still send.
struct PacketCredit {
  int available() const { return core::Distance(next, limit); }
  void Raise(PacketNumber to) {
    if (core::Distance(limit, to) > 0) limit = to;
  }
  // Skips the packets beyond the smallest window, and returns how many.
  int GiveBack() {
    const int surplus = std::max(available() - kMinWindow, 0);
    next += static_cast<PacketNumber>(surplus);
    return surplus;
  }

  PacketNumber next = kFirstPacket;
  PacketNumber limit = kFirstPacket;
};

// Counts one transport's free receive buffers. CreditBudget, in the core, counts messages' bytes.
struct ReceiveBudget {
  int ungranted;   // No sender has credit for them.
  int unassigned;  // Windows may still take them. Negative if the smallest windows exceed them.
};

// The receiver's side: one lane's share of the budget.
class PacketWindow {
 public:
  explicit PacketWindow(ReceiveBudget& budget) : budget_(budget) {}
  PacketWindow(const PacketWindow&) = delete;
  PacketWindow& operator=(const PacketWindow&) = delete;
  ~PacketWindow() { Close(); }

  int size() const { return size_; }
  PacketNumber expected() const { return expected_; }
  // The packets that may yet come.
  int granted() const { return core::Distance(expected_, limit_); }

  // Whether the sender should be told now, if no packet of ours does that anyway.
  bool owes_update() const { return 2 * core::Distance(advertised_, limit_) >= size_; }
  // Returns the limit, which the caller tells the sender.
  PacketNumber Advertise() { return advertised_ = limit_; }
  PacketNumber advertised() const { return advertised_; }

  void Resize(int size) { budget_.unassigned -= size - std::exchange(size_, size); }
  // For a sender that has run dry.
  void Grow() {
    Resize(size_ + std::clamp(((2 * budget_.unassigned) - size_) / 3, 0,
                              std::min(size_, kMaxWindow - size_)));
  }
  // Raises the limit until `packets` are granted, as far as there are buffers.
  void Grant(int packets) {
    const int more = std::clamp(packets - granted(), 0, budget_.ungranted);
    budget_.ungranted -= more;
    limit_ += static_cast<PacketNumber>(more);
  }
  // A packet has been read, and its credit is not replaced. One that had none found a spare buffer.
  void Consume() {
    granted() == 0 ? void(++limit_) : void(++budget_.ungranted);
    ++expected_;
  }
  // A packet has been read, and the window moves on.
  void Slide() {
    const bool too_large = size_ > kMinWindow && size_ > 2 * budget_.unassigned;
    if (granted() == size_ && !too_large) [[likely]] {
      ++expected_;
      ++limit_;
      return;
    }
    Consume();
    if (too_large) Resize(size_ - 1);
    Grant(size_);
  }
  // As PacketCredit::GiveBack has returned.
  void OnGivenBack(int packets) {
    Resize(std::max(kMinWindow, size_ - packets));
    while (packets-- != 0) Consume();
    Grant(size_);
  }
  // Takes back all credit, which the sender must be unable to use.
  void Close() {
    budget_.ungranted += granted();
    limit_ = advertised_ = expected_;
    Resize(0);
  }

 private:
  ReceiveBudget& budget_;
  PacketNumber expected_ = kFirstPacket;
  PacketNumber limit_ = kFirstPacket;
  PacketNumber advertised_ = kFirstPacket;
  int size_ = 0;
};

}  // namespace towline::ib
