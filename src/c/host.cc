// What the host and the build offer, and sizes and times as text.
#include "c/bridge.h"

using namespace towline;     // NOLINT(*-using-namespace)
using namespace towline::c;  // NOLINT(*-using-namespace)

namespace {

template <typename T>
towline_code WriteResult(const Result<T>& result, auto write) {
  if (result.ok()) write(*result);
  return Report(result.status());
}

}  // namespace

towline_code towline_host_inspect(const towline_options* options, towline_host** host) {
  return Create(host, [&] { return InspectHost(Of(options)); });
}

bool towline_host_device(const towline_host* host, size_t index, towline_device* device) {
  return index < Of(host).devices.size() && Guarded([&] {
           static const HostInfo::Port kNoPort;
           const HostInfo::Device& found = host->value.devices[index];
           const HostInfo::Port& port = found.port ? *found.port : kNoPort;
           WriteStruct(device, {.struct_size = 0,
                                .transport = found.transport.c_str(),
                                .name = found.name.c_str(),
                                .address = found.address.c_str(),
                                .problem = found.problem.c_str(),
                                .variant = found.variant.c_str(),
                                .link = port.link.c_str(),
                                .interface_name = port.interface.c_str(),
                                .gigabits_per_second = port.gigabits_per_second,
                                .mtu = port.mtu,
                                .largest_mtu = port.largest_mtu,
                                .rank = port.rank,
                                .numa_distance = port.numa_distance,
                                .pci_bridges = port.pci_bridges,
                                .gid_index = port.gid_index,
                                .partition_key = port.partition_key,
                                .link_local = port.link_local});
           return true;
         });
}

bool towline_host_setting(const towline_host* host, size_t index, towline_setting* setting) {
  return index < Of(host).settings.size() && Guarded([&] {
           const auto& [variable, value, origin] = host->value.settings[index];
           WriteStruct(setting, {0, variable.c_str(), value.c_str(), origin.c_str()});
           return true;
         });
}

const char* towline_host_unknown_variable(const towline_host* host, size_t index) {
  const auto& variables = Of(host).unknown_variables;
  return index < variables.size() ? variables[index].c_str() : nullptr;
}

uint64_t towline_host_lockable_bytes(const towline_host* host) {
  return Of(host).lockable_bytes.value_or(UINT64_MAX);
}

void towline_host_free(towline_host* host) { delete host; }

bool towline_supports_cuda() { return SupportsCuda(); }

const char* towline_version() { return Version().data(); }

towline_code towline_parse_size(const char* text, uint64_t* bytes) {
  return Guarded([&] {
    return WriteResult(ParseSize(TextAt(text)), [&](uint64_t size) { Required(bytes) = size; });
  });
}

size_t towline_format_size(uint64_t bytes, char* text, size_t capacity) {
  return WriteText(text, capacity, [&] { return FormatSize(bytes); });
}

towline_code towline_parse_duration(const char* text, int64_t* duration) {
  return Guarded([&] {
    return WriteResult(ParseDuration(TextAt(text)),
                       [&](Duration time) { Required(duration) = time.count(); });
  });
}

size_t towline_format_duration(int64_t duration, char* text, size_t capacity) {
  return WriteText(text, capacity, [&] { return FormatDuration(Duration(duration)); });
}
