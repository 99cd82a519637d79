#pragma once

#include "core/base/runtime.h"
#include "core/lane/lane.h"

namespace towline::core {

// A lane whose frames come back to their sender, for a worker that connects to itself.
LanePtr MakeSelfLane(Runtime& runtime);

}  // namespace towline::core
