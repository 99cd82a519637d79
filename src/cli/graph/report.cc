#include "cli/graph/report.h"

#include "absl/strings/str_format.h"
#include "cli/output.h"

namespace towline::cli {
namespace {

// `at(row, column)` gives a cell's reading.
Status PrintTable(const Map& map, std::string_view title, std::string_view direction,
                  const auto& at) {
  std::string line = absl::StrFormat("\n%s", title);
  for (std::size_t column = 0; column < map.size(); ++column) line += '\t' + map.name(column);
  Status status = PrintLine(line);
  for (std::size_t row = 0; row < map.size() && status.ok(); ++row) {
    line = absl::StrFormat("%s %s", map.name(row), direction);
    for (std::size_t column = 0; column < map.size(); ++column) {
      const Reading reading = row == column ? Reading() : at(row, column);
      line += reading.ok() ? absl::StrFormat("\t%.3f", reading.mib_per_s) : "\tfailed";
    }
    status = PrintLine(line);
  }
  return status;
}

}  // namespace

std::string Caption(const Map& map, const Load& load) {
  return absl::StrFormat("%d %s, %d x %d messages of %s", map.size(),
                         map.size() == 1 ? "rank" : "ranks", load.iterations, load.window,
                         FormatSize(load.size));
}

Status PrintTables(const Map& map, const Load& load) {
  const auto sent = [&map](std::size_t from, std::size_t to) { return map.AtSender(from, to); };
  const auto got = [&map](std::size_t to, std::size_t from) { return map.AtReceiver(from, to); };
  Status status = PrintLine(Caption(map, load) + ", in MB/s (1 MB = 2^20 bytes)");
  if (status.ok()) status = PrintTable(map, "Send", "to", sent);
  if (status.ok()) status = PrintTable(map, "Recv", "from", got);
  const char* gap = "\n";
  map.ForEachPair([&](std::size_t from, std::size_t to, const Reading& reading) {
    if (!status.ok() || (reading.ok() && reading.lanes <= 1 && reading.failovers == 0)) return;
    const std::string lanes =
        absl::StrFormat("%d in use, failovers: %d", reading.lanes, reading.failovers);
    status = PrintLine(absl::StrFormat("%s%s %s -> %s: %s", std::exchange(gap, ""),
                                       reading.ok() ? "Lanes" : "Failed", map.name(from),
                                       map.name(to), reading.ok() ? lanes : reading.error));
  });
  return status;
}

Status PrintJson(const Map& map) {
  Status status;
  map.ForEachPair([&status](std::size_t from, std::size_t to, const Reading& reading) {
    if (!status.ok()) return;
    status = PrintLine(absl::StrFormat(
        R"({"from":%d,"to":%d,"mib_per_s":%s,"error":%s,"lanes":%d,"failovers":%d})", from, to,
        reading.ok() ? absl::StrFormat("%.6g", reading.mib_per_s) : "null",
        reading.ok() ? "null" : JsonString(reading.error), reading.ok() ? reading.lanes : 0,
        reading.failovers));
  });
  return status;
}

}  // namespace towline::cli
