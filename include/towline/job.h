// Joining a parallel job. This is the library towline::job, which is built on the rest of the API.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "towline/towline.h"

namespace towline {

inline constexpr std::size_t kMaxRanks = std::size_t{1} << 16;
// Rank 0 then sends each rank the whole table.
inline constexpr std::size_t kMaxRanksWithoutLauncher = 4096;

// A field left unset takes its value from the variable named beside it. If the first three are all
// unset, the launcher is asked, through PMIx.
struct JobOptions {
  // TOWLINE_RANK: from 0.
  std::optional<std::size_t> rank{};
  // TOWLINE_SIZE: the number of ranks.
  std::optional<std::size_t> size{};
  // TOWLINE_ROOT: the "host:port" at which rank 0 listens while the job forms. If the host is a
  // name other than localhost, it listens on every interface. Unless it is on loopback, the
  // worker must have a secret.
  std::optional<std::string> root{};
  // TOWLINE_JOIN_TIMEOUT. Default: 60 s.
  std::optional<Timeout> timeout{};
  WorkerOptions worker{};
};

// One process's part in a job: a worker, and its endpoints to the ranks. It is shared if its
// worker is. The destructor waits for no rank; Leave does.
class Job {
 public:
  Job() = default;

  // Blocks until it knows every rank's address. Otherwise it fails by the timeout, with
  // Code::kDeadline and the ranks that are missing, or with Code::kInvalidArgument and the ranks
  // that contradict each other.
  static Result<Job> Join(const JobOptions& options = {});

  explicit operator bool() const { return state_ != nullptr; }

  std::size_t rank() const;
  std::size_t size() const;
  // Printable ASCII without spaces. Empty if there is no such rank.
  std::string_view host(std::size_t rank) const;
  // Whose worker that is, such as an Envelope's sender.
  std::optional<std::size_t> RankOf(WorkerId worker) const;

  // Its OnEndpoint handler belongs to the job.
  Worker& worker() { return worker_; }

  // A handle to the same endpoint each time, which the job keeps too. The first call starts to
  // connect, unless the peer has, and that does not expire while the peer shows life. Fails only if
  // there is no such rank, or no transport in common.
  Result<Endpoint> Connect(std::size_t rank);

  // Closes every endpoint, and waits as Endpoint::Close does. Fails with the lowest rank's failure.
  Status Leave(std::optional<Timeout> timeout = std::nullopt);

 private:
  struct State;

  Worker worker_;
  std::shared_ptr<State> state_;
};

}  // namespace towline
