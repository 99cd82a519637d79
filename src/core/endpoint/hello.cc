#include "core/endpoint/hello.h"

#include <algorithm>

#include "core/base/format.h"
#include "core/base/wire.h"

namespace towline::core {
namespace {

constexpr std::uint8_t kMagicFirst = 'T';
constexpr std::uint16_t kMagicRest = 'W' | ('L' << 8);

// A reader skips the fields that it does not know, unless this bit is set in their number.
constexpr std::uint16_t kRequired = 0x8000;
enum class Field : std::uint16_t {
  kKnock = kRequired | 1,
  kData = 2,
  kRefusal = 3,
  kTransports = 4,
  kContacts = 5,
  kHost = 6,
  kDivertible = 7,
  kAnswered = 8,
  kReferral = 9,
  kShare = 10,
  kPath = kRequired | 11,
  kPort = kRequired | 12,
  kMoves = 13,
};

constexpr std::uint8_t kHostOnly = 0x80;  // In a contact's first byte, beside its transport.

void PutField(WireWriter& out, Field field, Bytes value) {
  out.Put(field);
  out.Put(static_cast<std::uint16_t>(value.size()));
  out.PutBytes(value);
}

template <WireScalar... Values>
void PutScalars(WireWriter& out, Field field, Values... values) {
  std::array<std::byte, (sizeof(Values) + ...)> bytes;
  StoreAll(bytes.data(), values...);
  PutField(out, field, bytes);
}

bool DecodeField(Field field, WireReader value, Hello& hello) {
  switch (field) {
    case Field::kKnock:
      hello.knock.assign(value.rest().begin(), value.rest().end());
      return !hello.knock.empty();
    case Field::kData:
      hello.data.assign(value.rest().begin(), value.rest().end());
      return hello.data.size() <= kMaxPrivateDataBytes;
    case Field::kRefusal: hello.refusal = value.Get<Refusal>(); return value.ok();
    case Field::kTransports:
      while (!value.rest().empty()) hello.transports.push_back(value.Get<TransportId>());
      return true;
    case Field::kContacts: hello.contacts = GetContacts(value); return !hello.contacts.empty();
    case Field::kHost: hello.host = value.Get<HostId>(); return value.ok();
    case Field::kAnswered: hello.answered = value.Get<std::uint64_t>(); return value.ok();
    case Field::kReferral:
      hello.referral = Referral{{value.Get<std::uint64_t>(), value.Get<std::uint64_t>()}};
      return value.ok();
    case Field::kShare:
      if (value.rest().size() != sizeof(Key)) return false;
      std::ranges::copy(value.rest(), hello.share.emplace().begin());
      return true;
    case Field::kPath: hello.path = value.Get<std::uint64_t>(); return value.ok();
    case Field::kPort:
      hello.port = value.Get<std::uint8_t>();
      return value.ok() && hello.port < kMaxPorts;
    case Field::kMoves: hello.moves = value.Get<std::uint8_t>(); return value.ok();
    case Field::kDivertible: hello.divertible = true; return true;
  }
  return (static_cast<std::uint16_t>(field) & kRequired) == 0;
}

}  // namespace

Key Ticket::key() const {
  Key key{};
  StoreAll(key.data(), token[0], token[1]);
  return key;
}

std::string FormatWorkerId(WorkerId id) {
  return Formatted("%016x", static_cast<std::uint64_t>(id));
}

void PutContacts(WireWriter& out, std::span<const Contact> contacts) {
  out.Put(static_cast<std::uint8_t>(contacts.size()));
  for (const Contact& contact : contacts) {
    out.Put<std::uint8_t>(static_cast<std::uint8_t>(contact.transport) |
                          (contact.host_only ? kHostOnly : 0));
    out.Put(static_cast<std::uint8_t>(contact.bytes.size()));
    out.PutBytes(contact.bytes);
  }
}

std::vector<Contact> GetContacts(WireReader& in) {
  const std::size_t count = in.Get<std::uint8_t>();
  if (count > kMaxContacts) return {};
  std::vector<Contact> contacts(count);
  for (Contact& contact : contacts) {
    const auto kind = in.Get<std::uint8_t>();
    const Bytes bytes = in.GetBytes(in.Get<std::uint8_t>());
    if (!in.ok() || bytes.size() > Contact::kMaxBytes) return {};
    contact = {.transport = static_cast<TransportId>(kind & ~kHostOnly),
               .host_only = (kind & kHostOnly) != 0,
               .bytes = {bytes.begin(), bytes.end()}};
  }
  return contacts;
}

void Hello::EncodeTo(std::byte* to) const {
  StoreAll(to, type, kMagicFirst, kMagicRest, version.major, version.minor);
}

std::vector<std::byte> Hello::EncodePayload() const {
  WireWriter out;
  out.Put(features);
  out.Put(worker);
  out.Put(incarnation);
  out.Put(credit);
  if (!knock.empty()) PutField(out, Field::kKnock, knock);
  if (host != HostId{}) PutScalars(out, Field::kHost, host);
  if (divertible) PutField(out, Field::kDivertible, {});
  if (answered != 0) PutScalars(out, Field::kAnswered, answered);
  if (referral) {
    PutScalars(out, Field::kReferral, referral->token[0], referral->token[1]);
  }
  if (share) PutField(out, Field::kShare, *share);
  if (path != 0) PutScalars(out, Field::kPath, path);
  if (port != 0) PutScalars(out, Field::kPort, port);
  if (moves != 0) PutScalars(out, Field::kMoves, moves);
  if (!data.empty()) PutField(out, Field::kData, data);
  if (type == FrameType::kRefusal) PutScalars(out, Field::kRefusal, refusal);
  if (!transports.empty()) PutField(out, Field::kTransports, std::as_bytes(std::span(transports)));
  if (!contacts.empty()) {
    WireWriter list;
    PutContacts(list, contacts);
    PutField(out, Field::kContacts, list.bytes());
  }
  return std::move(out).Finish();
}

std::optional<Hello> Hello::DecodeHeader(Bytes header) {
  WireReader in(header);
  Hello hello{.type = in.Get<FrameType>()};
  const bool magic = in.Get<std::uint8_t>() == kMagicFirst && in.Get<std::uint16_t>() == kMagicRest;
  hello.version = {in.Get<std::uint16_t>(), in.Get<std::uint16_t>()};
  const bool handshake = (hello.type >= FrameType::kHello && hello.type <= FrameType::kRefusal) ||
                         hello.type == FrameType::kChallenge;
  return in.ok() && magic && handshake ? std::optional(hello) : std::nullopt;
}

bool Hello::DecodePayload(Bytes payload) {
  WireReader in(payload);
  features = in.Get<std::uint64_t>();
  worker = in.Get<WorkerId>();
  incarnation = in.Get<std::uint64_t>();
  credit = in.Get<std::uint64_t>();
  while (!in.rest().empty()) {
    const auto field = in.Get<Field>();
    const Bytes value = in.GetBytes(in.Get<std::uint16_t>());
    if (!DecodeField(field, WireReader(value), *this)) return false;
  }
  return in.ok() && (type == FrameType::kRefusal || !knock.empty() || worker != WorkerId::kNone);
}

}  // namespace towline::core
