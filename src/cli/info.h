#pragma once

#include "towline/status.h"

namespace towline::cli {

// Prints the devices and settings. Fails, after that, if no worker could be made with them.
Status Info(bool json);

}  // namespace towline::cli
