// Spreading bulk data over rails.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>

#include "core/session/path.h"

namespace towline::core {

// Small enough that a message of 1 MiB keeps unequal rails busy in proportion.
inline constexpr std::size_t kStripeBytes = std::size_t{128} << 10;
// Less than this keeps to the primary, whose latency is known to be good.
inline constexpr std::size_t kLeastStripedBytes = std::size_t{16} << 10;
// A link that is this many times slower than the best only stands by.
inline constexpr unsigned kStandbyRatio = 8;

// Tells whether the links hold the data back, or a CPU. In that case the primary alone is faster:
// its chunks are larger, and none comes early and has to be copied.
class Bottleneck {
 public:
  bool is_links() const { return is_links_; }

  void Update(Paths& paths, Instant now) {
    double total_rate = 0;
    for (Path& path : paths) {
      if (!path.is_rail) continue;
      total_rate += path.meter.rate(now);
      if (path.lane->TakeLinkWasFull()) full_until_ = now + kMemory;
    }
    // A slow link's queue can be so deep that its lane never has to wait.
    is_links_ = now < full_until_ || total_rate < kLeastRateOfACpu;
  }

 private:
  static constexpr Duration kMemory = std::chrono::milliseconds(20);
  static constexpr double kLeastRateOfACpu = 1;  // Bytes per nanosecond.

  Instant full_until_{};
  bool is_links_ = true;
};

inline double BestRate(Paths& paths, Instant now) {
  double best = 0;
  for (const Path& path : paths) {
    if (path.is_rail && !path.lagging) best = std::max(best, path.meter.rate(now));
  }
  return best;
}

// The rail that would be first to deliver `bytes` more. Null if none may take them before an
// acknowledgement has come.
inline Path* EarliestToFinish(Paths& paths, std::size_t bytes, Instant now) {
  const double best_rate = BestRate(paths, now);
  Path* earliest = nullptr;
  double earliest_time = 0;
  for (Path& path : paths) {
    double rate = path.meter.rate(now);
    // A rail gets only a sample until its rate is known: every later frame waits for that.
    const bool fit =
        rate == 0 ? path.meter.in_flight() < 2 * kStripeBytes : rate * kStandbyRatio >= best_rate;
    if (!path.is_rail || path.lagging || !fit) continue;
    if (rate == 0) rate = best_rate == 0 ? 1 : best_rate;
    const double time = static_cast<double>(path.meter.in_flight() + bytes) / rate;
    if (earliest != nullptr && time >= earliest_time) continue;
    earliest = &path;
    earliest_time = time;
  }
  return earliest;
}

// What one rail's device should take next of `bytes`. A null path means that no rail is usable.
struct Stripe {
  Path* path = nullptr;
  std::size_t bytes = 0;
};

// Unlike frames, a device's work need not arrive in order, so no rail is too slow to help. A lone
// transfer is shared out by rate, and a stream goes in the largest pieces, which cost least.
// `behind` is what waits behind these bytes, if that is known.
Stripe NextStripe(Paths& paths, std::size_t bytes, std::size_t behind, Instant now,
                  const auto& usable) {
  constexpr double kLargest = 1 << 20;
  const double best_rate = BestRate(paths, now);
  const auto rate_of = [&](const Path& path) {
    const double rate = path.meter.rate(now);
    return rate != 0 ? rate : std::max(best_rate, 1e-9);
  };
  auto total_bytes = static_cast<double>(bytes + behind);
  double total_rate = 0;
  for (const Path& path : paths) {
    if (!path.is_rail || !usable(path)) continue;
    total_bytes += static_cast<double>(path.meter.in_flight());
    total_rate += rate_of(path);
  }
  Stripe earliest{.bytes = bytes};
  double earliest_time = 0;
  for (Path& path : paths) {
    if (!path.is_rail || !usable(path)) continue;
    const double rate = rate_of(path);
    const double fair = std::clamp<double>(total_bytes * rate / total_rate, kStripeBytes, kLargest);
    // In whole stripes, and with no small rest.
    std::size_t share = static_cast<std::size_t>(std::lround(fair / kStripeBytes)) * kStripeBytes;
    if (bytes < share + (kStripeBytes / 2)) share = bytes;
    const double time = static_cast<double>(path.meter.in_flight() + share) / rate;
    if (earliest.path != nullptr && time >= earliest_time) continue;
    earliest = {&path, share};
    earliest_time = time;
  }
  return earliest;
}

inline constexpr Duration kLeastLag = std::chrono::milliseconds(50);

// A rail that is still at work when another has run dry, and has either turned out much slower or
// delivered nothing for far longer than a stripe should take. Null if there is none.
inline Path* FindLagging(Paths& paths, Instant now) {
  bool any_idle = false;
  for (const Path& path : paths) {
    // A smaller rest has most likely arrived, and waits only for a delayed acknowledgement.
    any_idle |= path.is_rail && path.meter.in_flight() < RateMeter::kLeastSample;
  }
  const double best_rate = BestRate(paths, now);
  const double usual = best_rate == 0 ? 0 : static_cast<double>(kStripeBytes) / best_rate;
  const Duration limit =
      std::max(kLeastLag, Duration(static_cast<Duration::rep>(usual * kStandbyRatio)));
  for (Path& path : paths) {
    if (!any_idle || path.lagging || path.meter.in_flight() < RateMeter::kLeastSample) continue;
    const double rate = path.meter.rate(now);
    const bool much_slower = rate != 0 && rate * kStandbyRatio < best_rate;
    if ((much_slower || path.meter.Wait(now) >= limit) && path.lane->AwaitsLink()) return &path;
  }
  return nullptr;
}

}  // namespace towline::core
