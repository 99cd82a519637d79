#pragma once

#include <functional>

#include "transport/ib_dc/back_end.h"
#include "transport/ib_dc/resources.h"

namespace towline::dc {

// Has the first initiator send to, write to, add to and read from its own target, and checks every
// result. No attribute says whether DC works: some ports make the queue pairs and then carry
// nothing.
Status TestOverLoopback(BackEnd& back_end, Resources& resources, const core::Clock& clock,
                        const std::function<void(Duration)>& pause);

}  // namespace towline::dc
