#pragma once

#include "core/lane/transport.h"
#include "transport/ib_common/sideline.h"

namespace towline::dc {

core::TransportDriver Driver(ib::Threading threading = {});

}  // namespace towline::dc
