#pragma once

#include <memory>

#include "transport/ib_dc/connector.h"
#include "transport/ib_dc/resources.h"

namespace towline::dc {

// DC for any device: a pool of RC queue pairs as initiators, and twice as many as targets, which
// are attached to each other on demand. The connector must not have started yet.
Result<std::unique_ptr<BackEnd>> OpenRcPools(const core::Settings& settings, Resources& resources,
                                             Connector& connector);

}  // namespace towline::dc
