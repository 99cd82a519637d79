#include "core/endpoint/address_format.h"

#include "absl/strings/ascii.h"
#include "support/buffers.h"
#include "support/checks.h"

namespace towline::test {
namespace {

Address MakeAddress() {
  const core::WorkerAddress contents{
      .ticket = {WorkerId{0x1122}, {3, 4}},
      .host = core::HostId{5},
      .contacts = {{core::TransportId::kTcp, true, Pattern(6)},
                   {core::TransportId::kTcp, false, Pattern(core::Contact::kMaxBytes)},
                   {core::TransportId::kTcp, false, Pattern(18)}}};
  return Must(Address::FromBytes(contents.Encode()));
}

TEST(AddressFormat, TheTextFormIgnoresCaseAndWhiteSpace) {
  const Address address = MakeAddress();
  std::string typed = " " + absl::AsciiStrToUpper(address.ToString()) + "\r\n";
  typed.insert(40, "\n  ");
  EXPECT_TRUE(Must(Address::Parse(typed)) == address);
  EXPECT_EQ(address.worker(), WorkerId{0x1122});
}

TEST(AddressFormat, TheCompactFormKeepsTheFirstContactThatOtherHostsCanUse) {
  const Address compact = MakeAddress().Compact();
  EXPECT_EQ(compact.bytes().size(), Address::kCompactBytes);
  const auto contacts = Must(core::WorkerAddress::Decode(compact.bytes())).contacts;
  ASSERT_EQ(contacts.size(), 1);
  EXPECT_TRUE(SameBytes(contacts[0].bytes, Pattern(core::Contact::kMaxBytes)));
}

TEST(AddressFormat, EachTruncationAndEachFlippedBitIsRefused) {
  const Address address = MakeAddress();
  const std::string text = address.ToString();
  for (std::size_t size = 0; size < text.size(); ++size) {
    EXPECT_FAILS(Address::Parse(text.substr(0, size)), Code::kInvalidArgument) << size;
  }
  for (std::size_t bit = 0; bit < 8 * address.bytes().size(); ++bit) {
    Buffer damaged(address.bytes().begin(), address.bytes().end());
    damaged[bit / 8] ^= std::byte{1} << (bit % 8);
    EXPECT_FAILS(Address::FromBytes(damaged), Code::kInvalidArgument) << bit;
  }
}

}  // namespace
}  // namespace towline::test
