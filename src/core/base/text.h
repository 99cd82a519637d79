// Reading what people type, and writing what they read.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/string_view.h"
#include "towline/options.h"

namespace towline::core {

// Debian's abseil has a string_view of its own.
inline absl::string_view View(std::string_view text) { return {text.data(), text.size()}; }

// Someone else's text, fit for one line of a message: quoted, escaped and cut to `limit` bytes.
std::string Quote(std::string_view text, std::size_t limit = 200);

// The trimmed, non-empty items of a comma-separated list.
std::vector<std::string> SplitList(std::string_view text);

}  // namespace towline::core
