// Where a process stands in its job, by its options and its environment.
#pragma once

#include <optional>
#include <string>

#include "towline/job.h"

namespace towline::job {

struct Placement {
  struct Stated {
    std::size_t rank = 0;
    std::size_t size = 0;
    std::string root;
  };

  static Result<Placement> Resolve(const JobOptions& options);

  std::optional<Stated> stated;  // Otherwise the launcher knows.
  Duration timeout{};
};

}  // namespace towline::job
