#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "job/meeting.h"
#include "towline/job.h"

namespace towline::job {
namespace {

constexpr const char* kProtocol = "towline-job-1";

}  // namespace

std::string Application::Encode() const {
  return absl::StrFormat("%s %d %d %d %s", kProtocol, rank, size, patience.count(),
                         member.ToCard());
}

Result<Application> Application::Decode(Bytes bytes) {
  const std::vector<std::string> words =
      absl::StrSplit(absl::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size()),
                     absl::MaxSplits(' ', 4));
  Application application;
  Duration::rep patience = 0;
  if (words.size() != 5 || words[0] != kProtocol ||
      !absl::SimpleAtoi(words[1], &application.rank) ||
      !absl::SimpleAtoi(words[2], &application.size) || !absl::SimpleAtoi(words[3], &patience) ||
      application.rank >= application.size || application.size > kMaxRanks || patience < 0) {
    return Status(Code::kInvalidArgument,
                  absl::StrFormat("this is rank 0 of a job, and speaks only %s", kProtocol));
  }
  Result<Member> member = Member::FromCard(words[4]);
  if (!member.ok()) return member.status();
  application.patience = Duration(patience);
  application.member = *std::move(member);
  return application;
}

}  // namespace towline::job
