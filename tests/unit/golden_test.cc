// Protocol 2.0, and format 1 of addresses and keys, byte for byte as docs/wire-format.md describes
// them. The bytes of a format never change: a new one adds its own beside them.
#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "core/endpoint/access_frames.h"
#include "core/endpoint/address_format.h"
#include "core/endpoint/authentication.h"
#include "core/endpoint/key_format.h"
#include "core/memory/ipc_guard.h"
#include "core/session/session_frames.h"
#include "support/testbed.h"
#include "transport/ib_common/setup_format.h"
#include "transport/ib_dc/formats.h"
#include "transport/ib_ud/engine/packet.h"
#include "transport/shm/segment.h"
#include "transport/stream/framing.h"

namespace towline::test {
namespace {

using core::FrameType;

Buffer FromHex(const char* hex) {
  const std::string bytes = absl::HexStringToBytes(absl::StrReplaceAll(hex, {{" ", ""}}));
  return {core::AsBytes(bytes).begin(), core::AsBytes(bytes).end()};
}

// The value must encode to the bytes, and so must what they decode to.
template <typename Value>
void ExpectGolden(const Value& value, const char* hex, auto encode, auto decode) {
  const Buffer golden = FromHex(hex);
  EXPECT_TRUE(SameBytes(encode(value), golden)) << hex;
  const std::optional<Value> decoded = decode(Bytes(golden));
  EXPECT_TRUE(decoded && SameBytes(encode(*decoded), golden)) << hex;
}

Buffer Copy(Bytes bytes) { return {bytes.begin(), bytes.end()}; }
constexpr auto kEncodeHeader = [](const auto& header) {
  return Copy(core::EncodedHeader(header).bytes());
};

template <typename Terms>
void ExpectGoldenTerms(const Terms& terms, const char* hex) {
  const auto encode = [](const Terms& value) {
    core::WireWriter out;
    value.Encode(out);
    return Copy(out.bytes());
  };
  ExpectGolden(terms, hex, encode, [](Bytes bytes) {
    core::WireReader in(bytes);
    return Terms::Decode(in);
  });
}

constexpr auto kEncodeFixed = []<typename Record>(const Record& record) {
  Buffer bytes(Record::kBytes);
  record.Encode(bytes.data());
  return bytes;
};

void ExpectGoldenHello(const core::Hello& hello, const char* hex) {
  const auto encode = [](const core::Hello& value) {
    Buffer bytes = kEncodeHeader(value);
    std::ranges::copy(value.EncodePayload(), std::back_inserter(bytes));
    return bytes;
  };
  ExpectGolden(hello, hex, encode, [](Bytes bytes) {
    std::optional<core::Hello> read = core::Hello::DecodeHeader(bytes.first(8));
    return read && read->DecodePayload(bytes.subspan(8)) ? read : std::nullopt;
  });
}

core::Contact TcpContact() { return {core::TransportId::kTcp, false, FromHex("581b c0000201")}; }

TEST(Golden, Handshake) {
  ExpectGoldenHello({.type = FrameType::kHello,
                     .worker = WorkerId{0x11},
                     .incarnation = 2,
                     .credit = 0x400,
                     .host = core::HostId{0x33},
                     .data = FromHex("6869"),
                     .transports = {core::TransportId::kShm, core::TransportId::kRc},
                     .divertible = true,
                     .answered = 9},
                    "01 54574c 0200 0000"
                    "0000000000000000 1100000000000000 0200000000000000 0004000000000000"
                    "0600 0800 3300000000000000"
                    "0700 0000"
                    "0800 0800 0900000000000000"
                    "0200 0200 6869"
                    "0400 0200 0502");
  ExpectGoldenHello({.type = FrameType::kWelcome,
                     .worker = WorkerId{0x22},
                     .incarnation = 1,
                     .credit = 0x800,
                     .host = core::HostId{0x44}},
                    "02 54574c 0200 0000"
                    "0000000000000000 2200000000000000 0100000000000000 0008000000000000"
                    "0600 0800 4400000000000000");
  ExpectGoldenHello(
      {.type = FrameType::kRefusal, .refusal = core::Refusal::kMove, .contacts = {TcpContact()}},
      "03 54574c 0200 0000"
      "0000000000000000 0000000000000000 0000000000000000 0000000000000000"
      "0300 0100 04"
      "0500 0900 01 01 06 581b c0000201");
}

// The tags were computed from the documentation, with Python's hmac module.
TEST(Golden, Proofs) {
  struct : core::Gatekeeper {
    std::variant<core::Key, core::Refusal> KeyFor(const core::Addressee&) override { return key; }
    std::span<const core::Key> secrets() override { return {&secret, 1}; }
    bool wants_encryption() const override { return false; }
    bool IsFresh(std::uint64_t) override { return true; }

    core::Key key{std::byte{0xa1}};
    core::Key secret{std::byte{0xb2}};
  } acceptor;
  const Buffer knock = FromHex(
      "1100000000000000 0000000000000000 000102030405060708090a0b0c0d0e0f 01 01"
      "3aa42893783b74edfad573c53f53d0607dc43c359595fdd2b25224922aad75eb"
      "cbd4438dc6863f7ab9edfcd7ed2daf2eac5f2d21b450abf2f957267fc18cfbb6");
  Buffer frame = FromHex(
      "01 54574c 0200 0000"
      "0000000000000000 0000000000000000 0000000000000000 0000000000000000 0180 6200");
  frame.insert(frame.end(), knock.begin(), knock.end());
  EXPECT_TRUE(SameBytes(core::Hello{.type = FrameType::kHello, .knock = knock}.EncodePayload(),
                        Bytes(frame).subspan(8)));
  const auto answer = core::AnswerKnock(knock, frame, acceptor, /*can_encrypt=*/true);
  ASSERT_TRUE(std::holds_alternative<core::Challenge>(answer));
  EXPECT_TRUE(std::get<core::Challenge>(answer).agreement.encrypts);

  const core::Agreement agreement =
      core::CheckChallenge(
          FromHex("25 54574c 0200 0000"),
          FromHex("101112131415161718191a1b1c1d1e1f 00 01"
                  "b9aa61dc8a6ca85c5c916ba85500e3089d6a718847298ed18f08c911de1be439"),
          frame, {{WorkerId{0x11}}, acceptor.key, {acceptor.secret}, true}, /*can_encrypt=*/true)
          .value_or(core::Agreement());
  EXPECT_TRUE(
      SameBytes(agreement.lane_key,
                FromHex("6a8b12bbcd2f657cd3f4ae5eb5fa5bbb8e614907b8583b4656091f3f8f10757b")));
}

TEST(Golden, References) {
  const std::string hex =
      "0100000000000000 0200000000000000 0300000000000000 0400000000000000 0500000000000000"
      "06000000 07000000 a1" +
      std::string(std::size_t{2} * 63, '0');
  ExpectGolden(
      core::IpcReference{{1, 2, 3, 4, {std::byte{0xa1}}}, 5, {6, 7}}, hex.c_str(),
      [](const core::IpcReference& reference) { return reference.Encode(); },
      [](Bytes bytes) {
        return core::IpcReference::Decode(bytes.first<core::IpcReference::kBytes>());
      });
}

TEST(Golden, Session) {
  ExpectGoldenHello({.type = FrameType::kHello,
                     .worker = WorkerId{0x11},
                     .path = 5,
                     .port = 2,
                     .share = core::Key{std::byte{0xa1}}},
                    "01 54574c 0200 0000"
                    "0000000000000000 1100000000000000 0000000000000000 0000000000000000"
                    "0a00 2000 a100000000000000 0000000000000000 0000000000000000 0000000000000000"
                    "0b80 0800 0500000000000000"
                    "0c80 0100 02");
  const auto decode = [](Bytes header) { return core::SessionFrame::Decode({header, {}, 0}); };
  using enum core::SessionFrame::Type;
  ExpectGolden(core::SessionFrame{kAck, 7, 9}, "40 0700000000000000 0900000000000000",
               kEncodeHeader, decode);
  ExpectGolden(core::SessionFrame{kSequence, 7}, "41 0700000000000000 0000000000000000",
               kEncodeHeader, decode);
}

TEST(Golden, Messages) {
  using core::MessageHeader;
  ExpectGolden(MessageHeader{.immediate = 7, .tag = 0x1122}, "04 00 0000 07000000 2211000000000000",
               kEncodeHeader, [](Bytes header) { return MessageHeader::Decode(header, 5); });
  ExpectGolden(MessageHeader{MessageHeader::kActive, 7, 9, 0, 3, 2, 5},
               "04 01 0000 07000000 0900000000000000 02000000 05000000", kEncodeHeader,
               [](Bytes header) { return MessageHeader::Decode(header, 24); });
  constexpr std::uint8_t kFlags = MessageHeader::kActive | MessageHeader::kSynchronous |
                                  MessageHeader::kReadyToSend | MessageHeader::kHoldingSuffices;
  ExpectGolden(
      MessageHeader{kFlags, 7, 9, 3, 0x100000, 2, 5},
      "04 0f 0000 07000000 0900000000000000 0300000000000000 0000100000000000 02000000 05000000",
      kEncodeHeader, [](Bytes header) { return MessageHeader::Decode(header, 21); });
  ExpectGolden(
      MessageHeader{MessageHeader::kReadyToSend | MessageHeader::kOutOfTurn, 7, 9, 3, 1, 0, 0, 6},
      "04 14 0000 07000000 0900000000000000 0300000000000000 0100000000000000 00000000 00000000"
      "06000000",
      kEncodeHeader, [](Bytes header) { return MessageHeader::Decode(header, 0); });
  EXPECT_EQ(
      std::tuple(MessageHeader::kActive, MessageHeader::kSynchronous, MessageHeader::kReadyToSend),
      std::tuple(1, 2, 4));
  EXPECT_EQ(std::tuple(core::CreditCost(0), core::CreditCost(1), core::CreditCost(65),
                       core::CreditCost(kMiB + 1)),
            std::tuple(256, 256 + 64, 256 + 128, 256 + (2 * kMiB)));
}

TEST(Golden, ControlFrames) {
  using enum FrameType;
  int number = 0;
  for (const FrameType type :
       {kHello,         kWelcome,      kRefusal,      kMessage,       kChunk,          kWithdraw,
        kFlush,         kClearToSend,  kDecline,      kReceived,      kFlushed,        kCreditGrant,
        kCreditRequest, kCreditReturn, kCreditDenied, kEnd,           kEndAck,         kFin,
        kAbort,         kReadWindow,   kReadDone,     kAccessRequest, kAccessResponse, kPause,
        kPaused,        kQuery,        kHandler,      kPermit,        kRecall,         kForget,
        kNoMatch,       kInTurn,       kForgotten,    kContacts,      kRetire,         kRetired,
        kChallenge,     kReference}) {
    EXPECT_EQ(static_cast<int>(type), ++number);
  }
  ExpectGolden(
      core::Control{kDecline, static_cast<std::uint32_t>(core::DeclineReason::kTruncated), 3, 4},
      "09 000000 02000000 0300000000000000 0400000000000000", kEncodeHeader, core::Control::Decode);
  ExpectGolden(core::ReadWindow{.id = 1, .offset = 2, .size = 0x30000, .key = {4, 5}},
               "14 000000 00000300 0100000000000000 0200000000000000 0400000000000000 05000000",
               kEncodeHeader, core::ReadWindow::Decode);
  ExpectGolden(
      core::AccessRequest{{.kind = core::Work::Kind::kAtomic,
                           .op = core::AtomicKind::kCompareSwap,
                           .region = {0xa1, 0xa2},
                           .offset = 16,
                           .size = 8,
                           .operand = 3,
                           .expected = 4}},
      "16 02 02 00 08000000 a100000000000000 a200000000000000 1000000000000000 0300000000000000 "
      "0400000000000000",
      kEncodeHeader, [](Bytes header) { return core::AccessRequest::Decode(header, 0); });
}

TEST(Golden, FramesOnAStream) {
  const std::string padded = "02 001000 aabb" + std::string(std::size_t{2} * 58, '0');
  for (const auto& [payload_size, hex] :
       {std::pair{4095U, "02 ff0f00 aabb"}, {4096U, padded.c_str()}}) {
    std::array<std::byte, stream::kMaxPreamble> room{};
    const auto [header, payload] =
        stream::LayOutFrame(room.data(), stream::MakePrefix(2, payload_size));
    std::ranges::copy(FromHex("aabb"), header);
    EXPECT_TRUE(SameBytes({room.data(), payload}, FromHex(hex)));
  }
}

TEST(Golden, AddressesAndKeys) {
  const core::WorkerAddress address{
      {WorkerId{0x11}, {0xa1, 0xa2}}, core::HostId{0x33}, {TcpContact()}};
  const char* const address_text =
      "towline:"
      "011100000000000000a100000000000000a20000000000000033000000000000"
      "00010106581bc00002010000000000000000000000000000000000009f737434";
  EXPECT_EQ(Must(Address::FromBytes(address.Encode())).ToString(), address_text);
  EXPECT_EQ(Must(core::WorkerAddress::Decode(Encoded(Must(Address::Parse(address_text))))).Encode(),
            address.Encode());

  const core::RegionKey key{.worker = WorkerId{0x11},
                            .token = {0xa1, 0xa2},
                            .size = 0x1000,
                            .rights = {.get = true, .atomic = true},
                            .atomics_by = AtomicsBy::kNic,
                            .transport = core::TransportId::kRc,
                            .device = {.address = 0x2000, .key = 0x99},
                            .shared_at = 0x3000};
  const char* const key_text =
      "towline-key:"
      "010d02009900000000200000000000001100000000000000a100000000000000"
      "a2000000000000000010000000000000003000000000000000000000728b850d";
  EXPECT_EQ(Must(RemoteKey::FromBytes(key.Encode())).ToString(), key_text);
  EXPECT_EQ(core::RegionKey::Decode(Encoded(Must(RemoteKey::Parse(key_text)))).Encode(),
            key.Encode());
}

TEST(Golden, RdmaPackets) {
  ExpectGoldenTerms(ib::Terms{IBV_MTU_1024, 16, DcBackEnd::kRc, 0x10000, 1, 2, 3, 4},
                    "03 10 02 00000100 01000000 02000000 03000000 0400000000000000");
  ExpectGoldenTerms(ib::AttachRequest{1, 2, 3}, "0100000000000000 02000000 03000000");

  ExpectGolden(ud::Header{ud::PacketType::kAck, ud::Header::kAckNow, 64, 1, 2, 3, 4, 5, 6, 7},
               "01 01 4000 01000000 0200000000000000 0300000000000000 04000000 05000000 "
               "0600000000000000 07000000",
               kEncodeFixed, [](Bytes bytes) {
                 ud::Header header;
                 return ud::Header::Parse(bytes, header) ? std::optional(header) : std::nullopt;
               });

  ExpectGolden(dc::PacketHeader{1, ib::kFirstPacket, 2}, "0100000000000000 e0ffffff 02000000",
               kEncodeFixed, [](Bytes bytes) { return dc::PacketHeader::Decode(bytes.data()); });
  ExpectGolden(dc::CreditUpdate{1, 2, 3, dc::CreditUpdate::Kind::kGrant, 4},
               "0100000000000000 02000000 03000000 02 04", kEncodeFixed, dc::CreditUpdate::Decode);
}

TEST(Golden, SharedMemory) {
  using shm::Segment;
  EXPECT_EQ(std::tuple(offsetof(Segment, wake_for_room), offsetof(Segment, cells_read),
                       offsetof(Segment, data_read), offsetof(Segment, cells),
                       offsetof(Segment, data), sizeof(Segment)),
            std::tuple(4, 128, 132, 256, 20480, 20480 + (2 * kMiB)));
  EXPECT_EQ(std::tuple(offsetof(shm::Cell, prefix), offsetof(shm::Cell, bytes), shm::LapOf(255),
                       shm::LapOf(256)),
            std::tuple(4, 8, 1, 2));
}

}  // namespace
}  // namespace towline::test
