#include "support/process.h"

#include <gtest/gtest.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <thread>

#include "support/checks.h"

namespace towline::test {
namespace {

using namespace std::chrono_literals;

bool Readable(int fd, std::chrono::milliseconds timeout) {
  pollfd entry{.fd = fd, .events = POLLIN, .revents = 0};
  return TEMP_FAILURE_RETRY(poll(&entry, 1, static_cast<int>(timeout.count()))) > 0;
}

std::ptrdiff_t CountEntries(const char* directory) {
  return std::distance(std::filesystem::directory_iterator(directory), {});
}

// A thread that has been joined stays listed for a moment, flagged as exiting.
std::ptrdiff_t CountThreads() {
  constexpr unsigned kExiting = 4;
  return std::ranges::count_if(std::filesystem::directory_iterator("/proc/self/task"),
                               [](const auto& task) {
                                 std::ifstream stat(task.path() / "stat");
                                 stat.ignore(256, ')');
                                 std::string skipped;
                                 for (int field = 0; field < 6; ++field) stat >> skipped;
                                 unsigned flags = 0;
                                 return stat >> flags && (flags & kExiting) == 0;
                               });
}

}  // namespace

void Line::Say(std::string_view text) const {
  send(socket_.get(), text.data(), text.size(), MSG_NOSIGNAL);
}

std::string Line::Hear() const {
  std::array<char, 4096> text{};
  const ssize_t size =
      Readable(socket_.get(), 120s) ? recv(socket_.get(), text.data(), text.size(), 0) : 0;
  if (size <= 0) throw std::runtime_error("the other process has gone or is silent");
  return {text.data(), static_cast<std::size_t>(size)};
}

bool Line::has_news() const { return Readable(socket_.get(), 0ms); }

Child::Child(const std::function<void(const Line&)>& body) {
  std::array<int, 2> ends{};
  std::fflush(nullptr);
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0) pid_ = fork();
  if (pid_ < 0) throw std::runtime_error("cannot start a child process");
  close(ends[pid_ == 0 ? 0 : 1]);
  static_cast<Line&>(*this) = Line(core::UniqueFd(ends[pid_ == 0 ? 1 : 0]));
  if (pid_ != 0) return;

  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    body(*this);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "in a child: " << error.what();
  }
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

Child::~Child() { Kill(); }

void Child::Kill() {
  if (pid_ < 0) return;
  kill(pid_, SIGKILL);
  TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, 0));
  pid_ = -1;
}

void Child::Stop() const {
  kill(pid_, SIGSTOP);
  TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, WUNTRACED));
}

void Child::Continue() const { kill(pid_, SIGCONT); }

std::string Child::Join(Duration timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  int status = 0;
  while (waitpid(pid_, &status, WNOHANG) != pid_) {
    if (std::chrono::steady_clock::now() > deadline) return "still running";
    std::this_thread::sleep_for(1ms);
  }
  pid_ = -1;
  return WIFEXITED(status) ? "exit " + std::to_string(WEXITSTATUS(status))
                           : "signal " + std::to_string(WTERMSIG(status));
}

void Shell(const std::string& command) {
  if (std::system(("PATH=$PATH:/usr/sbin; " + command).c_str()) != 0) {  // NOLINT(*-mt-unsafe)
    throw std::runtime_error("failed: " + command);
  }
}

bool EnterOwnNetwork() {
  const uid_t user = getuid();
  if (unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0) return false;
  std::ofstream("/proc/self/uid_map") << "0 " << user << " 1";
  Shell("ip link set lo up");
  return true;
}

void AllowManyDescriptors() {
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  setrlimit(RLIMIT_NOFILE, &descriptors);
}

Resources Resources::OfThisProcess() {
  // With its first loop, libuv opens a pipe that it keeps for the life of the process.
  Must(Worker::Create());
  return {.threads = CountThreads(), .descriptors = CountEntries("/proc/self/fd")};
}

void PrintTo(const Resources& resources, std::ostream* out) {
  *out << resources.threads << " threads and " << resources.descriptors << " descriptors";
}

}  // namespace towline::test
