// One rank's part in towline graph: measuring, and getting the rows to the rank that writes them.
#include <algorithm>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "cli/graph/measure.h"
#include "cli/graph/report.h"
#include "cli/output.h"

namespace towline::cli {
namespace {

constexpr Duration kDefaultTimeout = std::chrono::seconds(20);
constexpr int kMaxWriters = 3;

using Letters = std::vector<std::string>;

// The writer is the lowest rank within two hops, so that any rank may die and any link be cut.
struct Route {
  std::size_t writer = 0;
  std::size_t via = 0;  // The writer itself, if we reach it.
  bool alone = false;
};

Route FindWriter(Peers& peers) {
  const auto roll = peers.Exchange(Letters(peers.size()));
  std::string reached;
  for (const auto& answer : roll) reached += answer ? '1' : '0';
  const auto reached_by = peers.Exchange(Letters(peers.size(), reached));

  Route route{peers.self(), peers.self(), std::ranges::count(reached, '1') == 1};
  for (std::size_t rank = 0; rank < peers.size(); ++rank) {
    const std::size_t lowest = reached_by[rank] ? reached_by[rank]->find('1') : SIZE_MAX;
    if (lowest < route.writer) route = {lowest, rank};
  }
  if (reached_by[route.writer]) route.via = route.writer;
  return route;
}

// Returns what the ranks have sent to this one.
std::string Pass(Peers& peers, std::size_t to, std::string rows) {
  Letters letters(peers.size());
  letters[to] = std::move(rows);
  std::string all;
  for (const auto& letter : peers.Exchange(letters)) all += letter.value_or("");
  return all;
}

Status Write(const Job& job, const std::string& rows, const GraphOptions& options) {
  std::vector<std::string> names;
  names.reserve(job.size());
  for (std::size_t rank = 0; rank < job.size(); ++rank) {
    names.push_back(absl::StrFormat("%s:%d", job.host(rank), rank));
  }
  Map map(std::move(names));
  map.AddRows(rows);
  const Status printed = options.json ? PrintJson(map) : PrintTables(map, options.load);
  const Status drawn = options.svg ? DrawHeatMap(map, options.load, *options.svg) : Status();
  if (!printed.ok() || !drawn.ok()) return printed.ok() ? drawn : printed;

  std::size_t failures = 0;
  std::string first;
  map.ForEachPair([&](std::size_t from, std::size_t to, const Reading& reading) {
    if (reading.ok() || failures++ != 0) return;
    first = absl::StrFormat("%s -> %s: %s", map.name(from), map.name(to), reading.error);
  });
  if (failures == 0) return {};
  return {Code::kUnavailable, absl::StrFormat("%d of %d pairs failed, first %s", failures,
                                              job.size() * (job.size() - 1), first)};
}

// On a thread, because the others would take a rank that makes no progress for dead.
Status WriteMeanwhile(Job& job, Peers& peers, const std::string& rows,
                      const GraphOptions& options) {
  bool done = false;
  auto writing = std::async(std::launch::async, [&] {
    const absl::Cleanup wake = [&] { job.worker().Post([&done] { done = true; }); };
    return Write(job, rows, options);
  });
  while (!done) peers.Wait();
  return writing.get();
}

// A later one outweighs an earlier.
enum class News : char { kNone = '0', kWrittenWell, kWrittenWithFailures };

// Until the writer has told, no rank may exit: a launcher would end the rest.
News Spread(Peers& peers, News news) {
  for (int hop = 0; hop < 2; ++hop) {
    for (const auto& letter : peers.Exchange(Letters(peers.size(), {static_cast<char>(news)}))) {
      if (letter && letter->size() == 1) news = std::max(news, News{letter->front()});
    }
  }
  return news;
}

Status CheckSize(std::size_t ranks, const GraphOptions& options) {
  const std::size_t limit = options.svg ? GraphOptions::kMaxRanksDrawn : GraphOptions::kMaxRanks;
  if (ranks <= limit) return {};
  return {Code::kLimit, absl::StrFormat("graph%s takes up to %d ranks, not %d",
                                        options.svg ? " --svg" : "", limit, ranks)};
}

}  // namespace

int GraphAsRank(const GraphOptions& options, JobOptions job_options) {
  job_options.timeout = options.timeout;
  job_options.worker.transports = options.transport;
  const Duration timeout = options.timeout.value_or(kDefaultTimeout);
  Result<Job> job = Job::Join(job_options);
  if (!job.ok()) return Complain(job.status());
  if (const Status size = CheckSize(job->size(), options); !size.ok()) {
    return job->rank() == 0 ? Complain(size) : kExitUsage;
  }

  Peers peers(*job, timeout);
  const Row row = MeasureRow(peers, options.load);
  // If the writer dies, the next takes over.
  News news = News::kNone;
  for (int attempt = 0; news == News::kNone; ++attempt) {
    const Route route = FindWriter(peers);
    // Of two ranks, either may be the one that is left.
    if (route.alone && peers.size() > 2) {
      const std::size_t other = peers.self() == 0 ? 1 : 0;
      return Complain(absl::StrFormat("rank %d reaches no other, and so writes no map: %s",
                                      peers.self(), peers.CauseOf(other, peers[other].status())));
    }
    if (attempt == kMaxWriters) {
      return Complain(absl::StrFormat("rank %d did not write the map", route.writer));
    }
    const std::string rows =
        Pass(peers, route.writer, Pass(peers, route.via, EncodeRow(peers.self(), row)));
    if (route.writer == peers.self()) {
      const Status written = WriteMeanwhile(*job, peers, rows, options);
      if (!written.ok()) Complain(written);
      news = written.ok() ? News::kWrittenWell : News::kWrittenWithFailures;
    }
    news = Spread(peers, news);
  }
  // Failures have been told. This sees the last letters off.
  std::ignore = job->Leave(timeout);
  return news == News::kWrittenWell && row.ok() ? 0 : kExitFailure;
}

}  // namespace towline::cli
