// A peer that breaks the protocol after the handshake fails its endpoint, and nothing else (G8).
#include "core/endpoint/access_frames.h"
#include "core/endpoint/key_format.h"
#include "core/handles/handles.h"
#include "support/random.h"
#include "support/raw_peer.h"

namespace towline::test {
namespace {

using core::Control;
using core::FrameType;
using core::MessageHeader;

Buffer Frame(const Control& control, std::size_t payload_size = 0) {
  return Framed(control, Buffer(payload_size));
}
Buffer Frame(const MessageHeader& header, std::size_t payload_size) {
  return Framed(header, Buffer(payload_size));
}

class BadPeer : public testing::Test, public Testbed {
 protected:
  BadPeer() : Testbed("tcp") {}

  // Sets `victim` to the other end.
  RawPeer Join() {
    RawPeer peer(*this, listener);
    peer.Write(Framed({.type = FrameType::kHello, .worker = WorkerId{7}, .credit = 64 * kKiB}));
    peer.ReadHello();
    return peer;
  }

  void ExpectNothingIsLeft() {
    victim.Discard();
    victim = {};
    RunUntil([this] { return worker.counters().pending_operations == 0; });
    EXPECT_EQ(worker.counters().held_bytes, 0);
    EXPECT_OK(Await(bystander.client.Flush()));
  }

  Worker& worker = AddWorker({.log = LogLevel::kOff, .unexpected_budget = kMiB, .eager_limit = 64});
  Link bystander = Connect(AddWorker(), worker);
  Endpoint victim;
  Listener listener = Must(
      worker.Listen(any_port(), [this](ConnectionRequest request) { victim = request.Accept(); }));
};

TEST_F(BadPeer, EachViolationIsAProtocolError) {
  constexpr std::uint8_t kActive = MessageHeader::kActive;
  constexpr std::uint8_t kRts = MessageHeader::kReadyToSend;
  const Buffer rts = Frame({.flags = kRts, .tag = 1, .id = 1, .length = 100}, 0);
  const Buffer end = Frame({.type = FrameType::kEnd});
  const std::vector<std::pair<const char*, std::vector<Buffer>>> violations = {
      {"no header", {Buffer(4)}},
      {"an unknown type", {Frame({.type = FrameType{200}})}},
      {"a second hello", {Framed({.type = FrameType::kHello, .worker = WorkerId{7}})}},
      {"a control frame with a payload", {Frame({.type = FrameType::kFlush}, 1)}},
      {"a message beyond its credit", {Frame(MessageHeader{}, 2 * kMiB)}},
      {"a message after the end", {end, Frame(MessageHeader{}, 0)}},
      {"unknown flags", {Frame({.flags = 0x80}, 0)}},
      {"a length that the payload lacks",
       {Frame({.flags = kActive | MessageHeader::kSynchronous, .length = UINT64_MAX}, 0)}},
      {"a descriptor that the payload lacks", {Frame({.flags = kActive, .header_bytes = 2}, 1)}},
      {"too many segments", {Frame({.flags = kActive, .segments = UINT32_MAX}, 0)}},
      {"sizes that do not add up", {Frame({.flags = kActive, .length = 1, .segments = 1}, 9)}},
      {"a repeated id", {rts, rts}},
      {"a chunk out of order", {rts, Frame({.type = FrameType::kChunk, .id = 1, .value = 1}, 1)}},
      {"a chunk past the end", {rts, Frame({.type = FrameType::kChunk, .id = 1}, 101)}},
      {"an answer to nothing", {Frame({.type = FrameType::kReceived, .id = 99})}},
      {"credit that overflows", {Frame({.type = FrameType::kCreditGrant, .value = UINT64_MAX})}},
      {"a message out of turn", {Frame({.flags = kRts | MessageHeader::kOutOfTurn}, 0)}},
      {"an answer to no query", {Frame({.type = FrameType::kNoMatch})}},
      {"a pause that was not asked for", {rts, Frame({.type = FrameType::kPaused, .id = 1})}},
      {"a second end", {end, end}},
      {"a request for credit beyond any frame",
       {Frame({.type = FrameType::kCreditRequest, .value = UINT64_MAX})}},
      {"a return of more than it had", {Frame({.type = FrameType::kCreditReturn, .value = kMiB})}},
      {"a fin before the end", {Frame({.type = FrameType::kFin})}},
      {"a fin with a message unsettled", {rts, end, Frame({.type = FrameType::kFin})}},
      {"an answer to no request", {Frame({.type = FrameType::kAccessResponse})}},
      {"a read window with no device",
       {rts, Framed(core::ReadWindow{.id = 1, .size = kMiB, .key = {}}, {})}},
      {"a put that lacks its data", {Framed(core::AccessRequest{{.size = 8}}, {})}},
      {"an atomic of three bytes",
       {Framed(core::AccessRequest{{.kind = core::Work::Kind::kAtomic, .size = 3}}, {})}},
      {"an acknowledgement of no end", {Frame({.type = FrameType::kEndAck})}},
  };
  for (const auto& [name, frames] : violations) {
    SCOPED_TRACE(name);
    RawPeer peer = Join();
    Buffer buffer(100);
    Request receive = victim.Receive(1, buffer);
    for (const Buffer& frame : frames) peer.Write(frame);
    RunUntil([this] { return !victim.status().ok(); });
    EXPECT_FAILS(victim.status(), Code::kProtocol);
    EXPECT_FALSE(Await(receive).ok());
    ExpectNothingIsLeft();
  }
}

TEST_F(BadPeer, OneResponseCannotAnswerAGetOrMoreRequestsThanAreOpen) {
  const RemoteKey key = core::Handles::Wrap(core::RegionKey{
      .worker = WorkerId{7}, .size = 8, .rights = {.get = true, .put = true}, .device = {}});
  for (const std::uint64_t further : {std::uint64_t{1}, std::uint64_t{2}, UINT64_MAX}) {
    RawPeer peer = Join();
    Buffer buffer(8);
    Request put = victim.Put(key, 0, buffer);
    Request second = further == 1 ? victim.Get(key, 0, buffer) : victim.Put(key, 0, buffer);
    peer.Write(Frame({.type = FrameType::kAccessResponse, .id = further}));
    EXPECT_FAILS(Await(put), Code::kProtocol);
    EXPECT_FAILS(Await(second), Code::kProtocol);
    ExpectNothingIsLeft();
  }
}

// After a recall, the same send may be announced again while these are on their way.
TEST_F(BadPeer, LateWordOfARecalledReadWindowIsNoViolation) {
  const Buffer data(1000);
  for (const std::size_t size : {std::size_t{8}, data.size()}) {
    RawPeer peer = Join();
    Request send = victim.Send(1, Bytes(data).first(size), {.mode = SendMode::kSynchronous});
    for (const FrameType type : {FrameType::kPause, FrameType::kReadDone, FrameType::kDecline}) {
      peer.Write(Frame({.type = type, .id = 1}));
    }
    EXPECT_FAILS(Await(send), Code::kDeclined);
    ExpectNothingIsLeft();
  }
}

TEST_F(BadPeer, PlausibleNonsenseHarmsNothing) {
  Random random;
  const Buffer data(1000);
  worker.OnActiveMessage(0, [](Message) {});
  for (int round = 0; round < 300; ++round) {
    RawPeer peer = Join();
    Buffer buffer(8);
    std::vector<Request> requests;
    requests.push_back(victim.Send(1, data));
    requests.push_back(victim.Send(1, Bytes(), {.mode = SendMode::kSynchronous}));
    requests.push_back(victim.Receive(1, buffer));
    requests.push_back(random.OneIn(2) ? victim.Flush() : victim.Close());

    const auto small = [&random] { return random.Between(0, 4); };
    for (int frame = 0; frame < 12; ++frame) {
      const auto type = static_cast<FrameType>(random.Between(4, 33));
      const MessageHeader message{.flags = static_cast<std::uint8_t>(random.Between(0, 31)),
                                  .tag = small(),
                                  .id = small(),
                                  .length = small()};
      const Control control{type, static_cast<std::uint32_t>(small()), small(), small()};
      peer.Write(random.OneIn(3) ? Frame(message, message.payload_bytes())
                                 : Frame(control, type == FrameType::kChunk ? small() : 0));
      worker.Progress();
    }
    peer.HangUp();
    for (Request& request : requests) std::ignore = Await(request);
    RunUntil([this] { return worker.counters().endpoints == 1; });
    ExpectNothingIsLeft();
  }
}

TEST_F(BadPeer, OneThatGetsWithoutReadingCannotGrowOurMemory) {
  RawPeer peer = Join();
  const Region region = Must(worker.Allocate(64 * kKiB));
  const core::Work get{.kind = core::Work::Kind::kGet,
                       .region = core::RegionKey::Decode(Encoded(region.key())).token,
                       .size = region.bytes().size()};
  for (std::size_t i = 0; i < 2 * core::kMaxOpenRequests && victim.status().ok(); ++i) {
    peer.Write(Framed(core::AccessRequest{get}, {}));
    worker.Progress();
  }
  EXPECT_FAILS(victim.status(), Code::kProtocol);
  ExpectNothingIsLeft();
}

TEST_F(BadPeer, OneThatDemandsAnswersAndReadsNoneCannotGrowOurMemory) {
  RawPeer peer = Join();
  // Each synchronous message is declined at once, which returns its credit and owes an answer.
  worker.OnActiveMessage(0, [](Message) {});
  constexpr std::uint8_t kFlags = MessageHeader::kActive | MessageHeader::kSynchronous;
  for (std::uint64_t id = 0; id < 1'000'000 && victim.status().ok();) {
    core::WireWriter burst;  // Within its credit, as long as grants reach the socket.
    for (int i = 0; i < 24; ++i) burst.PutBytes(Frame({.flags = kFlags, .id = id++}, 0));
    peer.Write(burst.bytes());
    RunUntil([this] { return worker.Progress(); });
  }
  // Its credit ran out, because grants wait behind the answers that it does not read.
  EXPECT_FAILS(victim.status(), Code::kProtocol);
  ExpectNothingIsLeft();
}

}  // namespace
}  // namespace towline::test
