// Exchanging addresses with no launcher: each rank calls rank 0, which answers with the table or
// with what went wrong. docs/wire-format.md describes it.
#pragma once

#include "job/roster.h"
#include "towline/worker.h"

namespace towline::job {

// Between two calls of a rank.
inline constexpr Duration kLongestPause = std::chrono::milliseconds(250);

// What a rank says, in its private data.
struct Application {
  static Result<Application> Decode(Bytes bytes);
  std::string Encode() const;

  std::size_t rank = 0;
  std::size_t size = 0;
  Duration patience{};
  Member member;
};

// The tag of rank 0's one message.
enum class Verdict : Tag { kTable, kMissing, kContradiction };

// Both use a worker of their own, so that the job's may be without TCP.
Result<Roster> HostMeeting(Worker& worker, const std::string& root, const Application& self,
                           const Deadline& deadline);
Result<Roster> AttendMeeting(Worker& worker, const std::string& root, Application self,
                             const Deadline& deadline);

}  // namespace towline::job
