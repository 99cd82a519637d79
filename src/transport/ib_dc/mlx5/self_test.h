#pragma once

#include "transport/ib_dc/dc_transport.h"

namespace towline::dc {

// Has the first initiator send to, write to, add to and read from its own targets, and checks every
// result. No attribute says whether DC works: some ports make the queue pairs and then carry
// nothing.
Status TestOverLoopback(BackEnd& back_end, DcTransport& transport, std::uint32_t region_target);

}  // namespace towline::dc
