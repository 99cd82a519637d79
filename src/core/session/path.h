#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "core/base/block_pool.h"
#include "core/lane/lane.h"
#include "core/session/rate_meter.h"
#include "core/session/session_frames.h"

namespace towline::core {

class Session;

// Both sides know a path by it. The first is 0, and a side that dials draws the others.
using PathId = std::uint64_t;

// A frame that has come before its turn, because an earlier one is slower on another path.
struct EarlyFrame {
  EarlyFrame(BlockPool& pool, const Frame& frame)
      : bytes(pool, frame.header.size() + frame.payload_size), header_size(frame.header.size()) {
    Copy(bytes.span().data(), frame.header);
  }

  Bytes header() const { return bytes.span().first(header_size); }
  MutableBytes payload() const { return bytes.span().subspan(header_size); }

  const PooledArray<std::byte> bytes;
  const std::size_t header_size;
};

// One of a session's lanes, with what the session knows of it.
struct Path final : LaneEvents, ListLink<Session> {
  Path(Session& session, LanePtr lane, PathId id, Instant now)
      : session(session), lane(std::move(lane)), id(id), opened_at(now) {
    this->lane->Bind(*this);
  }

  bool has_device() const { return lane->device().access != nullptr; }

  void OnReadable() override;
  void OnPayloadEnd() override;
  void OnWritable() override;
  void OnLinkState(LinkState state) override;
  void OnLaneFailed(const Status& cause) override;

  Session& session;
  LanePtr lane;
  const PathId id;
  const Instant opened_at;
  LinkState link_state = LinkState::kSound;
  Instant link_state_since{};
  bool stalled = false;  // Its owner has stopped waiting for its link.
  bool lagging = false;  // Its frames have been sent again on other rails, and it has yet to drain.
  bool is_rail = false;  // It shares the bulk data with other rails.
  bool confirmed = false;      // The peer is known to have it too.
  bool owes_fence = false;     // Its device may yet execute a write that was given up.
  std::uint8_t peer_port = 0;  // Its far end, as DeviceKey::port.

  // For receiving.
  FrameNumber position = 0;      // Of the frame that is coming in, or else of the next.
  FrameNumber acknowledged = 0;  // The position that the peer has last been told.
  bool owes_ack = false;         // The lane was busy.
  EarlyFrame* filling = nullptr;

  Lane::Traffic
      by_device;    // What we have had its device move, and the windows that we have opened.
  RateMeter meter;  // Of the frames and the RDMA work that it carries as one of several rails.
};

using Paths = IntrusiveList<Path, Session>;

}  // namespace towline::core
