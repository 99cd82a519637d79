// The side of the meeting that calls rank 0.
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "job/meeting.h"

namespace towline::job {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFirstPause = 5ms;
constexpr Duration kShortestCall = 2s;
constexpr Duration kForClosing = 1s;

struct Reply {
  Verdict verdict{};
  std::string text;
};

Result<Reply> CallOnce(Worker& worker, const std::string& root, const Application& self,
                       const Deadline& deadline) {
  const std::string application = self.Encode();
  // The root's name may lead nowhere for now, so there must be time left to look it up again.
  const Duration left = deadline.left();
  Result<Endpoint> host =
      worker.Connect(root, {.private_data = std::as_bytes(std::span(application)),
                            .timeout = std::min(left, std::max(left / 4, kShortestCall))});
  if (!host.ok()) return host.status();
  Message message;
  const Status status = host->Claim(kAnyTag, message).WithTimeout(deadline.left()).Wait().status;
  if (status.code() == Code::kDeadline && host->status().ok()) {
    return Status(Code::kDeadline, "it gave no answer");
  }
  if (!status.ok()) return status;
  const Envelope envelope = message.envelope();
  if (envelope.length > (self.size + 1) * Member::kMaxCardBytes) {
    return Status(Code::kProtocol, "its answer is too long");
  }
  Reply reply{Verdict{envelope.tag}, std::string(envelope.length, ' ')};
  const Completion received = message.Receive(std::as_writable_bytes(std::span(reply.text)))
                                  .WithTimeout(deadline.left())
                                  .Wait();
  if (!received.ok()) return received.status;
  // This only lets rank 0 go on sooner.
  std::ignore = host->Close().WithTimeout(std::min(deadline.left(), kForClosing)).Wait();
  return reply;
}

Result<Roster> Read(Reply reply, const Application& self) {
  if (reply.verdict != Verdict::kTable) {
    std::ranges::replace_if(
        reply.text, [](unsigned char c) { return !absl::ascii_isprint(c); }, '?');
    return Status(reply.verdict == Verdict::kMissing ? Code::kDeadline : Code::kInvalidArgument,
                  std::move(reply.text));
  }
  Roster roster{.rank = self.rank, .members = {}};
  for (const absl::string_view card : absl::StrSplit(reply.text, '\n')) {
    Result<Member> member = Member::FromCard({card.data(), card.size()});
    if (!member.ok()) {
      return Status(Code::kProtocol,
                    absl::StrFormat("rank 0 has a bad address for rank %d: %s",
                                    roster.members.size(), member.status().message()));
    }
    roster.members.push_back(*std::move(member));
  }
  if (roster.members.size() != self.size ||
      roster.members[self.rank].address != self.member.address) {
    return Status(Code::kInvalidArgument,
                  absl::StrFormat("a job of %d has formed already, with no place for this process "
                                  "as rank %d of %d",
                                  roster.members.size(), self.rank, self.size));
  }
  return roster;
}

// Calling again would not help.
bool IsFinal(Code code) {
  return code == Code::kInvalidArgument || code == Code::kRejected || code == Code::kAuthentication;
}

}  // namespace

Result<Roster> AttendMeeting(Worker& worker, const std::string& root, Application self,
                             const Deadline& deadline) {
  Status cause;
  for (Duration pause = kFirstPause; cause.ok() || deadline.left() != 0s;
       pause = std::min(2 * pause, kLongestPause)) {
    self.patience = Deadline::Until(deadline.verdict());
    Result<Reply> reply = CallOnce(worker, root, self, deadline);
    if (reply.ok()) return Read(*std::move(reply), self);
    if (IsFinal(reply.status().code())) return reply.status();
    cause = reply.status();
    std::this_thread::sleep_for(std::min(pause, deadline.left()));
  }
  return Status(Code::kDeadline,
                absl::StrFormat("rank 0 did not join the job of %d in time, or has formed it "
                                "without this process: %s",
                                self.size, cause.ToString()));
}

}  // namespace towline::job
