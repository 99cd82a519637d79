// FI_MULTI_RECV, by fi_msg(3).
#include <ranges>

#include "provider/fabric_test.h"

namespace towline::test {
namespace {

class MultiReceive : public FabricTest {
 protected:
  MultiReceive() : FabricTest(Hints(kAllCaps)) {}

  void Post(MutableBytes buffer, fi_addr_t from = FI_ADDR_UNSPEC) {
    const iovec piece{buffer.data(), buffer.size()};
    const fi_msg message{&piece, nullptr, 1, from, buffer.data(), 0};
    RequireZero(fi_recvmsg(b, &message, FI_MULTI_RECV | FI_COMPLETION));
  }
  void Inject(std::size_t size) {
    const Buffer data = Pattern(size, size);
    RequireZero(Insist([&] { return fi_inject(a, data.data(), size, bob.address); }));
  }
  void ExpectNext(Buffer& buffer, std::size_t at, std::size_t size, std::uint64_t flags = 0) {
    const fi_cq_err_entry got = Next(bob);
    EXPECT_EQ(std::tie(got.err, got.op_context, got.buf, got.len, got.flags),
              std::tuple(0, buffer.data(), &buffer[at], size, FI_RECV | FI_MSG | flags));
    EXPECT_TRUE(SameBytes({&buffer[at], size}, Pattern(size, size)));
  }
};
TOWLINE_RUN_ON(Named("tcp", "shm"), MultiReceive);

TEST_P(MultiReceive, ABufferTakesMessagesUntilTooLittleIsLeft) {
  const std::size_t minimum = 300;
  RequireZero(fi_setopt(&b->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, sizeof minimum));
  Buffer buffer(1000);
  Buffer behind(1000);
  Inject(400);
  Post(buffer);
  RequireZero(fi_recv(b, behind.data(), behind.size(), nullptr, FI_ADDR_UNSPEC, behind.data()));
  for (const std::size_t size : {300U, 1U, 2U}) Inject(size);
  ExpectNext(buffer, 0, 400);
  ExpectNext(buffer, 400, 300);
  ExpectNext(buffer, 700, 1, FI_MULTI_RECV);
  const fi_cq_err_entry plain = Next(bob);
  EXPECT_EQ(std::tie(plain.op_context, plain.len), std::tuple(behind.data(), 2));
}

TEST_P(MultiReceive, AMessageThatDoesNotFitTheRestGoesWholeToTheNextBuffer) {
  std::array buffers{Buffer(1000), Buffer(1000)};
  for (Buffer& buffer : buffers) Post(buffer);
  Inject(600);
  ExpectNext(buffers[0], 0, 600);
  Inject(500);
  const fi_cq_err_entry released = Next(bob);
  EXPECT_EQ(std::tie(released.err, released.op_context, released.len, released.flags),
            std::tuple(0, buffers[0].data(), 0, FI_MULTI_RECV));
  ExpectNext(buffers[1], 0, 500);
  RequireZero(fi_cancel(&b->fid, buffers[1].data()));
  EXPECT_EQ(Next(bob).err, FI_ECANCELED);
}

TEST_P(MultiReceive, ABufferIsReleasedOnlyAfterAllHaveLanded) {
  const Buffer large = Pattern(8 * kMiB);
  Buffer buffer(large.size() + 100);
  Post(buffer);
  RequireZero(fi_send(a, large.data(), large.size(), nullptr, bob.address, nullptr));
  Inject(100);
  EXPECT_EQ(Next(bob).flags & FI_MULTI_RECV, 0);
  EXPECT_EQ(Next(bob).flags & FI_MULTI_RECV, FI_MULTI_RECV);
  EXPECT_TRUE(SameBytes(Bytes(buffer).first(large.size()), large));
  EXPECT_TRUE(SameBytes(Bytes(buffer).last(100), Pattern(100, 100)));
  EXPECT_EQ(Next(alice).err, 0);
}

TEST_P(MultiReceive, AnyOfManyCanBeCancelled) {
  std::vector buffers(20'000, Buffer(100));
  for (Buffer& buffer : buffers) Post(buffer);
  for (Buffer& buffer : std::views::reverse(buffers)) {
    RequireZero(fi_cancel(&b->fid, buffer.data()));
    const fi_cq_err_entry entry = Next(bob);
    ASSERT_EQ(std::tie(entry.err, entry.op_context), std::tuple(FI_ECANCELED, buffer.data()));
  }
}

TEST_P(MultiReceive, ADirectedOneTakesOnlyItsPeersAndEndsWithIt) {
  std::array buffers{Buffer(1000), Buffer(1000)};
  Post(buffers[0], bob.address);
  Post(buffers[1], alice.address);
  Inject(10);
  ExpectNext(buffers[1], 0, 10);
  alice.endpoint.reset();
  const fi_cq_err_entry ended = Next(bob);
  EXPECT_EQ(std::tie(ended.err, ended.op_context), std::tuple(FI_ESHUTDOWN, buffers[1].data()));
  bob.endpoint.reset();
}

}  // namespace
}  // namespace towline::test
