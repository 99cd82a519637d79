// The map as text and as a picture.
#pragma once

#include "cli/graph/graph.h"
#include "cli/graph/map.h"

namespace towline::cli {

// In mpiGraph's shape, followed by the failures with their causes.
Status PrintTables(const Map& map, const Load& load);
// One object a line.
Status PrintJson(const Map& map);
Status DrawHeatMap(const Map& map, const Load& load, const std::string& path);

// "16 ranks, 10 x 10 messages of 1 MiB"
std::string Caption(const Map& map, const Load& load);

}  // namespace towline::cli
