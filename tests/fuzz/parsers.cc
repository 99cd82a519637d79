// Frames on a stream, and in a ring.
#include <cstring>

#include "core/endpoint/access_frames.h"
#include "fuzz/targets.h"
#include "support/frame_sink.h"
#include "transport/shm/ring.h"
#include "transport/stream/frame_reader.h"

namespace towline::test {
namespace {

// Decodes each header, and keeps the beginning of each payload.
template <typename Reader>
class Recorder final : public FrameSink<Reader> {
 public:
  explicit Recorder(Reader& reader) : FrameSink<Reader>(reader) {}

  core::Scatter OnFrame(Bytes header, std::size_t size) override {
    EXPECT_FALSE(std::exchange(in_frame_, true));
    EXPECT_TRUE(!header.empty() && header.size() <= core::kMaxFrameHeader);
    if (const auto message = core::MessageHeader::Decode(header, size)) {
      EXPECT_EQ(message->payload_bytes(), size);
      EXPECT_LE(message->descriptor_bytes(), size);
    }
    if (const auto request = core::AccessRequest::Decode(header, size)) {
      EXPECT_LE(request->work.size, core::kMaxAccessChunk);
    }
    if (const auto control = core::Control::Decode(header)) {
      EXPECT_TRUE(SameBytes(core::EncodedHeader(*control).bytes().subspan(4), header.subspan(4)));
    }
    if (const auto window = core::ReadWindow::Decode(header)) {
      EXPECT_TRUE(SameBytes(core::EncodedHeader(*window).bytes().subspan(4), header.subspan(4)));
    }
    parts.emplace_back(header.begin(), header.end());
    return core::Scatter(parts.emplace_back(std::min<std::size_t>(size, 300)));
  }
  void OnPayloadEnd() override { EXPECT_TRUE(std::exchange(in_frame_, false)); }

  std::vector<Buffer> parts;

 private:
  bool in_frame_ = false;
};

}  // namespace

// However a stream is cut, and whichever way it is read, it has the same frames.
void FuzzFrames(Bytes bytes) {
  Choices choices(bytes);
  const std::size_t cut = 1U + choices.Byte();
  stream::FrameReader packet_reader;
  Recorder whole(packet_reader);
  Buffer packet(stream::kMaxPreamble);
  packet.insert(packet.end(), choices.rest().begin(), choices.rest().end());
  const bool well_formed =
      packet_reader.Feed(MutableBytes(packet).subspan(stream::kMaxPreamble), &whole);

  stream::FrameReader reader;
  Recorder in_pieces(reader);
  static constinit stream::ReadSpace space{};
  bool accepted = true;
  while (accepted && !choices.empty()) {
    const stream::FrameReader::ReadPlan plan = reader.Plan(space);
    Choices read(choices.Take(std::min(cut, plan.total)));
    const std::size_t size = read.rest().size();
    for (const iovec& piece : plan.vectors) {
      std::ranges::copy(read.Take(piece.iov_len), static_cast<std::byte*>(piece.iov_base));
    }
    accepted = reader.OnRead(plan, size, space, &in_pieces);
  }
  EXPECT_EQ(accepted, well_formed);
  EXPECT_TRUE(in_pieces.parts == whole.parts);
}

// The peer writes cells, and claims to have read ours.
void FuzzRing(Bytes bytes) {
  static const auto kOurs = std::make_unique<shm::Segment>();
  static const auto kTheirs = std::make_unique<shm::Segment>();
  static const Buffer kPayload(std::size_t{3} * shm::kMaxPiece);
  for (shm::Cell& cell : kTheirs->cells) cell.stamp = 0;
  shm::RingReader reader(*kOurs, *kTheirs);
  shm::RingWriter writer(*kOurs, *kTheirs);
  Recorder recorder(reader);
  Choices choices(bytes);
  for (std::uint32_t index = 0; !choices.empty();) {
    if (choices.Flag()) {
      kTheirs->cells_read = static_cast<std::uint32_t>(choices.Number());
      kTheirs->data_read = static_cast<std::uint32_t>(choices.Number());
      core::Gather payload(Bytes(kPayload).first(choices.Number() % kPayload.size()));
      writer.Write(BytesOf("header"), payload);
      continue;
    }
    shm::Cell& cell = kTheirs->cells[index % shm::kCells];
    cell.prefix = stream::MakePrefix(choices.Byte(), choices.Number() % (1 << 24));
    cell.bytes = {};
    std::ranges::copy(choices.Take(choices.Byte() % cell.bytes.size()), cell.bytes.begin());
    const auto piece = static_cast<std::uint32_t>(choices.Number());
    cell.stamp = shm::LapOf(index++) ^ (piece << 8) ^ choices.OneOf({0U, shm::kDataWraps, 2U});
    if (reader.ready()) reader.Read(&recorder);
    if (reader.met_nonsense()) return;
  }
}

}  // namespace towline::test
