// Counters and wait objects, by fi_cntr(3), fi_eq(3) and fi_poll(3).
#include <poll.h>

#include <thread>

#include "provider/fabric_test.h"

namespace towline::test {
namespace {

class FabricWait : public FabricTest {
 protected:
  static constexpr int kPatienceMs = 120'000;

  FabricWait() : FabricTest(Hints(kAllCaps)) {}

  Owned<fid_cntr> MakeCounter() {
    fi_cntr_attr attributes{.wait_obj = FI_WAIT_FD};
    return Open<fid_cntr>(fi_cntr_open, domain.get(), &attributes);
  }
  // It reports only errors to its queue.
  Side CountedBy(fid_cntr& counter, std::uint64_t what) {
    Side side = Bound(*info, domain.get(), addresses.get(), FI_SELECTIVE_COMPLETION);
    RequireZero(fi_ep_bind(side.endpoint.get(), &counter.fid, what));
    Enable(side);
    return side;
  }
  static bool IsReadable(fid& object, int timeout_ms) {
    pollfd news{.events = POLLIN};
    RequireZero(fi_control(&object, FI_GETWAIT, &news.fd));
    return poll(&news, 1, timeout_ms) == 1;
  }
  int TryWait(fid& object) {
    fid* one = &object;
    return fi_trywait(fabric.get(), &one, 1);
  }
};
TOWLINE_RUN_ON(Named("tcp", "shm"), FabricWait);

TEST_P(FabricWait, CountersCountWhatTheyAreBoundToAndErrorsApart) {
  const std::array counters{MakeCounter(), MakeCounter(), MakeCounter()};
  const auto& [started, served, written] = counters;
  const Side carol = CountedBy(*started, FI_SEND | FI_WRITE);
  const Side dave = CountedBy(*served, FI_RECV | FI_REMOTE_READ);
  Buffer target(8);
  Buffer local(8);
  const auto region = Register(target, 1);
  RequireZero(fi_mr_bind(region.get(), &written->fid, FI_REMOTE_WRITE));
  fid_ep* c = carol.endpoint.get();
  RequireZero(fi_recv(dave.endpoint.get(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, nullptr));
  RequireZero(fi_send(c, nullptr, 0, nullptr, dave.address, nullptr));
  RequireZero(fi_read(c, local.data(), 8, nullptr, dave.address, 0, 1, nullptr));
  for (const std::uint64_t key : {1U, 1U, 2U}) {
    RequireZero(fi_write(c, "12345678", 8, nullptr, dave.address, 0, key, nullptr));
  }
  EXPECT_EQ(NextBeside(carol, dave).err, FI_EACCES);
  EXPECT_EQ(std::tuple(fi_cntr_read(started.get()), fi_cntr_read(served.get()),
                       fi_cntr_read(written.get())),
            std::tuple(3, 2, 2));
  EXPECT_EQ(fi_cntr_wait(started.get(), 4, -1), -FI_EAVAIL) << "the fourth has failed";
  EXPECT_EQ(fi_cntr_readerr(started.get()), 1);
  EXPECT_EQ(fi_close(&started->fid), -FI_EBUSY);
}

TEST_P(FabricWait, ACounterWakesItsWaiterForWorkAndForAnotherThreadsAdd) {
  constexpr std::uint64_t kRounds = 200;
  const auto counter = MakeCounter();
  const Side carol = CountedBy(*counter, FI_REMOTE_WRITE);
  Buffer target(8);
  const auto region = Register(target, 1);
  EXPECT_EQ(fi_cntr_wait(counter.get(), 1, 10), -FI_ETIMEDOUT);
  const std::jthread waiter(
      [&] { EXPECT_EQ(fi_cntr_wait(counter.get(), kRounds + 1, kPatienceMs), 0); });
  for (std::uint64_t i = 0; i < kRounds; ++i) {
    RequireZero(fi_write(a, &i, 8, nullptr, carol.address, 0, 1, nullptr));
    fi_cq_tagged_entry entry{};
    ASSERT_EQ(fi_cq_sread(alice.queue.get(), &entry, 1, nullptr, kPatienceMs), 1);
  }
  RequireZero(fi_cntr_add(counter.get(), 1));
}

TEST_P(FabricWait, AQueuesDescriptorServesAnEventLoop) {
  constexpr std::uint64_t kRounds = 300;
  const std::jthread loop([&] {
    for (std::uint64_t tag = 0; tag < kRounds;) {
      fi_cq_tagged_entry entry{};
      if (TryWait(bob.queue->fid) == 0) ASSERT_TRUE(IsReadable(bob.queue->fid, kPatienceMs));
      if (fi_cq_read(bob.queue.get(), &entry, 1) == 1) EXPECT_EQ(entry.tag, tag++);
    }
  });
  for (std::uint64_t tag = 0; tag < kRounds; ++tag) {
    // The message is there first, so only this call can tell the loop of the completion.
    for (const bool sends : {true, false}) {
      RequireZero(sends ? Call(fi_tsendmsg, alice, bob.address, {}, tag, FI_TRANSMIT_COMPLETE)
                        : Call(fi_trecvmsg, bob, FI_ADDR_UNSPEC, {}, tag, 0));
      fi_cq_tagged_entry sent{};
      if (sends) ASSERT_EQ(fi_cq_sread(alice.queue.get(), &sent, 1, nullptr, kPatienceMs), 1);
    }
  }
}

TEST_P(FabricWait, AnIdleCountersDescriptorIsQuietUntilItChanges) {
  const auto counter = MakeCounter();
  EXPECT_EQ(TryWait(counter->fid), 0);
  EXPECT_FALSE(IsReadable(counter->fid, 0));
  RequireZero(fi_cntr_set(counter.get(), 5));
  EXPECT_TRUE(IsReadable(counter->fid, 0));
  EXPECT_EQ(TryWait(counter->fid), -FI_EAGAIN);
  EXPECT_EQ(TryWait(counter->fid), 0);
  EXPECT_FALSE(IsReadable(counter->fid, 0));
}

TEST_P(FabricWait, AnEventQueueGivesBackWhatIsWritten) {
  fi_eq_attr attributes{.flags = FI_WRITE, .wait_obj = FI_WAIT_FD};
  const auto events = Open<fid_eq>(fi_eq_open, fabric.get(), &attributes);
  std::uint32_t kind = 0;
  fi_eq_entry entry{.data = 7};
  EXPECT_EQ(fi_eq_sread(events.get(), &kind, &entry, sizeof entry, 10, 0), -FI_EAGAIN);
  RequireZero(fi_eq_write(events.get(), FI_NOTIFY, &entry, sizeof entry, 0));
  for (const std::uint64_t flags : {std::uint64_t{FI_PEEK}, std::uint64_t{0}}) {
    EXPECT_TRUE(IsReadable(events->fid, 0));
    entry = {};
    EXPECT_EQ(fi_eq_read(events.get(), &kind, &entry, sizeof entry, flags), sizeof entry);
    EXPECT_EQ(std::tie(kind, entry.data), std::tuple(FI_NOTIFY, 7));
  }
  EXPECT_FALSE(IsReadable(events->fid, 0));
}

}  // namespace
}  // namespace towline::test
