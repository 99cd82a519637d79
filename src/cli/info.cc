#include "cli/info.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "cli/output.h"
#include "towline/towline.h"

namespace towline::cli {
namespace {

std::string AsJson(const HostInfo& info) {
  const auto device = [](std::string* out, const HostInfo::Device& d) {
    absl::StrAppendFormat(
        out, R"({"transport":%s,"device":%s,"address":%s,"usable":%s,"problem":%s,"variant":%s})",
        JsonString(d.transport), JsonString(d.name), JsonString(d.address),
        d.problem.empty() ? "true" : "false", d.problem.empty() ? "null" : JsonString(d.problem),
        d.variant.empty() ? "null" : JsonString(d.variant));
  };
  const auto setting = [](std::string* out, const HostInfo::Setting& s) {
    absl::StrAppendFormat(out, R"(%s:{"value":%s,"origin":%s})", JsonString(s.variable),
                          JsonString(s.value), JsonString(s.origin));
  };
  const auto name = [](std::string* out, const std::string& text) { *out += JsonString(text); };
  return absl::StrFormat(
      R"({"version":%s,"devices":[%s],"settings":{%s},"unknown_variables":[%s]})",
      JsonString(Version()), absl::StrJoin(info.devices, ",", device),
      absl::StrJoin(info.settings, ",", setting), absl::StrJoin(info.unknown_variables, ",", name));
}

std::string AsTables(const HostInfo& info) {
  std::vector<std::vector<std::string>> devices{{"Transport", "Device", "Address", "Usable"}};
  for (const auto& [transport, name, address, problem, variant] : info.devices) {
    const std::string yes = variant.empty() ? "yes" : "yes, " + variant;
    devices.push_back({transport, name, address, problem.empty() ? yes : "no: " + problem});
  }
  std::vector<std::vector<std::string>> settings{{"Setting", "Value", "From"}};
  for (const auto& [variable, value, origin] : info.settings) {
    settings.push_back({variable, value, origin});
  }
  const std::string unknown = Printable(absl::StrJoin(info.unknown_variables, ", "));
  return absl::StrFormat("Towline %s\n\n%s\n\n%s%s", Version(), FormatTable(devices),
                         FormatTable(settings),
                         unknown.empty() ? "" : "\n\nUnknown variables: " + unknown);
}

}  // namespace

Status Info(bool json) {
  const Result<HostInfo> info = InspectHost();
  if (!info.ok()) return info.status();
  if (Status status = PrintLine(json ? AsJson(*info) : AsTables(*info)); !status.ok()) {
    return status;
  }
  return Worker::Create().status();
}

}  // namespace towline::cli
