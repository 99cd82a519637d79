// What the kernel says of this process's shared memory.
#pragma once

#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "towline/types.h"

namespace towline::test {

struct SharedMapping {
  MutableBytes bytes;
  bool writable = false;
  std::size_t resident = 0;
};

inline std::vector<SharedMapping> MappingsOf(std::string_view name) {
  std::vector<SharedMapping> mappings;
  std::ifstream file("/proc/self/smaps");
  bool wanted = false;
  for (std::string line; std::getline(file, line);) {
    if (line.find("/memfd:" + std::string(name)) != std::string::npos) {
      const std::uintptr_t start = std::stoull(line, nullptr, 16);
      const std::uintptr_t end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
      auto* first = reinterpret_cast<std::byte*>(start);  // NOLINT(*-int-to-ptr)
      mappings.push_back({{first, end - start}, line.find(" rw-s ") != std::string::npos});
      wanted = true;
    } else if (line.starts_with("Rss:") && std::exchange(wanted, false)) {
      mappings.back().resident = std::stoull(line.substr(4)) << 10;
    }
  }
  return mappings;
}

}  // namespace towline::test
