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

  // Keeps the job's workers off the port that rank 0 has still to listen on.
  WorkerOptions SpareRootPort(WorkerOptions options) const;
  // Whether other hosts can reach the root.
  bool MeetsOnNetwork() const;

  std::optional<Stated> stated;  // Otherwise the launcher knows.
  Duration timeout{};
};

// For Worker::Listen: where rank 0 can be sure of the calls that are made to `root`.
std::string WhereToListen(const std::string& root);

}  // namespace towline::job
