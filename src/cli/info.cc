#include "cli/info.h"

#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "cli/output.h"
#include "towline/towline.h"

namespace towline::cli {
namespace {

std::string PortAsJson(const HostInfo::Port& port) {
  return absl::StrFormat(
      R"({"rank":%d,"link":%s,"gigabits_per_second":%g,"numa_distance":%d,"pci_bridges":%d,)"
      R"("gid_index":%d,"interface":%s,"link_local":%s,"mtu":%d,"largest_mtu":%d,)"
      R"("partition_key":%d})",
      port.rank, JsonString(port.link), port.gigabits_per_second, port.numa_distance,
      port.pci_bridges, port.gid_index, JsonOrNull(port.interface),
      port.link_local ? "true" : "false", port.mtu, port.largest_mtu, port.partition_key);
}

// Its columns are in the order in which they count. Empty if no port is up.
std::string RankingOfPorts(const HostInfo& info) {
  std::vector<std::vector<std::string>> rows{
      {"Rank", "RDMA port", "Routable", "Gb/s", "Link", "NUMA distance", "PCI bridges"}};
  std::set<std::string> seen;
  for (const HostInfo::Device& device : info.devices) {
    if (!device.port || !seen.insert(device.name).second) continue;
    const HostInfo::Port& port = *device.port;
    rows.push_back({std::to_string(port.rank), device.name, port.link_local ? "no" : "yes",
                    absl::StrFormat("%g", port.gigabits_per_second), port.link,
                    std::to_string(port.numa_distance), std::to_string(port.pci_bridges)});
  }
  if (seen.empty()) return "";
  return FormatTable(rows) +
         "\nTOWLINE_DEVICES and then these columns decide. Workers take ports of equal rank in "
         "turn.\n\n";
}

std::string AsTables(const HostInfo& info) {
  std::vector<std::vector<std::string>> devices{{"Transport", "Device", "Address", "Usable"}};
  for (const auto& [transport, name, address, problem, variant, port] : info.devices) {
    const std::string yes = variant.empty() ? "yes" : "yes, " + variant;
    devices.push_back({transport, name, address, problem.empty() ? yes : "no: " + problem});
  }
  std::vector<std::vector<std::string>> settings{{"Setting", "Value", "From"}};
  for (const auto& [variable, value, origin] : info.settings) {
    settings.push_back({variable, value, origin});
  }
  const std::string unknown = Printable(absl::StrJoin(info.unknown_variables, ", "));
  return absl::StrFormat("Towline %s, %s CUDA\n\n%s\n\n%s%s%s", Version(),
                         SupportsCuda() ? "with" : "without", FormatTable(devices),
                         RankingOfPorts(info), FormatTable(settings),
                         unknown.empty() ? "" : "\n\nUnknown variables: " + unknown);
}

}  // namespace

std::string AsJson(const HostInfo& info) {
  const auto device = [](std::string* out, const HostInfo::Device& d) {
    absl::StrAppendFormat(
        out,
        R"({"transport":%s,"device":%s,"address":%s,"usable":%s,"problem":%s,"variant":%s,)"
        R"("port":%s})",
        JsonString(d.transport), JsonString(d.name), JsonString(d.address),
        d.problem.empty() ? "true" : "false", JsonOrNull(d.problem), JsonOrNull(d.variant),
        d.port ? PortAsJson(*d.port) : "null");
  };
  const auto setting = [](std::string* out, const HostInfo::Setting& s) {
    absl::StrAppendFormat(out, R"(%s:{"value":%s,"origin":%s})", JsonString(s.variable),
                          JsonString(s.value), JsonString(s.origin));
  };
  const auto name = [](std::string* out, const std::string& text) { *out += JsonString(text); };
  return absl::StrFormat(
      R"({"version":%s,"cuda":%s,"devices":[%s],"settings":{%s},"unknown_variables":[%s],"lockable_bytes":%s})",
      JsonString(Version()), SupportsCuda() ? "true" : "false",
      absl::StrJoin(info.devices, ",", device), absl::StrJoin(info.settings, ",", setting),
      absl::StrJoin(info.unknown_variables, ",", name),
      info.lockable_bytes ? std::to_string(*info.lockable_bytes) : "null");
}

Status Info(bool json) {
  const Result<HostInfo> info = InspectHost();
  if (!info.ok()) return info.status();
  if (Status status = PrintLine(json ? AsJson(*info) : AsTables(*info)); !status.ok()) {
    return status;
  }
  return Worker::Create().status();
}

}  // namespace towline::cli
