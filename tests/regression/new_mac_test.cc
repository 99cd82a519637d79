// A cached address handle must not outlive the MAC address that it holds.
#include "support/testbed.h"

namespace towline::test {
namespace {

using NewMac = TransportTest;
TOWLINE_RUN_ON(Named("rc_model", "ud_model", "dc_model"), NewMac);

TEST_P(NewMac, OfAPeerThatReturnsWithItsOldIpAddressIsLearnedInEitherDirection) {
  Worker& survivor = AddWorker();
  Connect(survivor, AddWorker());
  for (const bool survivor_dials : {true, false}) {
    fabric().ChangeMac("model1");
    Worker& returned = AddWorker({.devices = "model1"});
    Link link = survivor_dials ? Connect(survivor, returned) : Connect(returned, survivor);
    ExpectTraffic(link.client, link.server);
  }
}

}  // namespace
}  // namespace towline::test
