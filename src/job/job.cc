#include "towline/job.h"

#include <mutex>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "job/launcher.h"
#include "job/meeting.h"
#include "job/placement.h"

namespace towline {
namespace {

Result<job::Roster> Meet(const job::Placement& placement, job::Member self,
                         const WorkerOptions& options) {
  const job::Deadline deadline(placement.timeout);
  if (!placement.stated) return MeetThroughLauncher(self, deadline);
  Result<Worker> worker = Worker::Create({.name = "join",
                                          .transports = "tcp",
                                          .devices = "all",
                                          .log = options.log,
                                          .log_sink = options.log_sink,
                                          .secret = options.secret,
                                          .secret_file = options.secret_file,
                                          // It carries the addresses, and so their tokens.
                                          .encryption = Encryption::kAuto,
                                          .progress_thread = false});
  if (!worker.ok()) return worker.status();
  const auto& [rank, size, root] = *placement.stated;
  const job::Application application{.rank = rank, .size = size, .member = std::move(self)};
  return rank == 0 ? HostMeeting(*worker, root, application, deadline)
                   : AttendMeeting(*worker, root, application, deadline);
}

Status NeedsSecret() {
  return {Code::kInvalidArgument,
          "TOWLINE_ROOT is not on loopback, so the job needs a secret, or whoever reached the root "
          "could join it; run `openssl rand -hex 32 > FILE`, and give every rank "
          "TOWLINE_SECRET_FILE=FILE, or its text as TOWLINE_SECRET"};
}

Status EmptyJob() { return {Code::kStaleHandle, "the Job is empty or has been moved from"}; }

}  // namespace

struct [[gnu::visibility("hidden")]] Job::State {
  explicit State(job::Roster all) : roster(std::move(all)), endpoints(roster.members.size()) {
    for (std::size_t rank = 0; rank < endpoints.size(); ++rank) {
      ranks.emplace(roster.members[rank].address.worker(), rank);
    }
  }

  // Holding it from the start keeps a peer's end, and its cause, for a later Connect.
  void Adopt(Endpoint endpoint) {
    const auto rank = ranks.find(endpoint.peer());
    if (rank != ranks.end()) Keep(rank->second, std::move(endpoint));
  }
  void Keep(std::size_t rank, Endpoint endpoint) {
    const std::lock_guard lock(mutex);
    if (!endpoints[rank]) endpoints[rank] = std::move(endpoint);
  }
  // One that has been kept never changes, so it can be used without the lock.
  Endpoint* Find(std::size_t rank) {
    const std::lock_guard lock(mutex);
    return endpoints[rank] ? &endpoints[rank] : nullptr;
  }

  job::Roster roster;
  std::mutex mutex;  // The worker may be shared.
  std::vector<Endpoint> endpoints;
  absl::flat_hash_map<WorkerId, std::size_t> ranks;
};

Result<Job> Job::Join(const JobOptions& options) {
  const Result<job::Placement> placement = job::Placement::Resolve(options);
  if (!placement.ok()) return placement.status();
  Result<Worker> worker = Worker::Create(placement->SpareRootPort(options.worker));
  if (!worker.ok()) return worker.status();
  if (placement->MeetsOnNetwork() && !worker->has_secret()) return NeedsSecret();
  Result<Address> address = worker->Advertise();
  if (!address.ok()) return address.status();
  Result<job::Roster> roster =
      Meet(*placement, job::Member::OfThisHost(*std::move(address)), options.worker);
  if (!roster.ok()) return roster.status();

  Job job;
  job.worker_ = *std::move(worker);
  job.state_ = std::make_shared<State>(*std::move(roster));
  job.worker_.OnEndpoint([weak = std::weak_ptr(job.state_)](Endpoint endpoint) {
    if (const auto state = weak.lock()) state->Adopt(std::move(endpoint));
  });
  return job;
}

std::size_t Job::rank() const { return state_ ? state_->roster.rank : 0; }
std::size_t Job::size() const { return state_ ? state_->endpoints.size() : 0; }

std::string_view Job::host(std::size_t rank) const {
  return rank < size() ? state_->roster.members[rank].host : std::string_view();
}

std::optional<std::size_t> Job::RankOf(WorkerId worker) const {
  if (!state_) return std::nullopt;
  const auto found = state_->ranks.find(worker);
  return found == state_->ranks.end() ? std::nullopt : std::optional(found->second);
}

Result<Endpoint> Job::Connect(std::size_t rank) {
  if (!state_) return EmptyJob();
  if (rank >= size()) {
    return Status(Code::kInvalidArgument,
                  absl::StrFormat("there is no rank %d in a job of %d", rank, size()));
  }
  if (state_->Find(rank) == nullptr) {
    Result<Endpoint> fresh =
        worker_.Connect(state_->roster.members[rank].address, {.timeout = kForever});
    if (!fresh.ok()) return fresh;
    state_->Keep(rank, *std::move(fresh));
  }
  return state_->Find(rank)->Share();
}

Status Job::Leave(std::optional<Timeout> timeout) {
  if (!state_) return EmptyJob();
  std::vector<Request> closes(size());
  for (std::size_t rank = 0; rank < size(); ++rank) {
    if (Endpoint* endpoint = state_->Find(rank)) closes[rank] = endpoint->Close();
    if (timeout) closes[rank] = std::move(closes[rank]).WithTimeout(*timeout);
  }
  Status first_failure;
  for (Request& close : closes) {
    if (Status status = close ? close.Wait().status : Status(); first_failure.ok()) {
      first_failure = std::move(status);
    }
  }
  return first_failure;
}

}  // namespace towline
