#include "cli/output.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"

namespace towline::cli {

int Complain(std::string_view why, int exit_status) {
  absl::FPrintF(stderr, "towline: %s\n", Printable(why));
  return exit_status;
}

int Complain(const Status& failure) {
  const bool misuse = failure.code() == Code::kInvalidArgument || failure.code() == Code::kLimit;
  return Complain(failure.ToString(), misuse ? kExitUsage : kExitFailure);
}

Status PrintLine(std::string_view line) {
  if (absl::PrintF("%s\n", line) >= 0 && std::fflush(stdout) == 0) return {};
  const int error = errno;
  return {Code::kUnavailable, "cannot write to standard output", error};
}

std::string FormatTable(const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string table;
  for (const auto& row : rows) {
    if (!table.empty()) table += '\n';
    for (std::size_t i = 0; i < row.size(); ++i) {
      absl::StrAppendFormat(&table, "%-*s  ", widths[i], Printable(row[i]));
    }
    absl::StripTrailingAsciiWhitespace(&table);
  }
  return table;
}

std::string Printable(std::string_view text) {
  std::string line;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    line += absl::ascii_iscntrl(byte) ? absl::StrFormat("\\x%02x", byte) : std::string(1, c);
  }
  return line;
}

std::string DescribeLanes(const Endpoint& endpoint) {
  const std::vector<LaneInfo> lanes = endpoint.lanes();
  const std::uint64_t failovers = endpoint.counters().failovers;
  if (lanes.size() <= 1 && failovers == 0) return {};
  std::string text;
  for (const LaneInfo& lane : lanes) {
    absl::StrAppendFormat(&text, "%s lane to %s over %s: %d bytes sent, %d received\n",
                          ToString(lane.role), Printable(lane.peer_name), lane.transport,
                          lane.bytes_sent, lane.bytes_received);
  }
  return text + absl::StrFormat("failovers: %d", failovers);
}

std::string LanesAsJson(const Endpoint& endpoint) {
  std::string lanes;
  for (const LaneInfo& lane : endpoint.lanes()) {
    absl::StrAppendFormat(
        &lanes, R"(%s{"peer":%s,"transport":%s,"role":"%s","bytes_sent":%d,"bytes_received":%d})",
        lanes.empty() ? "" : ",", JsonString(lane.peer_name), JsonString(lane.transport),
        ToString(lane.role), lane.bytes_sent, lane.bytes_received);
  }
  return absl::StrFormat(R"("lanes":[%s],"failovers":%d)", lanes, endpoint.counters().failovers);
}

std::string JsonString(std::string_view text) {
  std::string json = "\"";
  for (const char c : text) {
    // Bytes past ASCII are escaped one by one, because they need not be UTF-8.
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = absl::ascii_isprint(byte) && c != '"' && c != '\\';
    json += plain ? std::string(1, c) : absl::StrFormat("\\u%04x", byte);
  }
  return json + '"';
}

}  // namespace towline::cli
