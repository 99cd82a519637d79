#include "core/endpoint/key_format.h"

#include "support/testbed.h"

namespace towline::test {
namespace {

constexpr core::RegionKey kSampleKey{.worker = WorkerId{7},
                                     .token = {11, 12},
                                     .size = std::uint64_t{5} << 32,
                                     .rights = {.get = true, .atomic = true},
                                     .atomics_by = AtomicsBy::kNic,
                                     .transport = core::TransportId::kRc,
                                     .device = {.address = 1 << 20, .key = 99}};

TEST(KeyFormat, ItReadsBackFromBytesAndFromSloppyText) {
  const RemoteKey key = Must(RemoteKey::FromBytes(kSampleKey.Encode()));
  EXPECT_EQ(core::RegionKey::Decode(key.bytes()).Encode(), kSampleKey.Encode());
  EXPECT_EQ(key.size(), kSampleKey.size);
  std::string text = key.ToString();
  std::ranges::transform(text, text.begin(), toupper);
  EXPECT_EQ(Must(RemoteKey::Parse(text.insert(30, "\r\n  "))), key);
}

TEST(KeyFormat, EachTruncationAndEachFlippedBitIsRefused) {
  const core::RegionKey::Encoded good = kSampleKey.Encode();
  for (std::size_t i = 0; i < good.size(); ++i) {
    EXPECT_FAILS(RemoteKey::FromBytes(Bytes(good).first(i)), Code::kInvalidArgument);
    for (int bit = 0; bit < 8; ++bit) {
      core::RegionKey::Encoded bad = good;
      bad[i] ^= std::byte{1} << bit;
      EXPECT_FAILS(RemoteKey::FromBytes(bad), Code::kInvalidArgument);
    }
  }
  EXPECT_FAILS(RemoteKey::FromBytes(Encoded(RemoteKey())), Code::kInvalidArgument);
  EXPECT_CONTAINS(RemoteKey::Parse("towline:00").status().message(), "towline-key:");
}

}  // namespace
}  // namespace towline::test
