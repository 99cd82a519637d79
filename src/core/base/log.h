#pragma once

#include <functional>
#include <new>
#include <string>
#include <string_view>

#include "core/base/format.h"
#include "towline/options.h"

namespace towline::core {

std::string FormatLogLevel(LogLevel level);

// Lines read "towline LEVEL worker=NAME text". Pass a peer's text through Quote.
class Log {
 public:
  using Sink = std::function<void(LogLevel, std::string_view)>;

  Log(LogLevel level, std::string_view worker_name, Sink sink);

  const std::string& worker_name() const { return worker_name_; }
  Sink& sink() { return sink_; }
  bool enabled(LogLevel level) const { return level <= level_; }

  template <typename... Args>
  void operator()(LogLevel level, const absl::FormatSpec<Args...>& format,
                  const Args&... args) const {
    Compose(level, [&] { return Formatted(format, args...); });
  }
  // Writes what `text` returns. If memory runs out, only that line is lost.
  template <typename Text>
  void Compose(LogLevel level, Text text) const {
    if (!enabled(level)) return;
    try {
      Write(level, text());
    } catch (const std::bad_alloc&) {  // NOLINT(*-empty-catch)
    }
  }

  // The sink may refer to things that end with the Worker handle.
  void Silence() {
    level_ = LogLevel::kOff;
    sink_ = nullptr;
  }

 private:
  void Write(LogLevel level, std::string_view text) const;

  LogLevel level_;
  std::string worker_name_;
  Sink sink_;
};

}  // namespace towline::core
