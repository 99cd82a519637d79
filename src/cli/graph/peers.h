#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "towline/job.h"

namespace towline::cli {

// The other ranks, under watch. Every rank makes progress all the time, so one that leaves a ping
// unanswered is given up, and no other wait needs a deadline: a rank may well be late because of a
// third. All are watched at once, so that the time lost to silent ranks does not add up.
class Peers {
 public:
  Peers(Job& job, Duration timeout);

  std::size_t self() const { return job_.rank(); }
  std::size_t size() const { return peers_.size(); }
  // Operations on it fail once it has been given up.
  Endpoint& operator[](std::size_t rank) { return peers_[rank].endpoint; }

  void GiveUp(std::size_t rank, std::string cause);
  // Why an operation with that rank has failed.
  std::string CauseOf(std::size_t rank, const Status& failure) const;

  // Makes progress until something happens.
  void Wait();

  // Every rank calls this at the same point. It sends each rank its letter, and returns what each
  // has sent, if it could.
  std::vector<std::optional<std::string>> Exchange(const std::vector<std::string>& letters);

 private:
  using Clock = std::chrono::steady_clock;

  struct Peer {
    Endpoint endpoint;
    Request ping;
    std::uint64_t messages = 0;  // At the last check.
    int unanswered_checks = 0;
    std::string cause;
  };

  void Check();

  Job& job_;
  const Duration timeout_;
  std::vector<Peer> peers_;
  Clock::time_point next_check_;
};

}  // namespace towline::cli
