// Tables and JSON.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "towline/status.h"

namespace towline::cli {

// Writes a line to standard output, at once.
Status PrintLine(std::string_view line);

// Left-aligned columns; the first row is the heading.
std::string FormatTable(const std::vector<std::vector<std::string>>& rows);

// With control characters escaped, so that it stays one line and cannot steer a terminal.
std::string Printable(std::string_view text);

// Quoted and escaped.
std::string JsonString(std::string_view text);

}  // namespace towline::cli
