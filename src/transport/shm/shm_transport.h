#pragma once

#include "core/lane/transport.h"

namespace towline::shm {

core::TransportDriver Driver();

}  // namespace towline::shm
