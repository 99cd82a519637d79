// The two ends of a ring, on plain memory.
#include "transport/shm/ring.h"

#include <gtest/gtest.h>

#include <deque>

#include "support/buffers.h"
#include "support/checks.h"
#include "support/frame_sink.h"
#include "support/random.h"

namespace towline::test {
namespace {

constexpr std::size_t kTwoRings = 2 * std::size_t{shm::kNarrowDataBytes};

struct RingEnds {
  const std::unique_ptr<shm::Segment> writers = std::make_unique<shm::Segment>();
  const std::unique_ptr<shm::Segment> readers = std::make_unique<shm::Segment>();
  shm::RingWriter writer{*writers, *readers};
  shm::RingReader reader{*readers, *writers};
};

class Ring : public testing::Test, public RingEnds, public FrameSink<shm::RingReader> {
 protected:
  Ring() : FrameSink(reader) {}

  struct Frame {
    Buffer header;
    Buffer payload;
    bool operator==(const Frame&) const = default;
  };

  core::Scatter OnFrame(Bytes header, std::size_t size) override {
    landing = {{header.begin(), header.end()}, Buffer(size)};
    return core::Scatter(landing.payload);
  }
  void OnPayloadEnd() override { received.push_back(std::move(landing)); }
  bool WantsMore() override {
    if (awaited == 0) return true;
    return --awaited != 0;
  }

  bool WriteInPlace(Bytes header, Bytes payload) {
    const core::FrameSpace space = writer.Reserve(header.size(), payload.size());
    if (!space) return false;
    std::ranges::copy(header, space.header);
    std::ranges::copy(payload, space.payload);
    writer.Commit();
    return true;
  }
  // These two return false on nonsense.
  bool Read() {
    reader.Read(events);
    return !reader.met_nonsense();
  }
  bool ReadAll() {
    while (reader.ready()) {
      if (!Read()) return false;
    }
    return true;
  }

  core::LaneEvents* const events = this;
  std::uint64_t awaited = 0;  // If not 0, a read stops after this many frames.
  Frame landing;
  std::deque<Frame> received;
};

TEST_F(Ring, CarriesFramesOfEverySizeThroughMoreLapsThanAStampCounts) {
  Random random;
  std::deque<Frame> sent;
  for (std::uint64_t i = 0; i < std::uint64_t{300} * shm::kCells; ++i) {
    const Frame& frame =
        sent.emplace_back(Frame{Pattern(random.Between(1, core::kMaxFrameHeader), i),
                                Pattern(random.Skewed(random.OneIn(500) ? kTwoRings : 200), i)});
    if (random.OneIn(10)) awaited += random.Between(1, 10);
    if (random.OneIn(20'000)) FillWithPoison(writer.Trim());
    if (random.OneIn(2) && frame.payload.size() <= shm::kMaxPiece &&
        WriteInPlace(frame.header, frame.payload)) {
      continue;
    }
    core::Gather rest(frame.payload);
    while (!writer.Write(frame.header, rest)) ASSERT_TRUE(ReadAll());
    for (; !rest.empty(); writer.Write({}, rest)) ASSERT_TRUE(ReadAll());
  }
  ASSERT_TRUE(ReadAll());
  EXPECT_TRUE(received == sent);
}

TEST_F(Ring, LeavesAFrameWhoseReceiveIsLikelyToFollow) {
  while (WriteInPlace(BytesOf("h"), {})) {
  }
  for (std::size_t count = 1; count <= shm::kCells / 2; ++count) {
    awaited = 1;
    ASSERT_TRUE(Read());
    ASSERT_EQ(received.size(), count);
  }
  EXPECT_TRUE(writer.HasRoom(0));

  // With no receive in sight, the rest must not wait for one.
  ASSERT_TRUE(ReadAll());
  EXPECT_EQ(received.size(), shm::kCells);
  EXPECT_EQ(readers->cells_read, shm::kCells);
}

TEST_F(Ring, IsWideOnlyWhileMuchIsSent) {
  const Buffer payload = Pattern(kMiB + 1);
  const auto send = [&](int count) {
    for (int i = 0; i < count; ++i) {
      core::Gather rest(payload);
      for (writer.Write(BytesOf("h"), rest); !rest.empty(); writer.Write({}, rest)) {
        ASSERT_TRUE(ReadAll());
      }
      ASSERT_TRUE(ReadAll());
      ASSERT_TRUE(SameBytes(std::exchange(received, {}).at(0).payload, payload));
    }
  };
  const MutableBytes beyond = MutableBytes(writers->data).subspan(shm::kNarrowDataBytes);
  send(4);
  EXPECT_TRUE(SameBytes(beyond, Buffer(beyond.size())));
  send(40);
  EXPECT_FALSE(SameBytes(beyond, Buffer(beyond.size())));
  EXPECT_TRUE(writer.Trim().empty());
  send(1);
  EXPECT_EQ(writer.Trim().size(), beyond.size());
  send(1);
  EXPECT_TRUE(writer.Trim().empty());
  EXPECT_EQ(writer.Trim().size(), shm::kDataBytes);
  EXPECT_FALSE(writer.holds_pages());
}

// A wide ring tries both ways of copying in its first laps, and each needs a piece in one run.
TEST_F(Ring, AWideOneCarriesPayloadsThatLieInSeveralBuffers) {
  Random random;
  const Buffer payload = Pattern(100 * kKiB);
  while (writer.bytes_written() < 24 * std::uint64_t{shm::kDataBytes}) {
    std::vector<Bytes> buffers;
    for (Bytes rest = payload; !rest.empty(); rest = rest.subspan(buffers.back().size())) {
      buffers.push_back(rest.first(std::min<std::size_t>(rest.size(), random.Skewed(64 * kKiB))));
    }
    core::Gather rest(buffers, payload.size());
    for (writer.Write(BytesOf("h"), rest); !rest.empty(); writer.Write({}, rest)) {
      ASSERT_TRUE(ReadAll());
    }
    ASSERT_TRUE(ReadAll());
    ASSERT_TRUE(SameBytes(std::exchange(received, {}).at(0).payload, payload));
  }
}

TEST_F(Ring, AWriterThatDiesBeforeItsStampHasWrittenNothing) {
  ASSERT_TRUE(WriteInPlace(BytesOf("h"), BytesOf("whole")));
  ASSERT_TRUE(WriteInPlace(BytesOf("h"), Pattern(1000)));
  writers->cells[1].stamp = 0;
  ASSERT_TRUE(ReadAll());
  EXPECT_EQ(received.size(), 1);
}

// Under ASan this also shows that the reader stays within the segment.
TEST_F(Ring, RandomCellsAreRefusedOrDeliverWhatTheyClaim) {
  Random random;
  int refused = 0;
  for (int round = 0; round < 20'000; ++round) {
    reader = shm::RingReader(*readers, *writers);
    for (shm::Cell& cell : std::span(writers->cells).first(4)) {
      const auto piece = static_cast<std::uint32_t>(random.Skewed(kTwoRings));
      cell.stamp = (random.OneIn(20) ? 7 : shm::LapOf(0)) | (piece << 8) |
                   (random.OneIn(4) ? shm::kDataWraps : 0);
      cell.prefix =
          random.OneIn(2) ? 0 : stream::MakePrefix(random.Skewed(100), random.Skewed(piece + 80));
    }
    refused += ReadAll() ? 0 : 1;
    for (const Frame& frame : std::exchange(received, {})) {
      ASSERT_GE(frame.header.size(), 1);
      ASSERT_LE(frame.header.size(), core::kMaxFrameHeader);
    }
  }
  EXPECT_GT(refused, 10'000);
}

}  // namespace
}  // namespace towline::test
