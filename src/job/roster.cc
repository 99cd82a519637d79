#include "job/roster.h"

#include <sys/utsname.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace towline::job {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMaxHostBytes = 255;
constexpr std::size_t kMaxRangesNamed = 256;
constexpr Duration kLongestTimeout = 24h * 365 * 10;  // Its sums do not overflow.

std::string CleanHost(std::string_view name) {
  std::string host(name.substr(0, kMaxHostBytes));
  std::ranges::replace_if(host, [](unsigned char c) { return !absl::ascii_isgraph(c); }, '?');
  return host.empty() ? "?" : host;
}

}  // namespace

Member Member::OfThisHost(Address address) {
  utsname system{};
  uname(&system);
  return {CleanHost(system.nodename), std::move(address)};
}

Result<Member> Member::FromCard(std::string_view card) {
  const std::size_t space = card.find(' ');
  if (space == std::string_view::npos || card.size() >= kMaxCardBytes) {
    return Status(Code::kInvalidArgument, "it is not a host and an address");
  }
  Result<Address> address = Address::Parse(card.substr(space));
  if (!address.ok()) return address.status();
  return Member{CleanHost(card.substr(0, space)), *std::move(address)};
}

std::string Member::ToCard() const { return host + ' ' + address.ToString(); }

Deadline::Deadline(Duration timeout)
    : end_(Clock::now() + std::min(timeout, kLongestTimeout)),
      verdict_(end_ - std::min<Duration>(timeout / 4, 2s)) {}

Status MissingRanks(std::span<const std::size_t> ranks, std::size_t size) {
  std::vector<std::string> ranges;
  std::size_t next = 0;
  while (next < ranks.size() && ranges.size() < kMaxRangesNamed) {
    const std::size_t first = ranks[next];
    std::size_t last = first;
    for (++next; next < ranks.size() && ranks[next] == last + 1; ++next) ++last;
    ranges.push_back(first == last ? std::to_string(first) : absl::StrFormat("%d-%d", first, last));
  }
  if (next < ranks.size()) ranges.push_back(absl::StrFormat("and %d more", ranks.size() - next));
  return {Code::kDeadline,
          absl::StrFormat("%s %s did not join the job of %d in time",
                          ranks.size() == 1 ? "rank" : "ranks", absl::StrJoin(ranges, ", "), size)};
}

}  // namespace towline::job
