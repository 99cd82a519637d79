// Frames into a byte stream and out of it, with no socket. The argument is the payload's size.
#include <benchmark/benchmark.h>

#include <cstring>
#include <memory>
#include <vector>

#include "core/endpoint/frames.h"
#include "transport/stream/frame_reader.h"
#include "transport/stream/frame_writer.h"

namespace towline::stream {
namespace {

constexpr int kFramesPerBatch = 32;

struct Token final : core::SendToken {
  void OnSent() override {}
};

void AppendBatch(FrameWriter& writer, Bytes payload, core::SendToken& token) {
  for (int frame = 0; frame < kFramesPerBatch; ++frame) {
    const core::MessageHeader header{.tag = 1};
    if (payload.size() > FrameWriter::kMaxCopiedPiece) {
      writer.AppendByReference(core::EncodedHeader(header).bytes(), core::Gather(payload));
    } else {
      const core::FrameSpace space = writer.Reserve(header.encoded_size(), payload.size());
      core::Copy(space.payload, payload);
      header.EncodeTo(space.header);
    }
    writer.TrackLastFrame(token);
  }
}

void WriteFrames(benchmark::State& state) {
  const std::vector<std::byte> payload(static_cast<std::size_t>(state.range(0)));
  const auto writer = std::make_unique<FrameWriter>();
  Token token;
  while (state.KeepRunningBatch(kFramesPerBatch)) {
    AppendBatch(*writer, payload, token);
    std::size_t size = 0;
    for (const iovec& piece : writer->unwritten()) size += piece.iov_len;
    writer->MarkWritten(size);
    while (writer->PopSent() != nullptr) {
    }
  }
}
BENCHMARK(WriteFrames)->Arg(8)->Arg(1 << 10)->Arg(32 << 10);

struct Sink final : core::LaneEvents {
  explicit Sink(std::size_t size) : buffer(size) {}

  void OnReadable() override {
    while (const core::Frame frame = reader.Peek()) {
      benchmark::DoNotOptimize(core::MessageHeader::Decode(frame.header, frame.payload_size));
      core::Copy(buffer.data(), frame.data);
      reader.Consume();
      ++frames;
    }
  }
  void OnPayloadEnd() override {}
  void OnWritable() override {}
  void OnLaneFailed(const Status&) override {}

  FrameReader reader;
  std::vector<std::byte> buffer;
  benchmark::IterationCount frames = 0;
};

void ReadFrames(benchmark::State& state) {
  Sink sink(static_cast<std::size_t>(state.range(0)));
  const auto writer = std::make_unique<FrameWriter>();
  Token token;
  AppendBatch(*writer, sink.buffer, token);
  const iovec batch = writer->unwritten().front();  // Pieces this small are copied side by side.

  FrameReader& reader = sink.reader;
  const auto space = std::make_unique<ReadSpace>();
  core::LaneEvents* const events = &sink;
  while (state.KeepRunningBatch(kFramesPerBatch)) {
    const FrameReader::ReadPlan plan = reader.Plan(*space);
    std::memcpy(plan.vectors.front().iov_base, batch.iov_base, batch.iov_len);
    if (!reader.OnRead(plan, batch.iov_len, *space, events)) break;
  }
  if (sink.frames != state.iterations()) state.SkipWithError("frames were lost");
}
BENCHMARK(ReadFrames)->Arg(8)->Arg(1 << 10);

}  // namespace
}  // namespace towline::stream
