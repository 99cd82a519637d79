// Who is in a job, and the text in which ranks tell each other.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "towline/address.h"

namespace towline::job {

using Clock = std::chrono::steady_clock;

struct Member {
  static constexpr std::size_t kMaxCardBytes = 8 << 10;

  static Member OfThisHost(Address address);
  static Result<Member> FromCard(std::string_view card);
  // One line: the host, a space and the address.
  std::string ToCard() const;

  std::string host;
  Address address;
};

struct Roster {
  std::size_t rank = 0;
  std::vector<Member> members;
  std::shared_ptr<void> launcher{};  // The connection to it, if there is one.
};

// The time that an exchange has. Its last part is for finding and telling what went wrong.
class Deadline {
 public:
  explicit Deadline(Duration timeout);

  Clock::time_point end() const { return end_; }
  Clock::time_point verdict() const { return verdict_; }
  Duration left() const { return Until(end_); }
  static Duration Until(Clock::time_point then) { return std::max(then - Clock::now(), {}); }

 private:
  Clock::time_point end_;
  Clock::time_point verdict_;
};

// Names them in order, as in "ranks 3, 7-9".
Status MissingRanks(std::span<const std::size_t> ranks, std::size_t size);

}  // namespace towline::job
