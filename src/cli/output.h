// Tables and JSON.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "towline/endpoint.h"
#include "towline/status.h"

namespace towline::cli {

inline constexpr int kExitFailure = 1;
inline constexpr int kExitUsage = 2;

// Writes one line to standard error, and returns `exit_status`.
int Complain(std::string_view why, int exit_status = kExitFailure);
// The exit status is kExitUsage if an argument or a setting was wrong.
int Complain(const Status& failure);

// Writes a line to standard output, at once.
Status PrintLine(std::string_view line);

// Left-aligned columns; the first row is the heading.
std::string FormatTable(const std::vector<std::vector<std::string>>& rows);

// With control characters escaped, so that it stays one line and cannot steer a terminal.
std::string Printable(std::string_view text);

// One line for each lane, and one for the failovers. Empty if it has only ever had one lane.
std::string DescribeLanes(const Endpoint& endpoint);
// The same as the JSON members "lanes" and "failovers", and never empty.
std::string LanesAsJson(const Endpoint& endpoint);

// Quoted and escaped.
std::string JsonString(std::string_view text);
inline std::string JsonOrNull(std::string_view text) {
  return text.empty() ? "null" : JsonString(text);
}

}  // namespace towline::cli
