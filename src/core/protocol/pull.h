#pragma once

#include <cstdint>

#include "core/endpoint/access_frames.h"
#include "core/protocol/access.h"
#include "core/protocol/receiver.h"

namespace towline::core {

// Reads one loan of a sender's into a receive's buffers.
class Pull final : public Access, public ListLink<Pull> {
 public:
  Pull(ReceiveOperation& receive, const Loan& loan, PooledArray<Piece> pieces)
      : Access({.kind = Work::Kind::kGet, .device = loan.key}, pieces.span()),
        receive(receive),
        offset(loan.offset),
        pieces_(std::move(pieces)) {}

  static PooledArray<Piece> PiecesOf(BlockPool& pool, Scatter destination) {
    std::size_t count = 0;
    for (Scatter rest = destination; !rest.empty(); rest.Next()) ++count;
    PooledArray<Piece> pieces(pool, count);
    std::uint64_t offset = 0;
    for (Piece& piece : pieces.span()) {
      piece = {offset, destination.Next()};
      offset += piece.buffer.size();
    }
    return pieces;
  }

  ReceiveOperation& receive;
  const std::uint64_t offset;

 private:
  void OnFinished(const Status& status, std::uint64_t) override {
    receive.receiver->OnPulled(*this, status);
  }

  const PooledArray<Piece> pieces_;
};

}  // namespace towline::core
