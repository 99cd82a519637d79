// Unguessable numbers, from the kernel.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <tuple>

#include "towline/status.h"

namespace towline::core {

// For a secret: a ticket, a token or a name.
template <typename Plain>
Status DrawSecret(Plain& secret) {
  if (getentropy(&secret, sizeof secret) == 0) return {};
  const int error = errno;
  return {Code::kUnavailable, "cannot draw random numbers", error};
}

// For use within a worker, which has drawn its ticket and so knows that this works.
inline std::uint64_t DrawRandom() {
  std::uint64_t number = 0;
  std::ignore = DrawSecret(number);
  return number;
}

}  // namespace towline::core
