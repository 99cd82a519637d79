// What fi_close of an endpoint waits for, and what goes on meanwhile.
#include <atomic>
#include <thread>

#include "provider/fabric_test.h"

namespace towline::test {
namespace {

class FabricClose : public FabricTest {
 protected:
  Side MakeImpatientSide() {
    const FabricSetting timeout("TOWLINE_CLOSE_TIMEOUT", "50ms");
    return MakeSide();
  }
  // A close that waits for `far` in vain says so.
  static std::string ComplaintsOnClosing(Side& side) {
    testing::internal::CaptureStderr();
    side.endpoint.reset();
    return testing::internal::GetCapturedStderr();
  }

  // It is in another domain, so no close makes progress for it.
  Owned<fid_domain> far_domain = Open<fid_domain>(fi_domain, fabric.get(), info.get());
  Owned<fid_av> far_addresses = Open<fid_av>(fi_av_open, far_domain.get(), &table);
  Side far = MakeSideIn(far_domain.get(), far_addresses.get());
};
TOWLINE_RUN_ON(Named("tcp", "shm"), FabricClose);

TEST_P(FabricClose, DoesNotWaitAfterOnlyReceiving) {
  Side near = MakeImpatientSide();
  fi_addr_t address = FI_ADDR_NOTAVAIL;
  ASSERT_EQ(fi_av_insert(far_addresses.get(), near.name.data(), 1, &address, 0, nullptr), 1);
  RequireZero(Call(fi_trecvmsg, near, far.address, {}, 1, 0));
  RequireZero(Call(fi_tsendmsg, far, address, {}, 1, FI_MATCH_COMPLETE));
  EXPECT_EQ(NextBeside(near, far).err, 0);
  EXPECT_EQ(ComplaintsOnClosing(near), "");
  EXPECT_EQ(Next(far).err, 0) << "the sender still learns that its message was delivered";
}

TEST_P(FabricClose, DoesNotWaitForWhatIsConfirmedOrDropped) {
  Side near = MakeImpatientSide();
  Buffer data = Pattern(kRendezvousSize);
  RequireZero(Call(fi_tsendmsg, near, far.address, {data.data(), 8}, 1, FI_TRANSMIT_COMPLETE));
  EXPECT_EQ(NextBeside(near, far).err, 0);
  RequireZero(Call(fi_tsendmsg, near, far.address, data, 2, 0));
  EXPECT_EQ(ComplaintsOnClosing(near), "");
  fi_cq_read(far.queue.get(), nullptr, 0);
  RequireZero(Call(fi_trecvmsg, far, FI_ADDR_UNSPEC, data, 1, 0));
  EXPECT_EQ(Next(far).len, 8);
}

TEST_P(FabricClose, DoesNotWaitForAWriteThatItDrops) {
  info = Offer(Hints(kAllCaps));
  Side near = MakeImpatientSide();
  RequireZero(Call(fi_tsendmsg, near, far.address, {}, 1, FI_TRANSMIT_COMPLETE));
  EXPECT_EQ(NextBeside(near, far).err, 0);
  RequireZero(fi_write(near.endpoint.get(), "12345678", 8, nullptr, far.address, 0, 1, nullptr));
  EXPECT_TRUE(Quiet(near));
  EXPECT_EQ(ComplaintsOnClosing(near), "");
}

TEST_P(FabricClose, DoesNotWaitForAConnection) {
  Side near = MakeImpatientSide();
  RequireZero(Call(fi_trecvmsg, near, far.address, {}, 1, 0));
  RequireZero(Call(fi_tsendmsg, near, far.address, {}, 1, 0));
  EXPECT_EQ(ComplaintsOnClosing(near), "");
}

TEST_P(FabricClose, SaysWhenACompletedSendIsLeftUnconfirmed) {
  Side near = MakeImpatientSide();
  RequireZero(Call(fi_tsendmsg, near, far.address, {}, 1, FI_TRANSMIT_COMPLETE));
  EXPECT_EQ(NextBeside(near, far).err, 0);
  RequireZero(fi_tinject(near.endpoint.get(), nullptr, 0, far.address, 2));
  EXPECT_CONTAINS(ComplaintsOnClosing(near), "op=close");
}

TEST_P(FabricClose, HoldsUpNoOtherEndpointOfItsDomain) {
  const FabricSetting timeout("TOWLINE_CLOSE_TIMEOUT", "300s");
  Side near = MakeSide();
  for (const Side* peer : {&far, &bob}) {
    RequireZero(Call(fi_tsendmsg, near, peer->address, {}, 1, FI_TRANSMIT_COMPLETE));
    EXPECT_EQ(NextBeside(near, *peer).err, 0);
  }
  RequireZero(fi_tinject(near.endpoint.get(), "last", 4, far.address, 2));
  RequireZero(Call(fi_trecvmsg, bob, near.address, {}, 2, 0));
  std::atomic<bool> closed = false;
  const std::jthread closer([&] {
    near.endpoint.reset();
    closed = true;
  });

  EXPECT_EQ(Next(bob).err, FI_ESHUTDOWN) << "the close has begun";
  for (int round = 0; round < 100; ++round) {
    RequireZero(Call(fi_trecvmsg, bob, alice.address, {}, 3, 0));
    RequireZero(Insist([&] { return fi_tinject(a, nullptr, 0, bob.address, 3); }));
    EXPECT_EQ(Next(bob).err, 0);
  }
  EXPECT_FALSE(closed);

  while (!closed) fi_cq_read(far.queue.get(), nullptr, 0);
  Buffer buffer(4);
  RequireZero(Call(fi_trecvmsg, far, FI_ADDR_UNSPEC, buffer, 2, 0));
  EXPECT_EQ(Next(far).len, 4);
}

}  // namespace
}  // namespace towline::test
