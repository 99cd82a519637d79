#include <pmix.h>

#include <atomic>
#include <future>
#include <map>
#include <numeric>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "job/launcher.h"
#include "towline/job.h"

namespace towline::job {
namespace {

constexpr Duration kBetweenQuestions = std::chrono::milliseconds(200);

// PMIx's blocking calls cannot be given a deadline that every launcher keeps. The others answer on
// its thread, perhaps after we have given up, so they own their promise and their arguments.
struct Question {
  pmix_proc_t whom{};
  std::string key;
  pmix_info_t option{};
  std::promise<Result<std::string>> answer;
};

Status Failure(std::string_view call, pmix_status_t status) {
  return {Code::kUnavailable, absl::StrFormat("PMIx_%s: %s", call, PMIx_Error_string(status))};
}

void Answer(void* question, Result<std::string> answer) {
  std::unique_ptr<Question>(static_cast<Question*>(question))->answer.set_value(std::move(answer));
}

std::future<Result<std::string>> Fence(const pmix_proc_t& everybody) {
  auto* question = new Question{.whom = everybody, .key = {}, .answer = {}};
  auto answer = question->answer.get_future();
  const bool yes = true;
  PMIx_Info_load(&question->option, PMIX_COLLECT_DATA, &yes, PMIX_BOOL);
  const auto done = [](pmix_status_t, void* asked) { Answer(asked, std::string()); };
  const auto status = PMIx_Fence_nb(&question->whom, 1, &question->option, 1, done, question);
  if (status != PMIX_SUCCESS) done(status, question);
  return answer;
}

std::future<Result<std::string>> Get(const pmix_proc_t& owner, const std::string& key) {
  auto* question = new Question{.whom = owner, .key = key, .answer = {}};
  auto answer = question->answer.get_future();
  const auto done = [](pmix_status_t status, pmix_value_t* value, void* asked) {
    if (status == PMIX_ERR_NOT_FOUND || status == PMIX_ERR_TIMEOUT) {
      return Answer(asked, Status(Code::kDeadline));
    }
    if (status != PMIX_SUCCESS) return Answer(asked, Failure("Get", status));
    const bool text = value != nullptr && value->type == PMIX_STRING && value->data.string;
    Answer(asked, std::string(text ? value->data.string : ""));
  };
  const auto status =
      PMIx_Get_nb(&question->whom, question->key.c_str(), nullptr, 0, done, question);
  if (status != PMIX_SUCCESS) done(status, nullptr, question);
  return answer;
}

Result<std::size_t> JobSize(const pmix_proc_t& everybody) {
  pmix_value_t* value = nullptr;
  const pmix_status_t status = PMIx_Get(&everybody, PMIX_JOB_SIZE, nullptr, 0, &value);
  if (status != PMIX_SUCCESS) return Failure("Get of the job's size", status);
  const absl::Cleanup release = [&value] { PMIX_VALUE_RELEASE(value); };  // NOLINT(*-malloc)
  if (value->data.uint32 <= kMaxRanks) return std::size_t{value->data.uint32};
  return Status(Code::kLimit, absl::StrFormat("a job takes up to %d ranks, not %d", kMaxRanks,
                                              value->data.uint32));
}

Status Publish(const std::string& key, std::string card) {
  pmix_value_t value{.type = PMIX_STRING, .data = {.string = card.data()}};
  if (const auto status = PMIx_Put(PMIX_GLOBAL, key.c_str(), &value); status != PMIX_SUCCESS) {
    return Failure("Put", status);
  }
  const pmix_status_t status = PMIx_Commit();
  return status == PMIX_SUCCESS ? Status() : Failure("Commit", status);
}

// Takes from `missing` the ranks whose cards the launcher has.
Status Collect(pmix_proc_t owner, const std::string& key, const Deadline& deadline,
               std::span<Member> members, std::vector<std::size_t>& missing) {
  std::map<std::size_t, std::future<Result<std::string>>> cards;
  for (const std::size_t rank : std::exchange(missing, {})) {
    owner.rank = static_cast<pmix_rank_t>(rank);
    cards[rank] = Get(owner, key);
  }
  for (auto& [rank, answer] : cards) {
    const bool answered = answer.wait_until(deadline.end()) == std::future_status::ready;
    const Result<std::string> card = answered ? answer.get() : Status(Code::kDeadline);
    if (card.status().code() == Code::kDeadline) {
      missing.push_back(rank);
      continue;
    }
    Result<Member> member = card.ok() ? Member::FromCard(*card) : card.status();
    if (!member.ok()) {
      return {card.ok() ? Code::kProtocol : Code::kUnavailable,
              absl::StrFormat("the launcher has no good address for rank %d: %s", rank,
                              member.status().message())};
    }
    members[rank] = *std::move(member);
  }
  return {};
}

}  // namespace

Result<Roster> MeetThroughLauncher(const Member& self, const Deadline& deadline) {
  pmix_proc_t us{};
  if (const pmix_status_t status = PMIx_Init(&us, nullptr, 0); status != PMIX_SUCCESS) {
    return Failure("Init", status);
  }
  Roster roster{.rank = us.rank, .members = {}, .launcher = {nullptr, [](void*) {
                                                               PMIx_Finalize(nullptr, 0);
                                                             }}};
  pmix_proc_t everybody = us;
  everybody.rank = PMIX_RANK_WILDCARD;
  const Result<std::size_t> size = JobSize(everybody);
  if (!size.ok()) return size.status();

  // The launcher would answer a second Join with the first one's addresses.
  static std::atomic<int> joins;
  const std::string key = absl::StrFormat("towline.card.%d", joins++);
  if (Status status = Publish(key, self.ToCard()); !status.ok()) return status;
  // The fence only fetches the table in one go. What counts, whatever becomes of it, is that each
  // rank's address can be had; and only that says who is missing.
  Fence(everybody).wait_until(deadline.verdict());
  roster.members.resize(*size);
  std::vector<std::size_t> missing(*size);
  std::iota(missing.begin(), missing.end(), 0);
  while (true) {
    if (Status status = Collect(us, key, deadline, roster.members, missing); !status.ok())
      return status;
    if (missing.empty()) return roster;
    if (deadline.left() < 2 * kBetweenQuestions) return MissingRanks(missing, *size);
    std::this_thread::sleep_for(kBetweenQuestions);
  }
}

}  // namespace towline::job
