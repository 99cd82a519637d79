#include "transport/ib_common/locality.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <optional>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "core/base/format.h"
#include "core/base/kernel_file.h"

namespace towline::ib {
namespace {

// The numbers in a file like "0-3,8" or "10 21".
std::vector<int> ReadNumbers(const std::string& path) {
  std::vector<int> numbers;
  const std::string text = core::ReadKernelFile(path);
  for (const absl::string_view item : absl::StrSplit(text, absl::ByAnyChar(", \n"))) {
    const std::pair<absl::string_view, absl::string_view> ends = absl::StrSplit(item, '-');
    int first = 0;
    int last = 0;
    if (!absl::SimpleAtoi(ends.first, &first)) continue;
    if (!absl::SimpleAtoi(ends.second, &last)) last = first;
    while (first <= last) numbers.push_back(first++);
  }
  return numbers;
}

std::string SysfsRoot(const std::string& path) { return path.substr(0, path.rfind("/class/")); }

std::optional<int> NumaDistance(const std::string& path) {
  const std::vector<int> home = ReadNumbers(path + "/device/numa_node");  // -1 reads as none.
  cpu_set_t allowed;
  if (home.empty() || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return std::nullopt;
  const auto may_run_on = [&](int cpu) { return CPU_ISSET(static_cast<unsigned>(cpu), &allowed); };

  const std::string root = SysfsRoot(path) + "/devices/system/node";
  const std::vector<int> nodes = ReadNumbers(root + "/online");
  const std::vector<int> distances =
      ReadNumbers(core::Formatted("%s/node%d/distance", root, home.front()));
  std::optional<int> nearest;
  for (std::size_t i = 0; i < std::min(nodes.size(), distances.size()); ++i) {
    const std::vector<int> cpus = ReadNumbers(core::Formatted("%s/node%d/cpulist", root, nodes[i]));
    if (!std::ranges::any_of(cpus, may_run_on)) continue;
    nearest = std::min(nearest.value_or(INT_MAX), distances[i]);
  }
  return nearest;
}

// A device's real path names its root complex, as in pci0000:3a, each bridge below that, and then
// itself, as in 0000:3b:00.0.
std::vector<std::string> PciChain(const std::string& link) {
  std::array<char, PATH_MAX> real{};
  if (realpath(link.c_str(), real.data()) == nullptr) return {};
  std::vector<std::string> chain = absl::StrSplit(real.data(), '/');
  std::erase_if(chain, [](const std::string& part) { return part.find(':') == std::string::npos; });
  return chain;
}

}  // namespace

Locality Locality::Of(const std::string& path, const std::string& gpu) {
  const std::vector<std::string> own = PciChain(path + "/device");
  const std::vector<std::string> gpus = gpu.empty()
                                            ? std::vector<std::string>()
                                            : PciChain(SysfsRoot(path) + "/bus/pci/devices/" + gpu);
  const auto is_function = [](const std::string& part) {
    return std::ranges::count(part, ':') == 2;
  };
  return {.path = path,
          .numa_distance = NumaDistance(path).value_or(kSameNode),
          .pci_bridges = std::max(static_cast<int>(std::ranges::count_if(own, is_function)) - 1, 0),
          .gpu_distance = static_cast<int>(gpus.end() - std::ranges::mismatch(gpus, own).in1)};
}

}  // namespace towline::ib
