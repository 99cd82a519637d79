#include "cli/graph/map.h"

#include <algorithm>
#include <sstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "cli/output.h"

namespace towline::cli {
namespace {

bool DecodeReadings(std::istream& lines, std::vector<Reading>& readings) {
  for (Reading& reading : readings) {
    std::string line;
    if (!std::getline(lines, line)) return false;
    if (line.starts_with('!')) {
      reading.error = Printable(line.substr(1));
    } else if (!(std::istringstream(line) >> reading.mib_per_s >> reading.lanes >>
                 reading.failovers)) {
      return false;
    }
  }
  return true;
}

}  // namespace

bool Row::ok() const {
  return std::ranges::all_of(sent, &Reading::ok) && std::ranges::all_of(received, &Reading::ok);
}

std::string EncodeRow(std::size_t rank, const Row& row) {
  std::string text = absl::StrFormat("%d\n", rank);
  for (const auto* readings : {&row.sent, &row.received}) {
    for (const Reading& reading : *readings) {
      text += reading.ok() ? absl::StrFormat("%.9g %d %d\n", reading.mib_per_s, reading.lanes,
                                             reading.failovers)
                           : absl::StrFormat("!%s\n", Printable(reading.error));
    }
  }
  return text;
}

void Map::AddRows(const std::string& encoded) {
  std::istringstream lines(encoded);
  std::size_t rank = 0;
  for (std::string line; std::getline(lines, line) && absl::SimpleAtoi(line, &rank);) {
    Row row(size());
    if (rank >= size() || !DecodeReadings(lines, row.sent) ||
        !DecodeReadings(lines, row.received)) {
      return;
    }
    rows_[rank] = std::move(row);
  }
}

const Reading& Map::AtSender(std::size_t from, std::size_t to) const {
  if (rows_[from]) return rows_[from]->sent[to];
  return rows_[to] ? rows_[to]->received[from] : unreported_;
}

const Reading& Map::AtReceiver(std::size_t from, std::size_t to) const {
  return rows_[to] ? rows_[to]->received[from] : AtSender(from, to);
}

const Reading& Map::Overall(std::size_t from, std::size_t to) const {
  const Reading& sent = AtSender(from, to);
  const Reading& received = AtReceiver(from, to);
  return sent.ok() && !received.ok() ? received : sent;
}

}  // namespace towline::cli
