// Worker addresses and remote keys, as bytes and as text, and then in use.
#include "core/base/text.h"
#include "core/base/wire.h"
#include "fuzz/bed.h"
#include "fuzz/targets.h"

namespace towline::test {
namespace {

// With its checksum mended, or nothing would get past that.
Buffer Forge(Choices& choices, Bytes valid) {
  Buffer forged = choices.Damage({valid.begin(), valid.end() - 4});
  const auto checksum = static_cast<std::uint32_t>(core::Digest(forged));
  forged.resize(forged.size() + 4);
  core::Store(&forged[forged.size() - 4], checksum);
  return forged;
}

void UseText(std::string_view text) {
  if (const auto address = Address::Parse(text); address.ok()) {
    EXPECT_EQ(Must(Address::Parse(address->ToString())), *address);
  }
  if (const auto key = RemoteKey::Parse(text); key.ok()) {
    EXPECT_EQ(Must(RemoteKey::Parse(key->ToString())), *key);
  }
  if (const auto size = ParseSize(text); size.ok()) {
    EXPECT_EQ(Must(ParseSize(FormatSize(*size))), *size);
  }
  if (const auto time = ParseDuration(text); time.ok()) {
    EXPECT_EQ(Must(ParseDuration(FormatDuration(*time))), *time);
  }
}

void UseAddress(FuzzBed& bed, Worker& user, Worker& owner, Choices& choices) {
  const Result<Address> address =
      Address::FromBytes(Forge(choices, Encoded(Must(owner.Advertise()))));
  if (!address.ok()) return;
  EXPECT_EQ(Must(Address::Parse(address->ToString())), *address);
  EXPECT_EQ(Encoded(address->Compact()).size(), Address::kCompactBytes);
  Endpoint endpoint = *user.Connect(*address);
  const Request up = endpoint.Flush();
  bed.RunFor(10s, [&up] { return up.done(); });
  EXPECT_TRUE(up.done());
}

// Whatever a key claims, it opens no more than its region allows.
void UseKey(FuzzBed& bed, Worker& user, Worker& owner, Choices& choices) {
  const bool writable = choices.Flag();
  const std::uint64_t offset = choices.Number();
  Buffer memory(64);
  const Region region =
      Must(owner.Register(memory, {.rights = {.get = true, .put = writable, .atomic = writable}}));
  const Result<RemoteKey> key = RemoteKey::FromBytes(Forge(choices, Encoded(region.key())));
  if (!key.ok()) return;
  Endpoint endpoint = Must(user.Connect(Must(owner.Advertise())));
  Buffer buffer(16);
  const std::array requests{endpoint.Put(*key, offset, BytesOf("something")),
                            endpoint.Get(*key, offset, buffer),
                            endpoint.Atomic64(*key, offset, AtomicOp::kAdd, 1)};
  const auto done = [&requests] { return std::ranges::all_of(requests, &Request::done); };
  bed.RunFor(10s, done);
  EXPECT_TRUE(done());
  if (!writable) EXPECT_TRUE(SameBytes(memory, Buffer(64)));
}

}  // namespace

void FuzzNames(Bytes bytes) {
  Choices choices(bytes);
  const auto use = choices.OneOf<decltype(&UseKey)>({nullptr, UseAddress, UseKey});
  if (use == nullptr) return UseText(TextOf(choices.rest()));
  FuzzBed bed(choices.OneOf({"memory", "rc_model", "ud_model", "dc_mlx5_model"}));
  Worker& user = bed.Add();
  use(bed, user, bed.Add(), choices);
  bed.ExpectNothingLeft();
}

}  // namespace towline::test
