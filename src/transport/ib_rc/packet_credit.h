#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace towline::rc {

// Flow control between two message queues, so that a packet finds a receive buffer. Each packet
// with data takes one credit. The rest of the protocol rides in every packet's immediate data, and
// an empty packet needs no credit.
//
// A window doubles when its sender runs dry, and shrinks while it is more than twice the receives
// that are promised to nobody. So busy lanes converge on equal shares.
class PacketCredit {
 public:
  static constexpr std::ptrdiff_t kMinWindow = 4;
  static constexpr std::ptrdiff_t kMaxWindow = 48;

  // Immediate data: the grant in the low byte, unused credit given back in the next, then these.
  static constexpr std::uint32_t kHungry = 1 << 16;  // That was my last credit.
  static constexpr std::uint32_t kHangUp = 1 << 17;  // This is my last packet.

  explicit PacketCredit(std::ptrdiff_t& unpromised) : unpromised_(unpromised) {
    Resize(kMinWindow);
  }
  PacketCredit(const PacketCredit&) = delete;
  PacketCredit& operator=(const PacketCredit&) = delete;
  ~PacketCredit() { Resize(0); }

  bool available() const { return credit_ != 0; }
  // Whether an empty packet should go now, if no other does.
  bool has_news() const { return 2 * owed_ >= window_ || unused_ != 0; }

  // Returns the packet's immediate data.
  std::uint32_t OnSend(bool has_data) {
    credit_ -= has_data ? 1 : 0;
    sent_lately_ |= has_data;
    return static_cast<std::uint32_t>(std::exchange(owed_, 0) | (std::exchange(unused_, 0) << 8)) |
           (has_data && credit_ == 0 ? kHungry : 0);
  }

  // A peer that lies gains only a wait in its own device, so its figures are merely kept in range.
  void OnReceive(std::uint32_t immediate, bool has_data) {
    credit_ = std::min(credit_ + (immediate & 0xff), 2 * kMaxWindow);
    if (const std::ptrdiff_t unused = (immediate >> 8) & 0xff) {
      Resize(std::max(kMinWindow, window_ - unused));
    }
    if (!has_data) return;
    if (window_ > kMinWindow && window_ > 2 * unpromised_) return Resize(window_ - 1);
    std::ptrdiff_t growth = 0;
    if ((immediate & kHungry) != 0) {
      growth = std::clamp<std::ptrdiff_t>(((2 * unpromised_) - window_) / 3, 0,
                                          std::min(window_, kMaxWindow - window_));
      Resize(window_ + growth);
    }
    owed_ = std::min(owed_ + 1 + growth, kMaxWindow);
  }

  // Call it now and then. Credit that a burst took goes back to the peer's other lanes.
  void ReturnIfIdle() {
    if (std::exchange(sent_lately_, false) || credit_ <= kMinWindow) return;
    unused_ += std::exchange(credit_, kMinWindow) - kMinWindow;
  }

  // For a lane's last words, which must not wait for the peer.
  void Overdraw() { credit_ += kMinWindow; }

 private:
  void Resize(std::ptrdiff_t window) { unpromised_ -= window - std::exchange(window_, window); }

  std::ptrdiff_t& unpromised_;
  std::ptrdiff_t credit_ = kMinWindow;
  std::ptrdiff_t unused_ = 0;
  bool sent_lately_ = false;
  std::ptrdiff_t window_ = 0;
  std::ptrdiff_t owed_ = 0;
};

}  // namespace towline::rc
