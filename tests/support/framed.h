// A frame as it travels on a stream.
#pragma once

#include <algorithm>

#include "core/endpoint/handshake.h"
#include "support/buffers.h"
#include "transport/stream/framing.h"

namespace towline::test {

inline Buffer Framed(Bytes header, Bytes payload = {}) {
  core::WireWriter out;
  const stream::Prefix prefix = stream::MakePrefix(header.size(), payload.size());
  out.Put(prefix);
  out.PutBytes(header);
  out.PutBytes(Buffer(stream::PreambleSize(prefix) - out.bytes().size()));
  out.PutBytes(payload);
  return std::move(out).Finish();
}

template <core::FrameHeader Header>
Buffer Framed(const Header& header, Bytes payload) {
  return Framed(core::EncodedHeader(header).bytes(), payload);
}

inline Buffer Framed(const core::Hello& hello) { return Framed(hello, hello.EncodePayload()); }
inline Buffer Framed(const core::Handshake::Outgoing& frame) {
  return Framed(frame.header.bytes(), frame.payload);
}

// Shows it the first frame of a stream. If that is not whole, the step is empty.
inline core::Handshake::Step Feed(core::Handshake& handshake, Bytes stream) {
  core::WireReader in(stream);
  const auto prefix = in.Get<stream::Prefix>();
  const Bytes preamble = in.GetBytes(stream::PreambleSize(prefix) - sizeof prefix);
  const Bytes payload = in.GetBytes(stream::PayloadSize(prefix));
  if (!in.ok() || !stream::IsValid(prefix)) return {};
  const auto room = handshake.OnFrame(preamble.first(stream::HeaderSize(prefix)), payload.size());
  if (!room) return {.failure = Status(Code::kProtocol)};
  std::ranges::copy(payload.first(room->size()), room->begin());
  return handshake.OnPayloadEnd();
}

}  // namespace towline::test
