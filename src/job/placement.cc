#include "job/placement.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace towline::job {
namespace {

constexpr Duration kDefaultTimeout = std::chrono::seconds(60);

// Blank counts as unset.
std::optional<std::string> Variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(*-mt-unsafe)
  const std::string text(absl::StripAsciiWhitespace(value == nullptr ? "" : value));
  return text.empty() ? std::nullopt : std::optional(text);
}

Status Bad(std::string_view variable, std::string_view why) {
  return {Code::kInvalidArgument, absl::StrFormat("%s: %s", variable, why)};
}

Result<std::optional<std::size_t>> Count(std::optional<std::size_t> option, const char* name) {
  const std::optional<std::string> text = Variable(name);
  if (option || !text) return option;
  if (std::size_t count = 0; absl::SimpleAtoi(*text, &count)) return std::optional(count);
  return Bad(name, absl::StrFormat("\"%s\" is not a whole number", absl::CHexEscape(*text)));
}

Result<Duration> JoinTimeout(std::optional<Duration> option) {
  constexpr const char* kName = "TOWLINE_JOIN_TIMEOUT";
  const std::optional<std::string> text = Variable(kName);
  Result<Duration> timeout =
      option || !text ? option.value_or(kDefaultTimeout) : ParseDuration(*text);
  if (!timeout.ok()) return Bad(kName, timeout.status().message());
  if (*timeout <= Duration::zero()) return Bad(kName, "it must be more than 0");
  return timeout;
}

// 0 if it has none.
std::uint32_t PortOf(const std::string& root) {
  std::uint32_t port = 0;
  return absl::SimpleAtoi(root.substr(root.rfind(':') + 1), &port) ? port : 0;
}

// In lower case. Empty if there is no port.
std::string HostOf(const std::string& root) {
  const std::string text = absl::AsciiStrToLower(root);
  absl::string_view host_port = absl::StripAsciiWhitespace(text);
  absl::ConsumePrefix(&host_port, "tcp://");
  const std::size_t colon = host_port.rfind(':');
  if (colon == absl::string_view::npos) return {};
  return std::string(absl::StripAsciiWhitespace(host_port.substr(0, colon)));
}

constexpr auto kLoopbackNames = std::to_array<const char*>(
    {"localhost", "localhost4", "localhost6", "ip6-localhost", "ip6-loopback"});

// From the text alone, so that all ranks agree.
bool IsLoopback(const std::string& host) {
  if (in_addr number{}; inet_aton(host.c_str(), &number) != 0) {
    return ntohl(number.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  const std::string bare(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
  if (in6_addr number{}; inet_pton(AF_INET6, bare.c_str(), &number) == 1) {
    return IN6_IS_ADDR_LOOPBACK(&number) ||
           (IN6_IS_ADDR_V4MAPPED(&number) && number.s6_addr[12] == IN_LOOPBACKNET);
  }
  const absl::string_view name = absl::StripSuffix(absl::StripSuffix(host, "."), ".localdomain");
  return std::ranges::count(kLoopbackNames, name) != 0 || absl::EndsWith(name, ".localhost");
}

// Whether other hosts may take it for another address than this one does.
bool IsHostName(const std::string& host) {
  const auto is_legal = [](unsigned char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
  };
  if (in_addr number{}; host.empty() || !std::ranges::all_of(host, is_legal) ||
                        inet_aton(host.c_str(), &number) != 0) {
    return false;
  }
  const std::vector<std::string> labels = absl::StrSplit(host, '.');
  return std::ranges::find_first_of(labels, kLoopbackNames) == labels.end();
}

// Refuses what rank 0 alone would fail on, or not even it, while the others waited in vain.
Status CheckRoot(const std::string& root) {
  const auto bad = [&root](std::string_view why) {
    return Bad("TOWLINE_ROOT",
               absl::StrFormat("\"%s\" %s; write host:port", absl::CHexEscape(root), why));
  };
  if (absl::StrContains(root, "://") &&
      !absl::StartsWithIgnoreCase(absl::StripAsciiWhitespace(root), "tcp://")) {
    return bad("names a transport, but ranks meet over TCP");
  }
  if (absl::StrContains(root, '*')) return bad("names no host that the others could call");
  if (PortOf(root) == 0) return bad("has no port above 0");
  return {};
}

}  // namespace

// At home a name may mean loopback, as Debian sets it up; or another interface than it does
// elsewhere, or a router in front of this host, or nothing yet. So only the port is taken from it.
std::string WhereToListen(const std::string& root) {
  const std::string host = HostOf(root);
  return IsHostName(host) ? absl::StrFormat("*:%d", PortOf(root)) : root;
}

bool Placement::MeetsOnNetwork() const {
  return stated && stated->size > 1 && !IsLoopback(HostOf(stated->root));
}

WorkerOptions Placement::SpareRootPort(WorkerOptions options) const {
  std::string ports(absl::StripAsciiWhitespace(options.tcp_ports.value_or("")));
  if (ports.empty()) ports = Variable("TOWLINE_TCP_PORTS").value_or("all");
  if (stated && stated->size > 1 && !absl::EqualsIgnoreCase(ports, "all")) {
    options.tcp_ports = absl::StrFormat("%s,^%d", ports, PortOf(stated->root));
  }
  return options;
}

Result<Placement> Placement::Resolve(const JobOptions& options) {
  const Result<Duration> timeout = JoinTimeout(options.timeout);
  if (!timeout.ok()) return timeout.status();
  const auto rank = Count(options.rank, "TOWLINE_RANK");
  if (!rank.ok()) return rank.status();
  const auto size = Count(options.size, "TOWLINE_SIZE");
  if (!size.ok()) return size.status();
  const std::optional<std::string> root = options.root ? options.root : Variable("TOWLINE_ROOT");

  std::vector<std::string> unset;
  if (!*rank) unset.emplace_back("TOWLINE_RANK");
  if (!*size) unset.emplace_back("TOWLINE_SIZE");
  if (!root) unset.emplace_back("TOWLINE_ROOT");
  if (unset.size() == 3) {
    if (Variable("PMIX_NAMESPACE")) return Placement{std::nullopt, *timeout};
    return Status(Code::kInvalidArgument,
                  "this process is in no job: start it with mpirun or srun --mpi=pmix, or set "
                  "TOWLINE_RANK, TOWLINE_SIZE and TOWLINE_ROOT");
  }
  if (!unset.empty()) {
    return Bad(absl::StrJoin(unset, " and "), "not set, but a job needs its rank, size and root");
  }
  if (**size == 0 || **size > kMaxRanksWithoutLauncher) {
    return Status(
        **size == 0 ? Code::kInvalidArgument : Code::kLimit,
        absl::StrFormat("TOWLINE_SIZE: %d is not from 1 to %d", **size, kMaxRanksWithoutLauncher));
  }
  if (**rank >= **size) {
    return Bad("TOWLINE_RANK", absl::StrFormat("%d is not from 0 to %d", **rank, **size - 1));
  }
  if (Status status = CheckRoot(*root); **size > 1 && !status.ok()) return status;
  return Placement{Stated{**rank, **size, *root}, *timeout};
}

}  // namespace towline::job
