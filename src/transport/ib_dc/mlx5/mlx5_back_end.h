#pragma once

#include <memory>

#include "transport/ib_common/sideline.h"
#include "transport/ib_dc/back_end.h"
#include "transport/ib_dc/resources.h"

namespace towline::dc {

// Fails with ENODEV on any other kind of device.
Status CheckMlx5(const ib::Device& device);

// The adapter's own DC: a pool of DC initiators, and one DC target. It fails, with the reason,
// unless they pass a test over loopback.
Result<std::unique_ptr<BackEnd>> OpenMlx5(const core::Runtime& runtime, Resources& resources,
                                          const ib::Threading& threading);

}  // namespace towline::dc
