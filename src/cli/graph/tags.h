#pragma once

#include "towline/types.h"

namespace towline::cli::graph_tag {

enum : Tag { kReady, kData, kDone, kLetter, kPing };

}  // namespace towline::cli::graph_tag
