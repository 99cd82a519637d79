// The contract between the core and a transport's connection.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "core/base/crypto.h"
#include "core/base/cursor.h"
#include "core/base/intrusive_list.h"
#include "core/lane/remote_access.h"
#include "core/memory/ipc_guard.h"
#include "towline/status.h"
#include "towline/types.h"

namespace towline::core {

// A frame is a header of 1 to kMaxFrameHeader bytes and a payload. Lanes read neither.
inline constexpr std::size_t kMaxFrameHeader = 56;
inline constexpr std::size_t kMaxFramePayload = (std::size_t{1} << 24) - 1;
// Every lane that can fail has room to build a payload of this size, and none prefers a larger one.
inline constexpr std::size_t kMaxReservedPayload = 4096;

struct Contact;

// Our end of the way to a peer: a network interface, or a port.
struct Link {
  bool operator==(const Link&) const = default;

  std::uint32_t id = 0;        // Among those of its transport. For a port, as DeviceKey::port.
  std::uint32_t megabits = 0;  // Its nominal speed, or 0 if that is unknown.
  std::uint32_t far_end = 0;   // Stands for the peer's port. 0 where routing pairs the two ends.
};

// What a transport can tell of a lane's link. That the peer computes is no evidence of either
// fault.
enum class LinkState : std::uint8_t {
  kSound,
  kSilent,  // What was sent draws no answer, which heavy congestion can cause too.
  kDown,
};

enum class FrameClass : std::uint8_t {
  // Part of an operation. It may wait in a batch for the next poll, because the operation stays
  // pending until then, which makes the application poll.
  kData,
  // An acknowledgement, credit or the like. Nothing makes the application poll for it, while the
  // peer may be waiting. So it is never batched past the end of a poll, and a lane takes it even
  // when it refuses data.
  kControl,
  // The same, but sent early only because a data frame follows at once, whose write it may share.
  kPiggyback,
};

// Room for one outgoing frame, in the lane's own memory.
struct FrameSpace {
  explicit operator bool() const { return header != nullptr; }

  std::byte* header = nullptr;
  std::byte* payload = nullptr;
};

// One incoming frame, in the lane's own memory.
struct Frame {
  explicit operator bool() const { return header.data() != nullptr; }
  bool whole() const { return data.size() == payload_size; }

  Bytes header;
  Bytes data;  // As much of the payload as has arrived.
  std::size_t payload_size = 0;
};

// Names the operation that an outgoing frame belongs to.
class SendToken {
 public:
  // A pending frame has left. Frames leave in order. The rules of LaneEvents apply.
  virtual void OnSent() = 0;

  // A Session links its records of this token's frames here, to spare Reclaim a search.
  mutable IntrusiveList<ListLink<SendToken>, SendToken> frames;

 protected:
  ~SendToken() = default;
};

// A lane's upcalls. It makes them only while its worker polls, never from within one of its own
// methods. The callee may call any of those methods, and may close the lane.
class LaneEvents {
 public:
  // There may be frames to peek at. If there are, consume at least one.
  virtual void OnReadable() = 0;
  // The rest of a frame that was consumed before it was whole has arrived.
  virtual void OnPayloadEnd() = 0;
  // The lane has come up, or has room again after refusing a frame.
  virtual void OnWritable() = 0;
  virtual void OnLinkState(LinkState /*state*/) {}
  // The last upcall, after every frame that had arrived. Close the lane before reusing its buffers.
  virtual void OnLaneFailed(const Status& cause) = 0;

 protected:
  ~LaneEvents() = default;
};

// Where incoming frames are parsed.
class FrameSource {
 public:
  // Shows the next frame, if one is at hand. Outside OnReadable, only a lane whose frames wait in
  // its memory anyway will have any.
  virtual Frame PeekFrame() = 0;
  // Frees the memory of the frame that was shown. If that was not whole, the rest of its payload is
  // discarded until Redirect says where it goes.
  virtual void ConsumeFrame() = 0;
  // Until OnPayloadEnd: what is still to come lands in `destination`, at its offset in the payload,
  // as far as it fits. Any earlier destination is given back. Returns how many bytes have arrived.
  virtual std::size_t Redirect(Scatter destination) = 0;

 protected:
  ~FrameSource() = default;
};

// A lane's connection while it belongs to no worker. Any thread may hold it, or destroy it.
struct DetachedLane {
  virtual ~DetachedLane() = default;
};

// One connection of a transport. It carries frames reliably and in order until it fails, once.
// Frames are built and parsed in the lane's memory; only large payloads go by reference.
class Lane : public FrameSource {
 public:
  enum class SendResult : std::uint8_t {
    kDone,     // It has left.
    kPending,  // It has been taken, and has yet to leave.
    kBusy,     // Nothing was taken. OnWritable or OnLaneFailed follows.
  };

  // Closing quiesces the lane: afterwards it makes no upcall and touches no buffer. It does not
  // wait for the peer, but tries to deliver what it has taken. It frees the lane, perhaps later.
  struct Closer {
    void operator()(Lane* lane) const { lane->Close(); }
  };

  // Must come before the worker polls again. A change takes effect with the next upcall.
  void Bind(LaneEvents& events) { events_ = &events; }

  // Returns room for a frame, or none if the lane is busy, as for SendResult::kBusy. The payload
  // may have up to max_inline_payload() bytes or, if the lane can_fail, kMaxReservedPayload. That
  // of a handshake's frame may have 32 KiB. Fill it in and commit it before any other call.
  virtual FrameSpace ReserveFrame(std::size_t header_size, std::size_t payload_size,
                                  FrameClass frame_class) = 0;
  // Returns whether the frame has left. If not, it will, and TrackLastFrame asks to hear of that.
  virtual bool CommitFrame() = 0;
  virtual void TrackLastFrame(SendToken& /*token*/) {}
  // For a data frame with a larger payload, which the lane may read until OnSent or Reclaim.
  virtual SendResult SendByReference(Bytes header, Gather payload, SendToken& token) = 0;
  // Gives back the buffers of the token's pending frames. They still travel, unreported. Returns
  // whether they had all left already.
  virtual bool Reclaim(const SendToken& token) = 0;

  // How the lane reaches the peer's memory by itself, and opens ours: by RDMA, or on one host with
  // the CPU. The pointers are null if it cannot.
  struct Device {
    RemoteAccess* access = nullptr;
    Registrar* registrar = nullptr;
    std::size_t least_read = 0;  // Smaller pieces of a message are better off in chunks.
  };
  virtual Device device() { return {}; }
  // Whether the peer should read these bytes of a message by itself, or else get a copy. Only for a
  // lane with a device.
  virtual bool PrefersWindow(Bytes /*run*/) { return false; }
  // Not null if those bytes are better off in a window of this registrar's, whose reads this worker
  // answers one by one.
  virtual Registrar* ReadServerFor(Bytes /*run*/) { return nullptr; }
  // Null unless device().access can reach the peer's SharedPages. It has every kind of atomic.
  virtual RemoteAccess* mapped_access() { return nullptr; }

  // Null unless the peer is on this host, and so might read our GPU memory by itself.
  virtual std::shared_ptr<IpcGuard> ipc_guard() { return nullptr; }

  // At least 1 KiB.
  std::size_t max_inline_payload() const { return max_inline_payload_; }
  // The payload size in which bulk data should travel.
  virtual std::size_t chunk_bytes() const = 0;
  // The same for a chunk of a large message that starts at `source`.
  virtual std::size_t ChunkBytesAt(const std::byte* /*source*/) const { return chunk_bytes(); }
  // A string that lasts for the whole process.
  virtual std::string_view transport() const = 0;
  virtual std::string peer_name() const = 0;

  // Until this, its input may be put off behind that of other lanes, since a handshake's is dear.
  virtual void EndHandshake() {}
  virtual bool has_deferred_input() const { return false; }

  // Gives up its connection, for another worker's Transport::AttachLane, while nothing is on its
  // way in either direction. Close it next. Null if it cannot, and is as it was.
  virtual std::unique_ptr<DetachedLane> Detach() { return nullptr; }

  // From the frames that follow in both directions, under a key that both ends have. The end that
  // `dialled` sends nothing until OnWritable, and the other nothing until it has had a frame.
  virtual bool can_encrypt() const { return false; }
  virtual Status Encrypt(const Key& /*key*/, bool /*dialled*/) {
    return Status(Code::kUnavailable);
  }
  virtual bool encrypted() const { return false; }

  // Whether it can fail while both workers live. If so, its session keeps frames for replay.
  virtual bool can_fail() const { return true; }
  // Its session has somewhere else to go, so LinkState::kSilent is worth some traffic of its own.
  virtual void WatchForStalls() {}
  virtual Link link() const { return {}; }
  // Whether data has had to wait for its link since the last call, and not only for a CPU.
  virtual bool TakeLinkWasFull() { return false; }
  // Whether some is waiting for its link now.
  virtual bool AwaitsLink() const { return false; }
  // Whether this contact of its transport is at the address that the lane is connected to.
  virtual bool LeadsTo(const Contact& /*contact*/) const { return true; }
  // The bytes of its frames so far, if it counts them.
  struct Traffic {
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
  };
  virtual Traffic traffic() const { return {}; }

 protected:
  explicit Lane(std::size_t max_inline_payload) : max_inline_payload_(max_inline_payload) {}
  virtual ~Lane() = default;

  LaneEvents* events_ = nullptr;

 private:
  virtual void Close() = 0;

  const std::size_t max_inline_payload_;
};

using LanePtr = std::unique_ptr<Lane, Lane::Closer>;

// How a lane fails when the peer's end goes. The core knows whether that was expected. No
// `system_error` means that the peer has closed it in order, as the kernel does for a dead process.
// A lane that has been silent for the whole peer timeout fails with ETIMEDOUT, and one whose peer
// has said that its whole worker is gone with ESHUTDOWN.
inline Status HungUp(int system_error = 0) {
  return {Code::kPeerLost, "the connection ended without a goodbye", system_error};
}

}  // namespace towline::core
