// towline graph --ranks: a job of this process's children.
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "cli/graph/graph.h"
#include "cli/output.h"

namespace towline::cli {
namespace {

Status SystemFailure(const char* what) {
  const int error = errno;
  return {Code::kUnavailable, what, error};
}

// The socket stays bound until we exit, so the system gives the port to nobody else. Rank 0 can
// listen on it, because this one does not.
Result<std::string> ReserveRoot() {
  sockaddr_in address{
      .sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  const int on = 1;
  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      bind(fd, generic, size) != 0 || getsockname(fd, generic, &size) != 0) {
    return SystemFailure("cannot take a port on 127.0.0.1");
  }
  return absl::StrFormat("127.0.0.1:%d", ntohs(address.sin_port));
}

// Stopped ranks are not waited for once the others have finished without them.
int Reap(std::map<pid_t, std::size_t> ranks) {
  std::set<pid_t> stopped;
  bool any_finished = false;
  int exit_status = 0;
  while (!ranks.empty() && (!any_finished || stopped.size() < ranks.size())) {
    int fate = 0;
    const pid_t child = waitpid(-1, &fate, WUNTRACED | WCONTINUED);
    if (child < 0) return Complain(SystemFailure("cannot wait for the ranks"));
    if (!ranks.contains(child)) continue;
    stopped.erase(child);
    if (WIFSTOPPED(fate)) stopped.insert(child);
    if (WIFSTOPPED(fate) || WIFCONTINUED(fate)) continue;
    if (WIFSIGNALED(fate)) {
      Complain(absl::StrFormat("rank %d died: %s", ranks[child], sigdescr_np(WTERMSIG(fate))));
    }
    any_finished |= WIFEXITED(fate);
    exit_status = std::max(exit_status, WIFEXITED(fate) ? WEXITSTATUS(fate) : kExitFailure);
    ranks.erase(child);
  }
  return ranks.empty() ? exit_status : kExitFailure;
}

}  // namespace

int GraphLocally(const GraphOptions& options, std::size_t ranks) {
  // A bad setting is told once, and not by each rank.
  const JobOptions alone{.rank = 0,
                         .size = 1,
                         .root = "127.0.0.1:0",
                         .timeout = options.timeout,
                         .worker = {.transports = options.transport, .log_sink = [](auto&&...) {}}};
  if (const Status trial = Job::Join(alone).status(); !trial.ok()) return Complain(trial);
  const Result<std::string> root = ReserveRoot();
  if (!root.ok()) return Complain(root.status());
  std::map<pid_t, std::size_t> children;
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    const pid_t child = fork();
    if (child < 0) return Complain(SystemFailure("cannot start a rank"));
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      return GraphAsRank(options, {.rank = rank, .size = ranks, .root = *root});
    }
    children.emplace(child, rank);
  }
  return Reap(std::move(children));
}

}  // namespace towline::cli
