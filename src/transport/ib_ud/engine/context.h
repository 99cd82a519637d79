#pragma once

#include "core/base/runtime.h"
#include "transport/ib_ud/engine/congestion.h"

namespace towline::ud {

// What the connections of one queue pair share. It outlives them.
struct Context {
  // Most of the queue pair's receive buffers are divided among senders.
  Context(core::BlockPool& pool, core::PacketCounters& counters, int buffers, Duration patience)
      : pool(pool),
        counters(counters),
        patience(patience),
        share(buffers * 5 / 8),
        may_hold(buffers / 4) {}

  core::BlockPool& pool;
  core::PacketCounters& counters;
  // How long a peer may answer, and yet receive no data, before the path counts as broken.
  const Duration patience;
  ReceiveShare share;
  int may_hold;  // Further packets that may be kept until a gap before them fills.
};

}  // namespace towline::ud
