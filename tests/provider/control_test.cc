// fi_getinfo, and the life of the provider's objects.
#include <thread>

#include "provider/fabric_test.h"

namespace towline::test {
namespace {

TEST(GetInfo, GivesWhatOpenMpiAsksFor) {
  const Info hints = Hints(FI_TAGGED | FI_DIRECTED_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM);
  hints->mode = FI_CONTEXT;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
  hints->tx_attr->op_flags = hints->rx_attr->op_flags = FI_COMPLETION;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  hints->domain_attr->av_type = FI_AV_MAP;
  hints->domain_attr->cq_data_size = 4;
  const Info info = Offer(hints);
  ASSERT_NE(info, nullptr);
  EXPECT_EQ(info->caps, hints->caps | FI_SEND | FI_RECV);
  EXPECT_EQ(info->mode, 0);
  EXPECT_EQ(info->domain_attr->av_type, FI_AV_MAP);
  EXPECT_EQ(info->tx_attr->op_flags, FI_COMPLETION | FI_INJECT_COMPLETE);
  EXPECT_NE(Offer(info), nullptr);
}

TEST(GetInfo, RefusesWhatIsNotOffered) {
  const std::vector<void (*)(fi_info&)> wishes = {
      [](fi_info& hints) { hints.caps |= FI_COLLECTIVE; },
      [](fi_info& hints) { hints.caps |= FI_FENCE; },
      [](fi_info& hints) { hints.caps |= FI_HMEM; },  // Without FI_MR_HMEM.
      [](fi_info& hints) { hints.addr_format = FI_SOCKADDR_IB; },
      [](fi_info& hints) { hints.ep_attr->type = FI_EP_MSG; },
      [](fi_info& hints) { hints.ep_attr->mem_tag_format = ~std::uint64_t{0}; },
      [](fi_info& hints) { hints.ep_attr->tx_ctx_cnt = FI_SHARED_CONTEXT; },
      [](fi_info& hints) { hints.tx_attr->inject_size = 4097; },
      [](fi_info& hints) { hints.tx_attr->comp_order = FI_ORDER_STRICT; },
      [](fi_info& hints) { hints.rx_attr->msg_order = FI_ORDER_SAW; },
      [](fi_info& hints) { hints.domain_attr->mr_key_size = 9; },
      [](fi_info& hints) { hints.domain_attr->max_err_data = 257; },
      [](fi_info& hints) { hints.domain_attr->data_progress = FI_PROGRESS_AUTO; },
      [](fi_info& hints) { hints.domain_attr->cq_data_size = 8; },
      [](fi_info& hints) { hints.domain_attr->name = strdup("eth0"); }};
  for (std::size_t i = 0; i < wishes.size(); ++i) {
    const Info hints = Hints();
    ASSERT_NE(Offer(hints), nullptr);
    wishes[i](*hints);
    EXPECT_EQ(Offer(hints), nullptr) << i;
  }
  EXPECT_EQ(Offer(Hints(), FI_VERSION(1, 4)), nullptr);
}

TEST(GetInfo, OffersEveryApiOfTheLibrary) {
  for (const std::uint32_t version : {std::uint32_t{FI_VERSION(1, 5)}, fi_version()}) {
    const Info info = Offer(Hints(), version);
    ASSERT_NE(info, nullptr);
    EXPECT_EQ(info->fabric_attr->api_version, version);
  }
}

using Objects = FabricTest;
TOWLINE_RUN_ON(Named("tcp", "shm"), Objects);

TEST_P(Objects, WhatIsInUseCannotBeClosed) {
  for (fid* object : {&fabric->fid, &domain->fid, &addresses->fid, &alice.queue->fid}) {
    EXPECT_EQ(fi_close(object), -FI_EBUSY);
  }
}

TEST_P(Objects, AnEndpointSaysWhatItLacks) {
  const auto endpoint = Open<fid_ep>(fi_endpoint, domain.get(), info.get());
  EXPECT_EQ(fi_inject(endpoint.get(), nullptr, 0, bob.address), -FI_EOPBADSTATE);
  EXPECT_EQ(fi_enable(endpoint.get()), -FI_ENOAV);
  RequireZero(fi_ep_bind(endpoint.get(), &addresses->fid, 0));
  EXPECT_EQ(fi_enable(endpoint.get()), -FI_ENOCQ);
  EXPECT_EQ(fi_inject_write(a, nullptr, 0, bob.address, 0, 0), -FI_EOPNOTSUPP);
  EXPECT_EQ(Call(fi_tsendmsg, alice, bob.address, {}, 0, FI_FENCE), -FI_EBADFLAGS);
  EXPECT_EQ(fi_inject(a, nullptr, 0, 77), -FI_EINVAL);
  std::size_t size = 0;
  EXPECT_EQ(fi_getname(&a->fid, nullptr, &size), -FI_ETOOSMALL);
  EXPECT_EQ(size, 64);
}

TEST_P(Objects, TheAddressVectorRefusesDamageAndReusesItsLowestIndex) {
  std::array names{alice.name, bob.name, bob.name};
  names[1][20] ^= 1;
  std::array<fi_addr_t, 3> indices{};
  std::array<int, 3> errors{};
  RequireZero(fi_av_remove(addresses.get(), &alice.address, 1, 0));
  EXPECT_EQ(fi_av_remove(addresses.get(), &alice.address, 1, 0), -FI_EINVAL);
  EXPECT_EQ(fi_av_insert(addresses.get(), &names, 3, indices.data(), FI_SYNC_ERR, &errors), 2);
  EXPECT_EQ(indices, (std::array<fi_addr_t, 3>{0, FI_ADDR_NOTAVAIL, 2}));
  EXPECT_EQ(errors, (std::array{0, FI_EINVAL, 0}));
  std::size_t size = names[0].size();
  RequireZero(fi_av_lookup(addresses.get(), 2, names.data(), &size));
  EXPECT_EQ(names[0], bob.name);
  std::array<char, 200> text{};
  size = text.size();
  EXPECT_OK(Address::Parse(fi_av_straddr(addresses.get(), &bob.name, text.data(), &size)));
}

TEST_P(Objects, ABlockingReadEndsByItsTimeoutASignalOrAnotherThreadsWork) {
  fi_cq_tagged_entry entry{};
  EXPECT_EQ(fi_cq_sread(bob.queue.get(), &entry, 1, nullptr, 10), -FI_EAGAIN);
  std::jthread sleeper(
      [&] { EXPECT_EQ(fi_cq_sread(bob.queue.get(), &entry, 1, nullptr, -1), -FI_EAGAIN); });
  RequireZero(fi_cq_signal(bob.queue.get()));
  sleeper.join();

  constexpr std::uint64_t kRounds = 300;
  sleeper = std::jthread([&] {
    for (std::uint64_t tag = 0; tag < kRounds; ++tag) {
      ASSERT_EQ(fi_cq_sread(bob.queue.get(), &entry, 1, nullptr, 120'000), 1);
      EXPECT_EQ(entry.tag, tag);
    }
  });
  for (std::uint64_t tag = 0; tag < kRounds; ++tag) {
    RequireZero(Call(fi_tsendmsg, alice, bob.address, {}, tag, FI_MATCH_COMPLETE));
    RequireZero(Call(fi_trecvmsg, bob, FI_ADDR_UNSPEC, {}, tag, 0));
    fi_cq_tagged_entry sent{};
    ASSERT_EQ(fi_cq_sread(alice.queue.get(), &sent, 1, nullptr, 120'000), 1);
  }
}

TEST_P(Objects, ClosingDeliversWhatWasInjectedAndDropsWhatIsPending) {
  Buffer large = Pattern(kRendezvousSize);
  RequireZero(Insist([&] { return fi_tinject(a, "last", 4, bob.address, 1); }));
  RequireZero(Call(fi_tsendmsg, alice, bob.address, large, 2, 0));
  RequireZero(Call(fi_trecvmsg, alice, FI_ADDR_UNSPEC, large, 3, 0));
  alice.endpoint.reset();
  EXPECT_TRUE(Quiet(alice));
  RequireZero(Call(fi_trecvmsg, bob, alice.address, large, 1, 0));
  EXPECT_EQ(Next(bob).len, 4);
  RequireZero(Call(fi_trecvmsg, bob, alice.address, large, 2, 0));
  const fi_cq_err_entry error = Next(bob);
  EXPECT_EQ(error.err, FI_ESHUTDOWN);
  EXPECT_CONTAINS(fi_cq_strerror(bob.queue.get(), error.prov_errno, error.err_data, nullptr, 0),
                  "peer closed");
  EXPECT_EQ(fi_inject(b, nullptr, 0, alice.address), -FI_ESHUTDOWN);
}

TEST_P(Objects, ClosingWithAMessageClaimedOrHalfReceivedFailsItsSend) {
  Buffer data = Pattern(kHugeSize);
  Buffer buffer(data.size());
  for (const std::uint64_t tag : {1U, 2U}) {
    RequireZero(Call(fi_tsendmsg, alice, bob.address, data, tag, 0));
  }
  do {
    Progress();
    RequireZero(Call(fi_trecvmsg, bob, FI_ADDR_UNSPEC, {}, 2, FI_PEEK | FI_CLAIM, contexts.data()));
  } while (Next(bob).err == FI_ENOMSG);
  RequireZero(Call(fi_trecvmsg, bob, FI_ADDR_UNSPEC, buffer, 1, 0));
  bob.endpoint.reset();
  EXPECT_EQ(Next(alice).err, FI_ESHUTDOWN);
  EXPECT_EQ(Next(alice).err, FI_ESHUTDOWN);
}

TEST_P(Objects, ASendToAnEndpointThatIsGoneFailsWithItsCause) {
  bob.endpoint.reset();
  RequireZero(Call(fi_tsendmsg, alice, bob.address, {}, 1, 0, contexts.data()));
  const fi_cq_err_entry error = Next(alice);
  EXPECT_EQ(error.op_context, contexts.data());
  EXPECT_EQ(error.err, FI_ECONNREFUSED);
}

}  // namespace
}  // namespace towline::test
