// The ranks of a job with no launcher, as threads.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <future>
#include <string>
#include <vector>

#include "core/base/unique_fd.h"
#include "support/checks.h"
#include "towline/job.h"

namespace towline::test {

class Ranks {
 public:
  // Keeps a port for rank 0, which can listen there because this socket does not.
  Ranks() : reserved_(Bind()) {
    socklen_t size = sizeof root_;
    getsockname(reserved_.get(), reinterpret_cast<sockaddr*>(&root_), &size);
  }

  // Another socket at rank 0's address.
  core::UniqueFd Bind() const {
    core::UniqueFd bound(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int on = 1;
    setsockopt(bound.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    EXPECT_EQ(bind(bound.get(), reinterpret_cast<const sockaddr*>(&root_), sizeof root_), 0);
    return bound;
  }
  std::string root() const { return "127.0.0.1:" + std::to_string(ntohs(root_.sin_port)); }

  // Yields the failure to join, or else what `body` returns.
  std::future<Status> Start(std::size_t rank, std::size_t size,
                            Duration timeout = std::chrono::minutes(2),
                            Status (*body)(Job&) = PassRound) const {
    return std::async(std::launch::async, [=, root = root()] {
      Result<Job> job = Job::Join({rank, size, root, timeout, {.devices = "lo"}});
      return job.ok() ? body(*job) : job.status();
    });
  }

  // Shows that the table is right: each rank tells its number to the next.
  static Status PassRound(Job& job) {
    const std::size_t previous = (job.rank() + job.size() - 1) % job.size();
    Request send = Must(job.Connect((job.rank() + 1) % job.size()))
                       .Send(job.rank(), Bytes(), {.mode = SendMode::kSynchronous});
    const Completion got = job.worker().Receive(kAnyTag).Wait();
    EXPECT_EQ(got.envelope.tag, previous);
    EXPECT_EQ(job.RankOf(got.envelope.sender), previous);
    EXPECT_OK(send.Wait());
    return job.Leave();
  }

 private:
  sockaddr_in root_{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  core::UniqueFd reserved_;
};

}  // namespace towline::test
