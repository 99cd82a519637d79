#pragma once

#include <cstddef>
#include <vector>

#include "transport/stream/stream_lane.h"

namespace towline::stream {

// A stream lane whose stream is cut into packets. Packets are copies, so a frame has left once its
// last byte is in one.
//
// Derived provides up and Schedule as for StreamLane, and:
//   MutableBytes AddPacket(size_t least, size_t most);   To be filled in. Null if it must wait.
//   void Commit();     Sends what was added.
template <typename Derived>
class PacketLane : public StreamLane<Derived> {
 public:
  std::size_t chunk_bytes() const final { return std::size_t{64} << 10; }

 protected:
  using StreamLane<Derived>::StreamLane;

  // As FrameReader::Feed.
  Status Read(MutableBytes packet) {
    return this->ReadWith([&] { return this->reader().Feed(packet, this->events_); });
  }
  // Returns whether it wrote anything.
  bool WriteBatch() {
    bool wrote = false;
    while (this->has_unwritten() && derived().up()) {
      const MutableBytes packet = derived().AddPacket(1, this->unwritten_bytes());
      if (packet.empty()) break;
      this->writer().WriteTo(packet);
      wrote = true;
    }
    derived().Commit();
    return wrote;
  }
  // For sending them another way.
  std::vector<std::byte> TakeUnwritten() {
    std::vector<std::byte> bytes(this->unwritten_bytes());
    if (!bytes.empty()) this->writer().WriteTo(bytes);
    return bytes;
  }

 private:
  friend StreamLane<Derived>;

  static constexpr BatchPolicy kPolicy{.max_inline_payload = FrameWriter::kMaxInlinePayload,
                                       .batch_bytes = std::size_t{16} << 10,
                                       .frames_before_burst = 5};

  Derived& derived() { return static_cast<Derived&>(*this); }
  static bool congested() { return false; }
  std::byte* ReserveUnbatched(std::size_t size) { return derived().AddPacket(size, size).data(); }
  void CommitUnbatched() { derived().Commit(); }
};

}  // namespace towline::stream
