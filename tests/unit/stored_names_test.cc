// What release 1.0 printed on a host with soft-RoCE. Every later release must read it, whole.
#include "core/endpoint/address_format.h"
#include "core/endpoint/key_format.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

constexpr WorkerId kOldWorker{0xa1c267e09c2487a3};

TEST(StoredNames, AnAddressKeepsEveryContact) {
  const char* const text =
      "towline:"
      "01a387249ce067c2a13ca5de8414432606cf98cc36da505b168bbc55693a2f0c6f07031802000000"
      "000000000000000000ffffc00002011300000fa98510dc882296411d866e8d2ed375135194c90218"
      "02000000000000000000000000ffffc0000201110000eccc8106b19e7f0000018112938400000000"
      "00000000000000000000000101063d9fc0000202010665a8c0000201ab5e5ace";
  const char* const compact =
      "towline:"
      "01a387249ce067c2a13ca5de8414432606cf98cc36da505b168bbc55693a2f0c6f01031802000000"
      "000000000000000000ffffc00002011300000fa9ff8d4f34";
  for (const auto& [stored, contacts] : {std::pair(text, 7U), std::pair(compact, 1U)}) {
    const Address address = Must(Address::Parse(stored));
    EXPECT_EQ(address.worker(), kOldWorker);
    EXPECT_EQ(address.ToString(), stored);
    const core::WorkerAddress contents = Must(core::WorkerAddress::Decode(address.bytes()));
    EXPECT_EQ(contents.contacts.size(), contacts);
    EXPECT_TRUE(SameBytes(contents.Encode(), address.bytes()));
  }
}

TEST(StoredNames, AKeyKeepsItsSizeAndRights) {
  const char* const read_only =
      "towline-key:"
      "010102003a0a0000e0406519d18b7e16a387249ce067c2a1dad9383ae68b5ec58eb36e4861aa2e42"
      "00200000000000000000000000000000000000003acc8ea9";
  const char* const allocated =
      "towline-key:"
      "01070200d80b000000b058a26467490aa387249ce067c2a1cbf14935847fd1305e36151158ab833f"
      "00001000000000000010000000000000000000003b0d4b45";
  for (const auto& [stored, size, may_put] :
       {std::tuple(read_only, 8 * kKiB, false), std::tuple(allocated, kMiB, true)}) {
    const RemoteKey key = Must(RemoteKey::Parse(stored));
    EXPECT_EQ(std::tuple(key.worker(), key.size(), key.ToString()),
              std::tuple(kOldWorker, size, stored));
    const core::RegionKey contents = core::RegionKey::Decode(key.bytes());
    EXPECT_EQ(contents.rights.put, may_put);
    EXPECT_TRUE(SameBytes(contents.Encode(), key.bytes()));
  }
}

}  // namespace
}  // namespace towline::test
