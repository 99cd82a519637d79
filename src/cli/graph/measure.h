#pragma once

#include "cli/graph/graph.h"
#include "cli/graph/map.h"
#include "cli/graph/peers.h"

namespace towline::cli {

// In step d this rank sends to rank + d while it receives from rank - d. Rank 0 shows progress.
Row MeasureRow(Peers& peers, const Load& load);

}  // namespace towline::cli
