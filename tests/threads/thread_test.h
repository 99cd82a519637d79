// Workers that run on threads of their own, over the real transports.
#pragma once

#include <atomic>
#include <future>
#include <thread>

#include "support/testbed.h"

namespace towline::test {

inline std::vector<std::string_view> ThreadTransports() {
  std::vector<std::string_view> transports = ProcessTransports();
  std::erase_if(transports,
                [](std::string_view name) { return name.find('_') != std::string::npos; });
  return transports;
}

class ThreadTest : public TransportTest {
 protected:
  // No test depends on being faster.
  static constexpr Duration kPatience = 120s;

  // It makes no progress itself.
  static void Eventually(const std::function<bool()>& holds,
                         std::source_location caller = std::source_location::current()) {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (!holds()) {
      if (std::chrono::steady_clock::now() > deadline) {
        throw std::runtime_error("line " + std::to_string(caller.line()) + " waited in vain");
      }
      std::this_thread::sleep_for(200us);
    }
  }

  // Long enough for another thread to have gone to sleep, as a rule. A test passes either way.
  static void LetOthersFallAsleep() { std::this_thread::sleep_for(20ms); }

  template <typename Body>
  static auto Async(Body body) {
    return std::async(std::launch::async, std::move(body));
  }
};

}  // namespace towline::test
