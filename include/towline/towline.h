// The whole API of the library towline::towline. Jobs are in towline/job.h.
#pragma once

#include "towline/address.h"   // IWYU pragma: export
#include "towline/callback.h"  // IWYU pragma: export
#include "towline/endpoint.h"  // IWYU pragma: export
#include "towline/host.h"      // IWYU pragma: export
#include "towline/listener.h"  // IWYU pragma: export
#include "towline/message.h"   // IWYU pragma: export
#include "towline/options.h"   // IWYU pragma: export
#include "towline/region.h"    // IWYU pragma: export
#include "towline/request.h"   // IWYU pragma: export
#include "towline/status.h"    // IWYU pragma: export
#include "towline/types.h"     // IWYU pragma: export
#include "towline/units.h"     // IWYU pragma: export
#include "towline/worker.h"    // IWYU pragma: export
