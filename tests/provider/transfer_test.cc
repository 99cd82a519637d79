// Messages through the provider, by fi_msg(3) and fi_tagged(3).
#include <ranges>

#include "provider/fabric_test.h"

namespace towline::test {
namespace {

using Transfer = FabricTest;
TOWLINE_RUN_ON(Named("tcp", "shm"), Transfer);

TEST_P(Transfer, ATaggedMessageHasItsTagDataAndSource) {
  for (const std::size_t size : {std::size_t{0}, kEagerSize, kRendezvousSize}) {
    const Buffer data = Pattern(size);
    Buffer buffer(size);
    RequireZero(
        fi_trecv(b, buffer.data(), size, nullptr, FI_ADDR_UNSPEC, 0x500, 0xff, &contexts[1]));
    RequireZero(
        fi_tsenddata(a, data.data(), size, nullptr, 0xfeedbeef, bob.address, 0x5a5, &contexts[2]));
    const fi_cq_err_entry got = Next(bob);
    EXPECT_EQ(std::tie(got.err, got.op_context, got.len, got.tag, got.data, source),
              std::tuple(0, &contexts[1], size, 0x5a5, 0xfeedbeef, alice.address));
    EXPECT_EQ(got.flags, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
    EXPECT_TRUE(SameBytes(buffer, data));
    const fi_cq_err_entry sent = Next(alice);
    EXPECT_EQ(std::tie(sent.err, sent.op_context, sent.flags),
              std::tuple(0, &contexts[2], FI_SEND | FI_TAGGED));
  }
}

TEST_P(Transfer, UntaggedMessagesAreApartAndMayBeInPieces) {
  Buffer data = Pattern(100);
  Buffer buffer(100);
  const std::array out{iovec{data.data(), 30}, iovec{&data[30], 70}};
  const std::array in{iovec{buffer.data(), 60}, iovec{&buffer[60], 40}};
  RequireZero(fi_trecv(b, nullptr, 0, nullptr, FI_ADDR_UNSPEC, 0, ~std::uint64_t{0}, nullptr));
  RequireZero(fi_sendv(a, out.data(), nullptr, 2, bob.address, nullptr));
  RequireZero(fi_recvv(b, in.data(), nullptr, 2, FI_ADDR_UNSPEC, nullptr));
  EXPECT_EQ(Next(bob).flags, FI_RECV | FI_MSG);
  EXPECT_TRUE(SameBytes(buffer, data));
  EXPECT_TRUE(Quiet(bob));
}

TEST_P(Transfer, ADirectedReceiveTakesOnlyThatPeers) {
  RequireZero(Call(fi_trecvmsg, bob, bob.address, {}, 1, 0));
  RequireZero(Call(fi_tsendmsg, alice, bob.address, {}, 1, FI_TRANSMIT_COMPLETE));
  EXPECT_EQ(Next(alice).err, 0);
  EXPECT_TRUE(Quiet(bob));
  RequireZero(Insist([&] { return fi_tinject(b, nullptr, 0, bob.address, 1); }));
  EXPECT_EQ(Next(bob).err, 0);
  EXPECT_EQ(source, bob.address);
}

TEST_P(Transfer, InjectsKeepTheirBytesAndOrderAndPushBackWhenNobodyReceives) {
  Buffer buffer(4096);
  RequireZero(Insist([&] { return fi_inject(a, nullptr, 0, bob.address); }));
  std::uint64_t taken = 0;
  for (ssize_t result = 0; result == 0 && taken < 100'000; taken += result == 0 ? 1 : 0) {
    buffer = Pattern(buffer.size(), taken);
    result = fi_tinjectdata(a, buffer.data(), buffer.size(), taken, bob.address, 1);
    ASSERT_TRUE(result == 0 || result == -FI_EAGAIN);
  }
  EXPECT_GE(taken, 256);
  EXPECT_LT(taken, 100'000);
  EXPECT_EQ(Insist([&] { return fi_inject(a, nullptr, 0, alice.address); }), 0)
      << "to another peer";
  for (std::uint64_t i = 0; i < taken; ++i) {
    RequireZero(Call(fi_trecvmsg, bob, alice.address, buffer, 1, 0));
    ASSERT_EQ(Next(bob).data, i);
    ASSERT_TRUE(SameBytes(buffer, Pattern(buffer.size(), i)));
  }
  EXPECT_TRUE(Quiet(alice));
  EXPECT_EQ(fi_inject(a, Pattern(4097).data(), 4097, bob.address), -FI_EMSGSIZE);
}

TEST_P(Transfer, TruncationIsAnErrorOfTheReceiverAlone) {
  for (const std::size_t size : {kEagerSize, kRendezvousSize}) {
    Buffer data = Pattern(size);
    Buffer buffer(10);
    RequireZero(Call(fi_trecvmsg, bob, FI_ADDR_UNSPEC, buffer, 9, 0));
    RequireZero(Call(fi_tsendmsg, alice, bob.address, data, 9, FI_MATCH_COMPLETE));
    const fi_cq_err_entry got = Next(bob);
    EXPECT_EQ(std::tie(got.err, got.len, got.olen, got.tag),
              std::tuple(FI_ETRUNC, 10, size - 10, 9));
    EXPECT_TRUE(SameBytes(buffer, Bytes(data).first(10)));
    EXPECT_EQ(Next(alice).err, 0);
  }
}

TEST_P(Transfer, OnlyAMatchCompleteSendWaitsForItsReceive) {
  RequireZero(Call(fi_tsendmsg, alice, bob.address, {}, 1, FI_MATCH_COMPLETE, &contexts[1]));
  RequireZero(Call(fi_tsendmsg, alice, bob.address, {}, 2, FI_DELIVERY_COMPLETE, &contexts[2]));
  EXPECT_EQ(Next(alice).op_context, &contexts[2]);
  EXPECT_TRUE(Quiet(alice));
  RequireZero(Call(fi_trecvmsg, bob, alice.address, {}, 1, FI_COMPLETION | FI_DELIVERY_COMPLETE));
  EXPECT_EQ(Next(alice).op_context, &contexts[1]);
}

TEST_P(Transfer, PeekLooksClaimKeepsAndDiscardDrops) {
  const auto peek = [&](MutableBytes buffer, std::uint64_t flags, void* context = nullptr) {
    RequireZero(Call(fi_trecvmsg, bob, alice.address, buffer, 3, flags, context));
    return Next(bob);
  };
  EXPECT_EQ(peek({}, FI_PEEK).err, FI_ENOMSG);
  Buffer data = Pattern(kEagerSize);
  for (std::size_t size = 1; size <= 4; ++size) {
    RequireZero(
        Call(fi_tsendmsg, alice, bob.address, {data.data(), size}, 3, FI_TRANSMIT_COMPLETE));
    EXPECT_EQ(Next(alice).err, 0);
  }
  EXPECT_EQ(peek({}, FI_PEEK).len, 1);
  EXPECT_EQ(peek({}, FI_PEEK | FI_DISCARD).len, 1);
  EXPECT_EQ(peek({}, FI_PEEK | FI_CLAIM, &contexts[1]).len, 2);
  EXPECT_EQ(peek({}, FI_PEEK | FI_CLAIM, &contexts[2]).len, 3);
  Buffer buffer(kEagerSize);
  EXPECT_EQ(peek(buffer, 0).len, 4);
  EXPECT_EQ(peek({}, FI_CLAIM | FI_DISCARD, &contexts[2]).err, 0);
  EXPECT_EQ(peek(buffer, FI_CLAIM, &contexts[1]).len, 2);
  EXPECT_EQ(Call(fi_trecvmsg, bob, alice.address, buffer, 3, FI_CLAIM, &contexts[1]), -FI_EINVAL);
  EXPECT_EQ(peek({}, FI_PEEK).err, FI_ENOMSG);
}

TEST_P(Transfer, CancelTakesBackAReceiveButLosesNoMessage) {
  std::vector<fi_context> many(50'000);
  for (fi_context& context : many) {
    RequireZero(Call(fi_trecvmsg, bob, FI_ADDR_UNSPEC, {}, 1, 0, &context));
  }
  for (fi_context& context : std::views::reverse(many)) {
    RequireZero(fi_cancel(&b->fid, &context));
    const fi_cq_err_entry entry = Next(bob);
    ASSERT_EQ(std::tie(entry.err, entry.op_context), std::tuple(FI_ECANCELED, &context));
  }

  Buffer data = Pattern(kRendezvousSize);
  Buffer buffer(data.size());
  RequireZero(Call(fi_tsendmsg, alice, bob.address, data, 2, 0));
  do {
    Progress();
    RequireZero(Call(fi_trecvmsg, bob, FI_ADDR_UNSPEC, {}, 2, FI_PEEK));
  } while (Next(bob).err == FI_ENOMSG);
  RequireZero(Call(fi_trecvmsg, bob, FI_ADDR_UNSPEC, buffer, 2, 0, contexts.data()));
  RequireZero(fi_cancel(&b->fid, contexts.data()));
  EXPECT_EQ(Next(bob).err, 0);
  EXPECT_EQ(Next(alice).err, 0);
  EXPECT_TRUE(SameBytes(buffer, data));
}

TEST_P(Transfer, WhatHasNoContextCannotBeCancelled) {
  const Side carol = MakeSide(FI_SELECTIVE_COMPLETION);
  // Both sends wait for the connection. The second is not reported, so its context is ignored.
  RequireZero(Call(fi_tsendmsg, carol, bob.address, {}, 1, FI_COMPLETION));
  RequireZero(Call(fi_tsendmsg, carol, bob.address, {}, 2, 0, contexts.data()));
  RequireZero(fi_cancel(&carol.endpoint->fid, nullptr));
  RequireZero(fi_cancel(&carol.endpoint->fid, contexts.data()));
  ASSERT_EQ(Next(carol).err, 0);
  for (const std::uint64_t tag : {1U, 2U}) {
    RequireZero(Call(fi_trecvmsg, bob, FI_ADDR_UNSPEC, {}, tag, 0));
    RequireZero(fi_cancel(&b->fid, nullptr));
    EXPECT_EQ(Next(bob).err, 0);
  }
}

TEST_P(Transfer, PeekAndDiscardIgnoreTheListOfBuffers) {
  for (int i = 0; i < 2; ++i) {
    RequireZero(Call(fi_tsendmsg, alice, bob.address, {}, 1, FI_TRANSMIT_COMPLETE));
    EXPECT_EQ(Next(alice).err, 0);
  }
  const fi_msg_tagged message{nullptr, nullptr, 1000, alice.address, 1, 0, contexts.data(), 0};
  EXPECT_EQ(fi_trecvv(b, nullptr, nullptr, 1, alice.address, 1, 0, nullptr), -FI_EINVAL);
  EXPECT_EQ(fi_tsendv(b, nullptr, nullptr, 1, alice.address, 1, nullptr), -FI_EINVAL);
  for (const std::uint64_t flags :
       {FI_PEEK, FI_PEEK | FI_DISCARD, FI_PEEK | FI_CLAIM, FI_CLAIM | FI_DISCARD}) {
    RequireZero(fi_trecvmsg(b, &message, flags));
    EXPECT_EQ(Next(bob).err, 0);
  }
  RequireZero(fi_trecvmsg(b, &message, FI_PEEK));
  EXPECT_EQ(Next(bob).err, FI_ENOMSG);
}

TEST_P(Transfer, AnInjectGetsPastABacklogToItsReceiveOrClaim) {
  const FabricSetting budget("TOWLINE_UNEXPECTED_BUDGET", "65536");
  const Side carol = MakeSide();
  Buffer buffer = Pattern(4096);
  const auto inject = [&](std::uint64_t tag) {
    fi_cq_read(carol.queue.get(), nullptr, 0);
    return fi_tinject(a, buffer.data(), buffer.size(), carol.address, tag);
  };
  RequireZero(Insist([&] { return inject(1); }));
  int backlog = 1;
  for (int i = 0; i < 2000; ++i) backlog += inject(1) == 0 ? 1 : 0;
  ASSERT_LT(backlog, 1000);

  RequireZero(Insist([&] { return inject(2); }));
  RequireZero(Insist([&] { return inject(3); }));
  RequireZero(Call(fi_trecvmsg, carol, FI_ADDR_UNSPEC, buffer, 3, 0));
  EXPECT_EQ(Next(carol).tag, 3);
  do {
    Progress();
    RequireZero(Call(fi_trecvmsg, carol, alice.address, {}, 2, FI_PEEK | FI_CLAIM, &contexts[1]));
  } while (Next(carol).err == FI_ENOMSG);
  RequireZero(Call(fi_trecvmsg, carol, alice.address, buffer, 2, FI_CLAIM, &contexts[1]));
  EXPECT_EQ(Next(carol).len, buffer.size());
  for (; backlog != 0; --backlog) {
    RequireZero(Call(fi_trecvmsg, carol, alice.address, buffer, 1, 0));
    ASSERT_EQ(Next(carol).err, 0);
  }
  EXPECT_TRUE(SameBytes(buffer, Pattern(4096)));
}

TEST_P(Transfer, SelectiveCompletionReportsWhatIsAskedForAndAllErrors) {
  const Side carol = MakeSide(FI_SELECTIVE_COMPLETION, FI_CQ_FORMAT_CONTEXT);
  RequireZero(Call(fi_tsendmsg, carol, bob.address, {}, 1, 0, &contexts[1]));
  RequireZero(Call(fi_tsendmsg, carol, bob.address, {}, 1, FI_COMPLETION, &contexts[2]));
  EXPECT_EQ(Next(carol).op_context, &contexts[2]);
  RequireZero(Call(fi_trecvmsg, carol, FI_ADDR_UNSPEC, {}, 1, FI_PEEK));
  EXPECT_EQ(Next(carol).err, FI_ENOMSG);

  std::uint64_t defaults = FI_TRANSMIT | FI_COMPLETION;
  RequireZero(fi_control(&carol.endpoint->fid, FI_SETOPSFLAG, &defaults));
  RequireZero(fi_tinject(carol.endpoint.get(), nullptr, 0, bob.address, 1));
  RequireZero(fi_tsend(carol.endpoint.get(), nullptr, 0, nullptr, bob.address, 1, &contexts[3]));
  EXPECT_EQ(Next(carol).op_context, &contexts[3]);
  EXPECT_TRUE(Quiet(carol));
}

}  // namespace
}  // namespace towline::test
