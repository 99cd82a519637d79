// A frame as it travels on a stream.
#pragma once

#include "core/endpoint/hello.h"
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

}  // namespace towline::test
