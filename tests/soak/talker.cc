#include "soak/talker.h"

#include <algorithm>
#include <random>

namespace towline::test {
namespace {

constexpr std::size_t kLargestSoaked = 400 * kKiB;
constexpr std::size_t kRegionBytes = 64 * kKiB;
constexpr std::size_t kSoakWindow = 4;

Buffer ContentsOf(WorkerId author, std::uint32_t number, std::size_t size) {
  return Pattern(size, static_cast<std::uint64_t>(author) + number);
}

// Its size too follows from its number, so that a short one shows.
Buffer MessageOf(WorkerId author, std::uint32_t number) {
  std::mt19937_64 draw(static_cast<std::uint64_t>(author) + number);
  const std::size_t bound = kLargestSoaked >> (draw() % 18);
  return ContentsOf(author, number, draw() % bound);
}

bool IsExplicable(Code code) {
  return code == Code::kOk || code == Code::kClosed || code == Code::kPeerClosed ||
         code == Code::kPeerAborted || code == Code::kPeerLost || code == Code::kRefused ||
         code == Code::kDeadline;
}

}  // namespace

Talker::Talker(Worker& worker, std::uint64_t random_stream)
    : worker_(worker), random_(random_stream), region_(Must(worker.Allocate(kRegionBytes))) {
  std::ranges::copy(ContentsOf(worker.id(), 0, kRegionBytes), region_.bytes().begin());
  worker.OnEndpoint([this](Endpoint endpoint) { Keep(std::move(endpoint)); });
}

std::string Talker::Card() {
  return Must(worker_.Advertise()).ToString() + ' ' + region_.key().ToString();
}

void Talker::Learn(std::size_t rank, const std::string& card) {
  const std::size_t space = card.find(' ');
  peers_[rank] = {Must(Address::Parse(card.substr(0, space))),
                  Must(RemoteKey::Parse(card.substr(space)))};
}

void Talker::Keep(Endpoint endpoint) {
  const auto same = [&endpoint](const Talk& talk) { return talk.endpoint.id() == endpoint.id(); };
  if (std::ranges::none_of(talks_, same)) talks_.push_back({std::move(endpoint)});
}

void Talker::Step(bool resting) {
  if (const auto now = std::chrono::steady_clock::now(); !resting && now > next_call_) {
    next_call_ = now + 20ms;
    const auto peer = peers_.find(random_.Between(0, peers_.size()));
    // Over shared memory a call to the dead fails at once.
    if (peer != peers_.end()) {
      if (Result<Endpoint> called = worker_.Connect(peer->second.address); called.ok()) {
        Keep(*std::move(called));
      }
    }
  }
  for (Talk& talk : talks_) {
    if (talk.close) continue;
    if (resting || !talk.endpoint.status().ok() || random_.OneIn(300)) {
      talk.close = talk.endpoint.Close();
    } else {
      Speak(talk);
    }
  }
  worker_.Wait(5ms);
  most_talks_ = std::max(most_talks_, talks_.size());
  talks_ended_ += talks_.remove_if([this](Talk& talk) { return Listen(talk); });
}

void Talker::Speak(Talk& talk) {
  while (talk.receives.size() < kSoakWindow) {
    Transfer& receive = talk.receives.emplace_back(Transfer{Buffer(kLargestSoaked)});
    receive.request = talk.endpoint.Receive(0, receive.buffer);
  }
  while (talk.sends.size() < kSoakWindow) {
    const std::uint32_t number = talk.sent++;
    Transfer& send = talk.sends.emplace_back(Transfer{MessageOf(worker_.id(), number)});
    send.request = talk.endpoint.Send(
        0, send.buffer, {.immediate = number, .mode = test::SynchronousIf(random_.OneIn(8))});
  }
  for (const auto& [rank, peer] : peers_) {
    if (!talk.gets.empty() || peer.key.worker() != talk.endpoint.peer()) continue;
    const std::size_t size = random_.Skewed(kRegionBytes);
    Transfer& get =
        talk.gets.emplace_back(Transfer{Buffer(size), random_.Between(0, kRegionBytes - size)});
    get.request = talk.endpoint.Get(peer.key, get.offset, get.buffer);
  }
}

void Talker::Reap(std::deque<Transfer>& transfers, Code also,
                  const std::function<void(const Transfer&, const Completion&)>& check) {
  for (; !transfers.empty() && transfers.front().request.done(); transfers.pop_front()) {
    const Completion done = transfers.front().request.Wait();
    EXPECT_TRUE(IsExplicable(done.status.code()) || done.status.code() == also) << done.status;
    if (check) check(transfers.front(), done);
  }
}

bool Talker::Listen(Talk& talk) {
  const WorkerId peer = talk.endpoint.peer();
  Reap(talk.sends, Code::kOk, nullptr);
  Reap(talk.receives, Code::kOk, [&](const Transfer& receive, const Completion& done) {
    // One that fails in mid-message has told which.
    if (done.envelope.source != EndpointId::kNone) {
      EXPECT_EQ(done.envelope.immediate, talk.received++);
    }
    if (!done.ok()) return;
    ++verified_;
    EXPECT_TRUE(SameBytes(Bytes(receive.buffer).first(done.envelope.length),
                          MessageOf(peer, done.envelope.immediate)));
  });
  Reap(talk.gets, Code::kRemoteAccess, [&](const Transfer& get, const Completion& done) {
    talk.was_refused = talk.was_refused || done.status.code() == Code::kRemoteAccess;
    if (!done.ok()) return;
    ++verified_;
    const Buffer all = ContentsOf(peer, 0, get.offset + get.buffer.size());
    EXPECT_TRUE(SameBytes(get.buffer, Bytes(all).subspan(get.offset)));
  });
  if (!talk.close || !talk.close.done() || !talk.sends.empty() || !talk.receives.empty() ||
      !talk.gets.empty()) {
    return false;
  }
  EXPECT_TRUE(IsExplicable(talk.close.Wait().status.code())) << talk.close.Wait().status;
  // A dying process may lose its regions before its queue pairs.
  EXPECT_FALSE(talk.was_refused && talk.close.Wait().ok()) << "a living peer refused a good key";
  talk.endpoint.Abort();  // Drops the messages that nobody will receive.
  return true;
}

}  // namespace towline::test
