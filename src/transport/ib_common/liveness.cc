#include "transport/ib_common/liveness.h"

#include <cerrno>

#include "core/base/text.h"

namespace towline::ib {

Status Liveness::Forgotten() {
  return {Code::kPeerLost, "the peer no longer knows the connection", ECONNRESET};
}

Liveness::Liveness(Agent& agent, const Services& services, Duration peer_timeout,
                   OnVerdict on_verdict)
    : agent_(agent),
      services_(services),
      peer_timeout_(peer_timeout),
      on_verdict_(std::move(on_verdict)) {
  agent.Serve(Errand::kQuestion, [this](const auto& request) { return OnQuestion(request.body); });
  agent.AddRoutine([this] { return AskThoseDue(); });
}

void Liveness::Watch(std::uint64_t connection, const Subject& subject) {
  Watched& watched = watched_[connection];
  agent_.channel().Cancel(std::exchange(watched.question, 0));
  watched.id = connection;
  watched.subject = subject;
  Rest(watched);
}

void Liveness::Forget(std::uint64_t connection) {
  if (const auto gone = watched_.extract(connection)) {
    agent_.channel().Cancel(gone.mapped().question);
  }
}

void Liveness::Hasten(std::uint64_t connection) {
  Watched& watched = watched_.at(connection);
  watched.hastened = true;
  if (watched.linked()) Question(watched);
}

const Liveness::Subject* Liveness::Find(std::uint64_t connection) const {
  const auto found = watched_.find(connection);
  return found == watched_.end() ? nullptr : &found->second.subject;
}

core::Instant Liveness::AskThoseDue() {
  const core::Instant now = agent_.Now();
  while (!resting_.empty() && resting_.front()->due <= now) Question(*resting_.front());
  return resting_.empty() ? core::kNever : resting_.front()->due;
}

void Liveness::Rest(Watched& watched) {
  watched.due = agent_.Now() + (peer_timeout_ / 4);
  resting_.PushBack(watched);
}

void Liveness::Question(Watched& watched) {
  watched.Unlink();
  const Subject& subject = watched.subject;
  watched.question = agent_.channel().Ask(
      subject.agent, Compose(Errand::kQuestion, subject.connection, subject.service),
      [this, &watched](const auto& outcome) { OnAnswer(watched, ReadVerdict(outcome).status()); });
}

void Liveness::OnAnswer(Watched& watched, const Status& answer) {
  watched.question = 0;
  if (answer.ok()) Rest(watched);
  if (answer.ok() && !std::exchange(watched.hastened, false)) return;
  const bool lost = !answer.ok() && watched.subject.connection != 0;
  on_verdict_(watched.id, watched.subject, lost ? Explain(answer) : answer);
}

Status Liveness::Explain(const Status& failure) const {
  if (failure.system_error() == ECONNREFUSED) return Forgotten();
  if (failure.system_error() != ETIMEDOUT) {
    return {Code::kPeerLost, std::string(failure.message()), failure.system_error()};
  }
  return {Code::kPeerLost,
          "no sign of life within the peer timeout of " + FormatDuration(peer_timeout_)};
}

Agent::Body Liveness::OnQuestion(Bytes question) const {
  core::WireReader in(question);
  const auto connection = in.Get<std::uint64_t>();
  const auto service = in.Get<Service>();
  const bool known = connection == 0 ? services_.IsOpen(service) : watched_.contains(connection);
  return Compose(in.ok() && known ? Verdict::kDone : Verdict::kUnknown);
}

}  // namespace towline::ib
