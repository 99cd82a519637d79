#include "cli/graph/peers.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_format.h"
#include "cli/graph/tags.h"

namespace towline::cli {
namespace {

// Counting checks, and not time, keeps a stall of our own from counting against a peer.
constexpr int kChecksPerTimeout = 8;
// All the letters of one exchange are at most the map, with an error from each end of each pair.
constexpr std::uint64_t kMostBytesForAPair = 2048;

}  // namespace

Peers::Peers(Job& job, Duration timeout) : job_(job), timeout_(timeout), peers_(job.size()) {
  for (std::size_t rank = 0; rank < size(); ++rank) {
    if (rank == self()) continue;
    if (Result<Endpoint> endpoint = job.Connect(rank); endpoint.ok()) {
      peers_[rank].endpoint = *std::move(endpoint);
    } else {
      peers_[rank].cause = endpoint.status().ToString();
    }
  }
  Check();
}

void Peers::GiveUp(std::size_t rank, std::string cause) {
  Peer& peer = peers_[rank];
  if (peer.endpoint.status().ok()) peer.cause = std::move(cause);
  peer.endpoint.Abort();
}

std::string Peers::CauseOf(std::size_t rank, const Status& failure) const {
  const std::string& cause = peers_[rank].cause;
  return cause.empty() ? failure.WithDelivery(Delivery::kNotApplicable).ToString() : cause;
}

void Peers::Check() {
  next_check_ = Clock::now() + (timeout_ / kChecksPerTimeout);
  for (std::size_t rank = 0; rank < size(); ++rank) {
    Peer& peer = peers_[rank];
    Endpoint& endpoint = peer.endpoint;
    while (endpoint.Probe(graph_tag::kPing).ok()) {
      std::ignore = endpoint.Receive(graph_tag::kPing);
    }
    // On a slow link a ping may wait behind data, which then shows life in its place.
    const Counters counters = endpoint.counters();
    const std::uint64_t messages = counters.messages_sent + counters.messages_received;
    if (std::exchange(peer.messages, messages) != messages || peer.ping.done()) {
      peer.unanswered_checks = 0;
      if (peer.ping.done()) {
        peer.ping = endpoint.Send(graph_tag::kPing, Bytes(), {.mode = SendMode::kConfirmed});
      }
    } else if (++peer.unanswered_checks == kChecksPerTimeout) {
      GiveUp(rank, absl::StrFormat("no answer for %s", FormatDuration(timeout_)));
    }
  }
}

void Peers::Wait() {
  job_.worker().Wait(std::max(next_check_ - Clock::now(), {}));
  if (Clock::now() >= next_check_) Check();
}

std::vector<std::optional<std::string>> Peers::Exchange(const std::vector<std::string>& letters) {
  std::vector<std::optional<std::string>> heard(size());
  std::vector<Request> sends(size());
  std::vector<Request> receives(size());
  std::vector<Message> claimed(size());
  std::size_t awaited = size();
  std::uint64_t room = size() * size() * kMostBytesForAPair;
  // None waits for another, since a long one holds up its sender until it is received.
  for (std::size_t rank = 0; rank < size(); ++rank) {
    sends[rank] = (*this)[rank].Send(graph_tag::kLetter, std::as_bytes(std::span(letters[rank])));
    (*this)[rank]
        .Claim(graph_tag::kLetter, claimed[rank])
        .OnComplete([&, rank](const Completion& claim) {
          --awaited;
          Message letter = std::move(claimed[rank]);
          if (!claim.ok() || claim.envelope.length > room) return;
          room -= claim.envelope.length;
          std::string& text = heard[rank].emplace(claim.envelope.length, ' ');
          receives[rank] = letter.Receive(std::as_writable_bytes(std::span(text)));
        });
  }
  while (awaited != 0) Wait();
  for (std::size_t rank = 0; rank < size(); ++rank) {
    while (!sends[rank].done() || !receives[rank].done()) Wait();
    if (!receives[rank].Wait().ok()) heard[rank].reset();
  }
  heard[self()] = letters[self()];
  return heard;
}

}  // namespace towline::cli
