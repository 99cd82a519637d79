// Jobs. This file is part of the library towline-job.
#include "towline/job.h"

#include "c/bridge.h"

using namespace towline;     // NOLINT(*-using-namespace)
using namespace towline::c;  // NOLINT(*-using-namespace)

struct towline_job : Holder<Job> {
  towline_worker worker{.value = value.worker()};
};

namespace {

// The failures of this library reach the thread by the other's public function.
towline_code ReportFromJob(const Status& status) {
  if (status.ok()) return TOWLINE_OK;
  return towline_fail(static_cast<towline_code>(status.code()), status.ToString().c_str(),
                      static_cast<towline_delivery>(status.delivery()), status.system_error());
}

JobOptions JobOptionsOf(const towline_job_options* theirs) {
  const towline_job_options given = ReadStruct(theirs);
  JobOptions options{.timeout = UnlessZero(given.timeout), .worker = Of(given.worker)};
  if (given.root != nullptr) options.root = given.root;
  if (given.size != 0) {
    options.rank = given.rank;
    options.size = given.size;
  }
  return options;
}

}  // namespace

towline_code towline_job_join(const towline_job_options* options, towline_job** job) {
  return Create<ReportFromJob>(job, [&] { return Job::Join(JobOptionsOf(options)); });
}

size_t towline_job_rank(const towline_job* job) { return Of(job).rank(); }

size_t towline_job_size(const towline_job* job) { return Of(job).size(); }

size_t towline_job_host(const towline_job* job, size_t rank, char* text, size_t capacity) {
  return WriteText(text, capacity, [&] { return Of(job).host(rank); });
}

size_t towline_job_rank_of(const towline_job* job, uint64_t worker) {
  return Of(job).RankOf(WorkerId{worker}).value_or(SIZE_MAX);
}

towline_worker* towline_job_worker(towline_job* job) {
  return job != nullptr ? &job->worker : nullptr;
}

towline_code towline_job_connect(towline_job* job, size_t rank, towline_endpoint** endpoint) {
  return Create<ReportFromJob>(endpoint, [&] { return Of(job).Connect(rank); });
}

towline_code towline_job_leave(towline_job* job, int64_t timeout) {
  return Guarded([&] { return ReportFromJob(Of(job).Leave(UnlessZero(timeout))); });
}

void towline_job_free(towline_job* job) { delete job; }
