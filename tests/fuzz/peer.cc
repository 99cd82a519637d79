// A peer that says anything after its hello, on any number of lanes, to a worker whose application
// does anything too.
#include <list>

#include "core/endpoint/access_frames.h"
#include "core/endpoint/key_format.h"
#include "core/session/session_frames.h"
#include "fuzz/bed.h"
#include "fuzz/targets.h"
#include "support/framed.h"

namespace towline::test {
namespace {

constexpr std::uint64_t kFuzzBudget = 64 * kKiB;
constexpr std::size_t kLargestFuzzed = 128 * kKiB;

class Duel {
 public:
  explicit Duel(Bytes bytes) : choices_(bytes) {
    worker_.OnActiveMessage(0, [this](Message message) { held_.push_back(std::move(message)); });
    core::Handshake handshake(core::Credentials(), {});
    Say(Framed(
        handshake.Send({.type = core::FrameType::kHello, .worker = kPeer, .credit = 4 * kKiB})));
    bed_.Settle();
    const core::Hello welcome = Feed(handshake, pipe_->to_client.bytes).hello.value();
    session_ = {{welcome.worker, welcome.incarnation}, handshake.session_key().value()};
  }

  void Run() {
    for (int turn = 0; turn < 200 && !choices_.empty(); ++turn) {
      choices_.Flag() ? ApplicationActs() : PeerActs();
      if (!choices_.Flag()) bed_.Settle();
      // An active message's description may exceed the budget, and so may spilled data.
      EXPECT_LE(worker_.counters().held_bytes, kFuzzBudget + (2 * kMiB) + kKiB);
    }
    for (const auto& pipe : pipes_) pipe->reset = true;
    bed_.RunFor(10s, [this] { return worker_.counters().endpoints == 0; });
    bed_.Settle();
    EXPECT_EQ(completions_, requests_.size());
    held_.clear();
    bed_.ExpectNothingLeft();
  }

 private:
  static constexpr WorkerId kPeer{7};

  std::size_t Size() { return choices_.Number() % (kLargestFuzzed + 1); }
  void Say(Bytes bytes) {
    pipe_->to_server.bytes.insert(pipe_->to_server.bytes.end(), bytes.begin(), bytes.end());
  }

  void SayMessage() {
    core::MessageHeader header{.flags = static_cast<std::uint8_t>(choices_.Byte() % 33),
                               .tag = choices_.Byte() % 2U,
                               .id = choices_.Number(),
                               .length = choices_.Number()};
    if (header.out_of_turn()) header.query = choices_.Byte();
    if (header.active()) {
      header.segments = static_cast<std::uint32_t>(choices_.Number());
      header.header_bytes = static_cast<std::uint32_t>(choices_.Number());
    }
    Buffer payload(header.payload_bytes() % (kLargestFuzzed + 1));
    if (payload.size() >= 8) core::Store(payload.data(), header.length - choices_.Number());
    if (payload.size() >= 16) core::Store(&payload[8], choices_.Number());
    Say(Framed(header, payload));
  }

  void Join() {
    pipe_ = pipes_.emplace_back(bed_.network().Dial(7));
    core::Handshake handshake(session_, {});
    Say(Framed(handshake.Send(
        {.type = core::FrameType::kHello, .worker = kPeer, .path = choices_.Byte()})));
    bed_.Settle();
    if (const auto hello = Feed(handshake, pipe_->to_client.bytes).send) Say(Framed(*hello));
  }

  void PeerActs() {
    switch (choices_.Byte() % 10) {
      case 0: {
        const core::Control control{static_cast<core::FrameType>(choices_.Byte() % 38),
                                    static_cast<std::uint32_t>(choices_.Number()),
                                    choices_.Number(), choices_.Number()};
        return Say(Framed(control, Buffer(Size())));
      }
      case 1: return SayMessage();
      case 2: {
        const core::Work work{.kind = static_cast<core::Work::Kind>(choices_.Byte() % 5),
                              .op = static_cast<core::AtomicKind>(choices_.Byte() % 7),
                              .region = core::RegionKey::Decode(Encoded(region_.key())).token,
                              .offset = choices_.Number(),
                              .size = Size()};
        const bool put = work.kind == core::Work::Kind::kPut;
        return Say(Framed(core::AccessRequest{work}, Buffer(put ? work.size : 0)));
      }
      case 3: return Say(choices_.Take(choices_.Byte()));
      case 4: return pipe_->to_client.bytes.clear();
      case 5: {
        const core::SessionFrame frame{
            static_cast<core::SessionFrame::Type>(64 + (choices_.Byte() % 3)), choices_.Number(),
            choices_.Number()};
        return Say(Framed(frame, {}));
      }
      case 6: return Join();
      case 7: pipe_ = pipes_[choices_.Byte() % pipes_.size()]; return;
      case 8: pipe_->reset = true; return;
      default: return bed_.Stall(Duration(choices_.Number() % (std::uint64_t{1} << 34)));
    }
  }

  // Its buffer is freed with its completion, so that ASan sees any later touch.
  void Start(const std::function<Request(MutableBytes)>& operation) {
    Buffer buffer(Size());
    Request& request = requests_.emplace_back(operation(buffer));
    request.OnComplete([this, buffer = std::move(buffer)](const Completion&) { ++completions_; });
  }

  void ApplicationActs() {
    const Tag tag = choices_.Byte() % 2;
    const RemoteKey key = Must(RemoteKey::FromBytes(
        core::RegionKey{.worker = kPeer, .size = kMiB, .rights = {true, true, true}, .device = {}}
            .Encode()));
    const SendOptions options{.mode = test::SynchronousIf(tag == 1)};
    switch (choices_.Byte() % 13) {
      case 0: return Start([&](Bytes data) { return endpoint_.Send(tag, data, options); });
      case 1:
        return Start(
            [&](Bytes data) { return endpoint_.SendActiveMessage(0, {}, {&data, 1}, options); });
      case 2: return Start([&](MutableBytes room) { return endpoint_.Receive(tag, room); });
      case 3:
        return Start([&](Bytes data) { return endpoint_.Put(key, 0, data, {.notify = tag}); });
      case 4:
        return Start([&](MutableBytes room) {
          return endpoint_.Get(key, 0, room,
                               {.notify = tag == 0 ? std::nullopt : std::optional(tag)});
        });
      case 5: return Start([&](Bytes) { return endpoint_.Atomic64(key, 0, AtomicOp::kAdd, 1); });
      case 6: return Start([&](Bytes) { return endpoint_.Flush(); });
      case 7:
        return Start([&](Bytes) { return tag == 0 ? endpoint_.Close() : endpoint_.CloseSend(); });
      case 8: return held_.push_back(test::ClaimNow(worker_, tag));
      case 9:
        if (held_.empty()) return;
        if (tag == 0) Start([&](MutableBytes room) { return held_.front().Receive(room); });
        return held_.pop_front();
      case 10:
        if (!requests_.empty()) requests_[choices_.Byte() % requests_.size()].Cancel();
        return;
      case 11: return region_.Revoke();
      default: return endpoint_.Abort();
    }
  }

  Choices choices_;
  FuzzBed bed_{"memory"};
  Worker& worker_ = bed_.Add({.unexpected_budget = kFuzzBudget, .eager_limit = 64});
  Buffer memory_ = Buffer(4 * kKiB);
  Region region_ = Must(worker_.Register(memory_));
  Endpoint endpoint_;
  const Listener listener_ = Must(worker_.Listen(
      "memory:7", [this](ConnectionRequest request) { endpoint_ = request.Accept(); }));
  std::shared_ptr<MemoryNetwork::Connection> pipe_ = bed_.network().Dial(7);  // Where it speaks.
  std::vector<std::shared_ptr<MemoryNetwork::Connection>> pipes_{pipe_};
  core::Credentials session_;
  std::list<Message> held_;
  std::vector<Request> requests_;
  std::size_t completions_ = 0;
};

}  // namespace

void FuzzPeer(Bytes bytes) { Duel(bytes).Run(); }

}  // namespace towline::test
