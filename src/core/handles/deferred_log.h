#pragma once

#include <cstddef>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "core/base/log.h"

namespace towline::core {

// Holds the lines for the application's sink until a thread can write them without the worker's
// lock. One thread writes at a time, so they keep their order. All but Write need that lock.
class DeferredLog {
  using Lines = std::vector<std::pair<LogLevel, std::string>>;

 public:
  class Batch {
   public:
    Batch(const Batch&) = delete;
    Batch& operator=(const Batch&) = delete;
    ~Batch() {
      if (!lines_.empty()) log_.writer_ = {};
    }

    void Write() const {
      for (const auto& [level, line] : lines_) {
        try {
          log_.sink_(level, line);
        } catch (const std::bad_alloc&) {  // NOLINT(*-empty-catch): as in Log::Compose.
        }
      }
    }

   private:
    friend DeferredLog;

    Batch(DeferredLog& log, Lines lines) : log_(log), lines_(std::move(lines)) {}

    DeferredLog& log_;
    const Lines lines_;
  };

  // Standard error needs none of this.
  void Intercept(Log& log) {
    if (!log.sink()) return;
    sink_ = std::exchange(log.sink(), [this](LogLevel level, std::string_view line) {
      if (lines_.size() < kMaxLines) lines_.emplace_back(level, line);
      if (lines_.size() == kMaxLines) {
        lines_.emplace_back(LogLevel::kWarning,
                            "towline warning op=log drops lines until the next call");
      }
    });
  }
  Log::Sink TakeSink() { return std::exchange(sink_, nullptr); }

  bool has_lines() const { return !lines_.empty() && writer_ == std::thread::id(); }
  bool is_writing_elsewhere() const {
    return writer_ != std::thread::id() && writer_ != std::this_thread::get_id();
  }
  Batch TakeBatch() {
    if (!has_lines()) return {*this, {}};
    writer_ = std::this_thread::get_id();
    return {*this, std::exchange(lines_, {})};
  }

 private:
  // A progress thread may log for long while the application makes no call.
  static constexpr std::size_t kMaxLines = 65'536;

  Log::Sink sink_;
  Lines lines_;
  std::thread::id writer_;
};

}  // namespace towline::core
