// Sizes and times as people write them. Any thread may call these functions.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "towline/status.h"
#include "towline/types.h"

namespace towline {

// Reads a size as the settings do: "4096", "64k", "1.5 MiB". K, M, G and T are powers of 1024.
// Fails with Code::kInvalidArgument, saying what is wrong or ambiguous.
Result<std::uint64_t> ParseSize(std::string_view text);
// The shortest exact form that ParseSize reads back: "64 KiB".
std::string FormatSize(std::uint64_t bytes);
// The same for times: "250ms", "1.5 s", "2min", "never". A number other than 0 needs its unit.
Result<Duration> ParseDuration(std::string_view text);
std::string FormatDuration(Duration duration);

}  // namespace towline
