#include "transport/shm/slip.h"

#include <gtest/gtest.h>

namespace towline::test {
namespace {

using namespace std::chrono_literals;

class Slips : public testing::Test {
 protected:
  // Of the stretches after which the reader waits, in a stream whose stretches take these times.
  double Share(Duration usual, Duration after_slip) {
    constexpr int kStretches = 100'000;
    int slips = 0;
    for (int stretch = 0; stretch < kStretches; ++stretch) {
      const bool slipped = slip_.IsDue(now_);
      slips += slipped ? 1 : 0;
      now_ += slipped ? after_slip : usual;
    }
    return static_cast<double>(slips) / kStretches;
  }

 private:
  shm::Slip slip_;
  core::Instant now_{1s};
};

TEST_F(Slips, GoOnWhileTheyMakeTheStreamFaster) { EXPECT_GT(Share(7us, 5us), 0.9); }

TEST_F(Slips, AreRareForAWriterThatKeepsItsOwnPace) {
  for (const Duration pace : {2us, 8us, 32us}) EXPECT_LT(Share(pace, pace), 0.01);
}

TEST_F(Slips, AreRareForAWriterThatWaitsForTheReader) {
  EXPECT_LT(Share(7us, 7us + shm::Slip::kLength), 0.001);
}

TEST_F(Slips, NeverHappenInAFastOrASparseStream) {
  EXPECT_EQ(Share(1us, 1us), 0);
  EXPECT_EQ(Share(100us, 100us), 0);
}

TEST_F(Slips, FollowAStreamThatChanges) {
  EXPECT_GT(Share(7us, 5us), 0.9);
  EXPECT_LT(Share(2us, 5us), 0.001);
  EXPECT_LT(Share(7us, 7us), 0.01);
  EXPECT_GT(Share(7us, 5us), 0.85);
}

}  // namespace
}  // namespace towline::test
