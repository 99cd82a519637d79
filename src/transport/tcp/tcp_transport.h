#pragma once

#include "core/lane/transport.h"

namespace towline::tcp {

core::TransportDriver Driver();

}  // namespace towline::tcp
