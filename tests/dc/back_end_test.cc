// Which back end a worker gets, and what two workers must agree on.
#include "support/testbed.h"

namespace towline::test {
namespace {

using model::Dc;

using DcBackEnds = testing::TestWithParam<std::string_view>;
TOWLINE_RUN_ON(Named("dc_model"), DcBackEnds);

TEST_P(DcBackEnds, Mlx5IsChosenOnlyIfItWorksAndAskingForItInVainIsAnError) {
  for (const auto& [dc, reason] :
       {std::pair(Dc::kWorks, ""), std::pair(Dc::kNone, "nic is not an mlx5 adapter"),
        std::pair(Dc::kRefusesTargets, "cannot start a DC target"),
        std::pair(Dc::kSilent, "failed its test over loopback")}) {
    SCOPED_TRACE(reason);
    Testbed bed(GetParam(), 0, {{.name = "nic", .dc = dc}});
    Testbed::Link link = bed.Connect(bed.AddWorker({.log = LogLevel::kInfo}), bed.AddWorker());
    bed.ExpectTraffic(link.client, link.server, kRendezvousSize);
    EXPECT_CONTAINS(bed.log(),
                    dc == Dc::kWorks ? "with the mlx5 back end" : "with the rc back end");
    EXPECT_CONTAINS(bed.log(), reason);

    const Status forced = bed.TryWorker({.dc_back_end = DcBackEnd::kMlx5}).status();
    EXPECT_EQ(forced.ok(), dc == Dc::kWorks);
    EXPECT_CONTAINS(forced.message(), reason);
  }
}

TEST_P(DcBackEnds, TheSelfTestNoticesEachKindOfWorkThatFails) {
  Testbed bed(GetParam(), 0, {{.name = "nic", .dc = Dc::kWorks}});
  for (const ibv_wr_opcode broken :
       {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_RDMA_READ}) {
    bed.fabric().faults().work = [broken](ibv_wr_opcode opcode) {
      return opcode == broken ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_SUCCESS;
    };
    EXPECT_CONTAINS(bed.TryWorker({.dc_back_end = DcBackEnd::kMlx5}).status().message(),
                    "remote invalid request");
  }
}

TEST_P(DcBackEnds, SidesThatCannotTalkAreToldWhatToChange) {
  Testbed bed(
      GetParam(), 0,
      {{.name = "a", .dc = Dc::kWorks}, {.name = "b", .mtu = IBV_MTU_1024, .dc = Dc::kWorks}});
  const auto connect = [&bed](DcBackEnd first, DcBackEnd second) {
    Worker& caller = bed.AddWorker({.dc_back_end = first});
    Endpoint endpoint =
        Must(caller.Connect(Must(bed.AddWorker({.dc_back_end = second}).Advertise())));
    return bed.Await(endpoint.Flush()).status;
  };
  EXPECT_CONTAINS(connect(DcBackEnd::kAuto, DcBackEnd::kRc).message(),
                  "set TOWLINE_DC_BACK_END=rc on both");
  EXPECT_CONTAINS(connect(DcBackEnd::kAuto, DcBackEnd::kAuto).message(), "differ in MTU");
  EXPECT_OK(connect(DcBackEnd::kRc, DcBackEnd::kRc));
}

TEST_P(DcBackEnds, BothWorkOnInfiniBand) {
  for (const Dc dc : {Dc::kNone, Dc::kWorks}) {
    Testbed bed(
        GetParam(), 0,
        {{.name = "a", .infiniband = true, .dc = dc}, {.name = "b", .infiniband = true, .dc = dc}});
    Testbed::Link link = bed.Connect(bed.AddWorker(), bed.AddWorker());
    bed.ExpectTraffic(link.client, link.server, kRendezvousSize);
  }
}

}  // namespace
}  // namespace towline::test
