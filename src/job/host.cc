// Rank 0's side of the meeting.
#include <sys/resource.h>

#include <map>
#include <optional>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "job/meeting.h"
#include "job/placement.h"

namespace towline::job {
namespace {

// The time that a rank has to call again, if its connection broke while it was given the table.
constexpr Duration kForSecondCalls = std::chrono::seconds(2);
// Once the table is out, our rank is needed in the job. So a rank that does not take it is waited
// for only this much longer for each rank, counted from when the last did.
constexpr Duration kForEachTable = std::chrono::milliseconds(1);
// Ranks that were there before us are between two calls.
constexpr Duration kForFirstCalls = 3 * kLongestPause;
constexpr Duration kLongestWaitForLatecomers = std::chrono::minutes(1);
constexpr std::size_t kOtherDescriptors = 32;

class Host {
 public:
  Host(const Application& self, const Deadline& deadline)
      : seats_(self.size), verdict_due_(deadline.verdict()), end_(deadline.end()) {
    seats_[0] = {self.member, EndpointId::kNone};
    ConcludeIfFull();
  }

  void OnCall(ConnectionRequest request) {
    Result<Application> application = Application::Decode(request.private_data());
    if (!application.ok()) return request.Reject(application.status().message());
    Endpoint endpoint = request.Accept();
    const EndpointId id = endpoint.id();
    endpoint.OnEnd([this, id](const Status&) { OnEnd(id); });
    Call& call = calls_[id] = {std::move(endpoint), *std::move(application), {}};
    if (verdict_) return Tell(call);
    Seat(call.application, id);
  }

  // Returns whether there is more to wait for, until next_alarm().
  bool Review() {
    const Clock::time_point now = Clock::now();
    if (!verdict_ && now >= verdict_due_) ConcludeWithMissing();
    if (!verdict_) return true;
    const bool all_told = verdict_ == Verdict::kTable && told_.size() + 1 >= seats_.size();
    // After a failure it stays for ranks that come late, or they would blame rank 0.
    const bool expects_calls = !all_told && (!failure_.ok() || now < second_calls_end_);
    return now < std::min(end_, patience_end_) && (!calls_.empty() || expects_calls);
  }

  Clock::time_point next_alarm() const {
    if (!verdict_) return verdict_due_;
    const Clock::time_point end = std::min(end_, patience_end_);
    return Clock::now() < second_calls_end_ ? std::min(second_calls_end_, end) : end;
  }

  Result<Roster> TakeResult() {
    if (!failure_.ok()) return failure_;
    Roster roster;
    for (auto& seat : seats_) roster.members.push_back(std::move(seat->member));
    return roster;
  }

 private:
  struct Call {
    Endpoint endpoint;
    Application application;
    Request answer;
  };
  struct Occupant {
    Member member;
    EndpointId call;
  };

  void Seat(const Application& application, EndpointId call) {
    const auto& [rank, size, patience, member] = application;
    if (size != seats_.size()) {
      return Contradict(absl::StrFormat("rank %d, on %s, has a job of %d ranks, and rank 0 of %d",
                                        rank, member.host, size, seats_.size()));
    }
    std::optional<Occupant>& seat = seats_[rank];
    if (seat && seat->member.address.worker() != member.address.worker()) {
      return Contradict(absl::StrFormat("two processes are rank %d, on %s and on %s", rank,
                                        seat->member.host, member.host));
    }
    if (!seat) ++seated_;
    seat = {member, call};
    verdict_due_ = Clock::now() + std::min(std::max(patience, Deadline::Until(first_calls_end_)),
                                           Deadline::Until(verdict_due_));
    ConcludeIfFull();
  }

  void OnEnd(EndpointId id) {
    const auto call = calls_.extract(id);
    const Application& application = call.mapped().application;
    if (!verdict_) {
      // It has died, and may be started again; or it is calling anew.
      if (std::optional<Occupant>& seat = seats_[application.rank]; seat && seat->call == id) {
        seat.reset();
        --seated_;
      }
    } else if (call.mapped().answer.Wait().ok()) {
      told_.insert(application.member.address.worker());
      if (failure_.ok()) RenewPatience();
    } else {
      second_calls_end_ = Clock::now() + kForSecondCalls;
    }
  }

  void ConcludeIfFull() {
    if (seated_ < seats_.size()) return;
    Conclude(Verdict::kTable, absl::StrJoin(seats_, "\n", [](std::string* out, const auto& seat) {
               out->append(seat->member.ToCard());
             }));
  }

  void ConcludeWithMissing() {
    std::vector<std::size_t> missing;
    for (std::size_t rank = 0; rank < seats_.size(); ++rank) {
      if (!seats_[rank]) missing.push_back(rank);
    }
    failure_ = MissingRanks(missing, seats_.size());
    Conclude(Verdict::kMissing, std::string(failure_.message()));
  }

  void Contradict(std::string how) {
    failure_ = {Code::kInvalidArgument, how};
    Conclude(Verdict::kContradiction, std::move(how));
  }

  void Conclude(Verdict verdict, std::string text) {
    verdict_ = verdict;
    text_ = std::move(text);
    for (auto& [id, call] : calls_) Tell(call);
    RenewPatience();
  }

  void RenewPatience() {
    patience_end_ =
        Clock::now() + (failure_.ok() ? kForSecondCalls + (std::ssize(seats_) * kForEachTable)
                                      : kLongestWaitForLatecomers);
  }

  // The caller closes once it has the answer.
  void Tell(Call& call) {
    call.answer = call.endpoint.Send(static_cast<Tag>(*verdict_), std::as_bytes(std::span(text_)),
                                     {.mode = SendMode::kSynchronous});
  }

  std::vector<std::optional<Occupant>> seats_;
  std::size_t seated_ = 1;
  Clock::time_point verdict_due_;  // By the least patient rank.
  const Clock::time_point end_;
  const Clock::time_point first_calls_end_ = Clock::now() + kForFirstCalls;
  Clock::time_point second_calls_end_{};
  Clock::time_point patience_end_{};

  std::optional<Verdict> verdict_;
  std::string text_;
  Status failure_;
  std::set<WorkerId> told_;
  std::map<EndpointId, Call> calls_;
};

}  // namespace

Result<Roster> HostMeeting(Worker& worker, const std::string& root, const Application& self,
                           const Deadline& deadline) {
  if (rlimit limit{};
      getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < self.size + kOtherDescriptors) {
    return Status(Code::kUnavailable,
                  absl::StrFormat("rank 0 needs a descriptor for each of %d ranks, and "
                                  "`ulimit -n` is %d",
                                  self.size, limit.rlim_cur));
  }
  Host host(self, deadline);
  const Result<Listener> listener = worker.Listen(
      WhereToListen(root), [&host](ConnectionRequest request) { host.OnCall(std::move(request)); });
  if (listener.ok()) {
    while (host.Review()) worker.Wait(Deadline::Until(host.next_alarm()));
    Result<Roster> roster = host.TakeResult();
    const std::uint64_t mismatches = worker.counters().secret_mismatches;
    if (roster.status().code() != Code::kDeadline || mismatches == 0) return roster;
    return Status(Code::kDeadline, absl::StrFormat("%s; callers that lacked its secret: %d",
                                                   roster.status().message(), mismatches));
  }
  // If another rank 0 listens there, calling it has the whole job told.
  const Deadline briefly(std::min(deadline.left(), kForSecondCalls));
  const Status other = AttendMeeting(worker, root, self, briefly).status();
  if (other.code() == Code::kInvalidArgument) return other;
  return Status(listener.status().code(),
                absl::StrFormat("rank 0 cannot open the job: %s", listener.status().message()),
                listener.status().system_error());
}

}  // namespace towline::job
