// Reads and writes through the provider, by fi_rma(3) and fi_mr(3).
#include <ranges>

#include "provider/fabric_test.h"

namespace towline::test {
namespace {

constexpr std::uint64_t kRegionKey = 0xfeed'0000'0000'0001;

class Rma : public FabricTest {
 protected:
  explicit Rma(const Info& hints = Hints(kAllCaps)) : FabricTest(hints) {}

  ssize_t Write(Bytes data, std::uint64_t at, std::uint64_t key = kRegionKey) {
    return fi_write(a, data.data(), data.size(), nullptr, bob.address, at, key, &contexts[1]);
  }
  ssize_t Read(MutableBytes into, std::uint64_t at, std::uint64_t key = kRegionKey) {
    return fi_read(a, into.data(), into.size(), nullptr, bob.address, at, key, &contexts[2]);
  }
  int ErrorOf(ssize_t started) {
    RequireZero(started);
    return Next(alice).err;
  }
};
TOWLINE_RUN_ON(Named("tcp", "shm"), Rma);

TEST_P(Rma, AWriteHasLandedWhenItCompletesAndReadsBack) {
  for (const std::size_t size : {std::size_t{0}, kEagerSize, kRendezvousSize}) {
    Buffer target(size + 7);
    const auto region = Register(target, kRegionKey);
    const Buffer data = Pattern(size);
    RequireZero(Write(data, 7));
    const fi_cq_err_entry written = Next(alice);
    EXPECT_EQ(std::tie(written.err, written.op_context, written.flags),
              std::tuple(0, &contexts[1], FI_RMA | FI_WRITE));
    EXPECT_TRUE(SameBytes(Bytes(target).subspan(7), data));
    EXPECT_TRUE(SameBytes(Bytes(target).first(7), Buffer(7)));

    Buffer copy(size);
    RequireZero(Read(copy, 7));
    const fi_cq_err_entry read = Next(alice);
    EXPECT_EQ(std::tie(read.err, read.op_context, read.flags),
              std::tuple(0, &contexts[2], FI_RMA | FI_READ));
    EXPECT_TRUE(SameBytes(copy, data));
    EXPECT_TRUE(Quiet(bob));
  }
}

TEST_P(Rma, BuffersAndRangesNeedNotEndTogether) {
  for (const std::size_t unit : {std::size_t{10}, kRendezvousSize}) {
    Buffer first(2 * unit);
    Buffer second(2 * unit);
    const std::array regions{Register(first, 1), Register(second, 2)};
    const std::array ranges{fi_rma_iov{0, 2 * unit, 2}, fi_rma_iov{unit, unit, 1}};
    const auto access = [&](auto call, Buffer& local) {
      const std::array pieces{iovec{local.data(), unit}, iovec{&local[unit], 2 * unit}};
      const fi_msg_rma message{pieces.data(), nullptr, 2, bob.address, ranges.data(), 2};
      return ErrorOf(call(a, &message, 0));
    };
    Buffer data = Pattern(3 * unit);
    Buffer copy(3 * unit);
    EXPECT_EQ(access(fi_writemsg, data), 0);
    EXPECT_TRUE(SameBytes(second, Bytes(data).first(2 * unit)));
    EXPECT_TRUE(SameBytes(Bytes(first).last(unit), Bytes(data).last(unit)));
    EXPECT_EQ(access(fi_readmsg, copy), 0);
    EXPECT_TRUE(SameBytes(copy, data));
  }
}

TEST_P(Rma, DataForTheTargetsQueueComesAfterTheBytes) {
  Buffer target(kRendezvousSize);
  const auto region = Register(target, kRegionKey);
  const Buffer data = Pattern(target.size());
  RequireZero(fi_writedata(a, data.data(), data.size(), nullptr, 0xfeedbeef, bob.address, 0,
                           kRegionKey, nullptr));
  const fi_cq_err_entry got = Next(bob);
  EXPECT_EQ(std::tie(got.err, got.op_context, got.len, got.data, source),
            std::tuple(0, nullptr, data.size(), 0xfeedbeef, alice.address));
  EXPECT_EQ(got.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
  EXPECT_TRUE(SameBytes(target, data));
  EXPECT_EQ(Next(alice).err, 0);
}

TEST_P(Rma, InjectsKeepTheirBytesAndArriveBeforeACloseReturns) {
  constexpr std::size_t kCount = 3000;
  std::vector<std::uint64_t> target(kCount);
  const auto region = Register(std::as_writable_bytes(std::span(target)), kRegionKey);
  for (std::uint64_t i = 0; i < kCount; ++i) {
    RequireZero(Insist([&] { return fi_inject_write(a, &i, 8, bob.address, 8 * i, kRegionKey); }));
  }
  alice.endpoint.reset();
  EXPECT_TRUE(Quiet(alice));
  EXPECT_TRUE(std::ranges::equal(target, std::views::iota(std::uint64_t{0}, kCount)));
}

TEST_P(Rma, WhatTheRegionDoesNotAllowFailsAloneAndChangesNothing) {
  for (const std::size_t size : {kEagerSize, kRendezvousSize}) {
    Buffer target(size);
    const std::array regions{Register(target, kRegionKey), Register(target, 1, FI_REMOTE_READ),
                             Register(target, 2, FI_REMOTE_WRITE)};
    Buffer data = Pattern(size);
    EXPECT_EQ(ErrorOf(Write(data, 0, 1)), FI_EACCES);
    EXPECT_EQ(ErrorOf(Read(data, 0, 2)), FI_EACCES);
    for (const std::uint64_t at : {std::uint64_t{1}, ~std::uint64_t{0}}) {
      EXPECT_EQ(ErrorOf(Write(data, at)), FI_EACCES);
      EXPECT_EQ(ErrorOf(Read(data, at)), FI_EACCES);
    }
    RequireZero(Write(data, 0, 3));
    const fi_cq_err_entry error = Next(alice);
    EXPECT_CONTAINS(fi_cq_strerror(alice.queue.get(), error.prov_errno, error.err_data, nullptr, 0),
                    "no region with that key");
    EXPECT_TRUE(SameBytes(target, Buffer(size)));
    EXPECT_TRUE(SameBytes(data, Pattern(size)));
    EXPECT_EQ(ErrorOf(Write(data, 0)), 0);
  }
}

TEST_P(Rma, AKeyNamesOneRegionAtATime) {
  Buffer target(8);
  auto region = Register(target, kRegionKey);
  EXPECT_EQ(fi_mr_key(region.get()), kRegionKey);
  fid_mr* twin = nullptr;
  EXPECT_EQ(
      fi_mr_reg(domain.get(), target.data(), 8, FI_REMOTE_READ, 0, kRegionKey, 0, &twin, nullptr),
      -FI_ENOKEY);
  region.reset();
  EXPECT_EQ(ErrorOf(Write(target, 0)), FI_EACCES);
  region = Register(target, kRegionKey);
  EXPECT_EQ(ErrorOf(Write(target, 0)), 0);
}

TEST_P(Rma, AClosedRegionIsTouchedNoMoreAndItsAccessFails) {
  for (const bool writes : {true, false}) {
    Buffer local = writes ? Pattern(kHugeSize) : Buffer(kHugeSize);
    Buffer target = writes ? Buffer(kHugeSize) : Pattern(kHugeSize);
    auto region = Register(target, kRegionKey);
    RequireZero(writes ? Write(local, 0) : Read(local, 0));
    const Bytes beginning = Bytes(writes ? target : local).first(64);
    Insist([&] { return SameBytes(beginning, Buffer(64)) ? -FI_EAGAIN : 0; });
    region.reset();
    const bool all_moved = std::ranges::equal(local, target);
    std::ranges::fill(target, std::byte{0x5a});
    if (const int error = Next(alice).err; error != FI_EACCES) {
      EXPECT_EQ(std::tie(error, all_moved), std::tuple(0, true));
    }
    EXPECT_TRUE(SameBytes(target, Buffer(kHugeSize, std::byte{0x5a})));
    EXPECT_FALSE(SameBytes(Bytes(local).last(64), Bytes(target).last(64)));
  }
}

TEST_P(Rma, AnAccessToAPeerThatClosesEnds) {
  Buffer target(kHugeSize);
  Buffer local(kHugeSize);
  const auto region = Register(target, kRegionKey);
  EXPECT_EQ(ErrorOf(Write({}, 0)), 0);
  RequireZero(Write(local, 0));
  RequireZero(Read(local, 0));
  bob.endpoint.reset();
  EXPECT_EQ(Next(alice).err, FI_ESHUTDOWN);
  EXPECT_EQ(Next(alice).err, FI_ESHUTDOWN);
}

// As Open MPI does.
TEST_P(Rma, AnEndpointHasItInADomainThatWasOpenedForMessages) {
  const auto plain = Open<fid_domain>(fi_domain, fabric.get(), Offer(Hints()).get());
  const auto peers = Open<fid_av>(fi_av_open, plain.get(), &table);
  const Side carol = MakeSideIn(plain.get(), peers.get());
  Buffer target(8);
  const auto region =
      Open<fid_mr>(fi_mr_reg, plain.get(), target.data(), 8U, FI_REMOTE_WRITE, 0U, kRegionKey, 0U);
  RequireZero(fi_write(a, "12345678", 8, nullptr, carol.address, 0, kRegionKey, nullptr));
  EXPECT_EQ(NextBeside(alice, carol).err, 0);
  EXPECT_EQ(target[7], std::byte{'8'});
  alice.endpoint.reset();  // Or else carol's close would wait for her to confirm the reply.
}

class OrderedRma : public Rma {
 protected:
  static Info OrderedHints() {
    Info hints = Hints(kAllCaps);
    hints->tx_attr->msg_order = FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW;
    hints->domain_attr->mr_mode = FI_MR_BASIC;
    return hints;
  }
  OrderedRma() : Rma(OrderedHints()) {}
};
TOWLINE_RUN_ON(Named("tcp", "shm"), OrderedRma);

TEST_P(OrderedRma, ASmallAccessDoesNotOvertakeALargeOne) {
  constexpr std::size_t kSize = 8 * kMiB;
  Buffer target(kSize);
  const auto region = Register(target, 0);
  const std::uint64_t key = fi_mr_key(region.get());
  const auto base = reinterpret_cast<std::uintptr_t>(target.data());
  Buffer expected = Pattern(kSize);
  const std::array small{Pattern(8, 1), Pattern(8, 2)};
  Buffer seen(kSize);
  RequireZero(Write(expected, base, key));
  RequireZero(Write(small[0], base + kSize - 8, key));
  RequireZero(Read(seen, base, key));
  RequireZero(Write(small[1], base + kSize - 8, key));
  for (int i = 0; i < 4; ++i) EXPECT_EQ(Next(alice).err, 0);
  std::ranges::copy(small[0], expected.end() - 8);
  EXPECT_TRUE(SameBytes(seen, expected));
  EXPECT_TRUE(SameBytes(Bytes(target).last(8), small[1]));
}

}  // namespace
}  // namespace towline::test
