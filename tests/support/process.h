// Real child processes, and what a process holds.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

#include "core/base/unique_fd.h"
#include "towline/types.h"

namespace towline::test {

// One end of a line of text messages between a test and its child, beside the library.
class Line {
 public:
  Line() = default;
  explicit Line(core::UniqueFd socket) : socket_(std::move(socket)) {}

  void Say(std::string_view text) const;
  // Throws if the other end has gone or stays silent.
  std::string Hear() const;
  // Whether Hear would return or throw at once.
  bool has_news() const;

 private:
  core::UniqueFd socket_;
};

// A forked copy of the test that runs `body`. It exits with 1 if an assertion failed in it, and is
// killed when this object or the test process dies.
class Child : public Line {
 public:
  explicit Child(const std::function<void(const Line& parent)>& body);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  pid_t pid() const { return pid_; }

  // These return once it has happened.
  void Kill();
  void Stop() const;
  void Continue() const;

  // Waits for its end, and returns "exit N", "signal N", or "still running" after `timeout`.
  std::string Join(Duration timeout = std::chrono::seconds(120));

 private:
  pid_t pid_ = -1;
};

// Throws if it fails.
void Shell(const std::string& command);
// For a child. Its only interface is then its own loopback. Returns false if the system forbids it.
bool EnterOwnNetwork();

// As far as the hard limit, for tests with many workers.
void AllowManyDescriptors();

struct Resources {
  static Resources OfThisProcess();

  bool operator==(const Resources&) const = default;
  friend void PrintTo(const Resources& resources, std::ostream* out);

  std::ptrdiff_t threads;
  std::ptrdiff_t descriptors;
};

}  // namespace towline::test
