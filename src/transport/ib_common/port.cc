#include "transport/ib_common/port.h"

#include <dirent.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <charconv>
#include <span>

#include "core/base/format.h"

namespace towline::ib {
namespace {

class DeviceList {
 public:
  DeviceList() {
    // The call holds a lock of libibverbs, loads the drivers and reads files.
    const core::ForkLock lock;
    const core::StandardDescriptorGuard guard;
    list_.reset(Verbs().ibv_get_device_list(&count_));
    // ENOSYS comes from a kernel without RDMA.
    if (list_ == nullptr && errno != ENOSYS) error_ = errno;
  }

  int error() const { return error_; }
  std::span<ibv_device*> devices() const {
    return {list_.get(), list_ == nullptr ? 0 : static_cast<std::size_t>(count_)};
  }

 private:
  int count_ = 0;
  int error_ = 0;
  std::unique_ptr<ibv_device*, Destroyer<&VerbsLibrary::ibv_free_device_list>> list_;
};

Status Unwanted() { return {Code::kUnavailable, "not in TOWLINE_DEVICES", ENODEV}; }

// Each of the two is one bit, of those that ibv_query_port(3) lists.
double GigabitsPerSecond(const ibv_port_attr& port) {
  constexpr std::array kLanes{1, 4, 8, 12, 2};
  constexpr std::array kLaneRates{2.5, 5.0, 10.0, 10.0, 14.0, 25.0, 50.0, 100.0};
  const auto width = static_cast<std::size_t>(std::countr_zero(port.active_width));
  const auto speed = static_cast<std::size_t>(std::countr_zero(port.active_speed));
  return width < kLanes.size() && speed < kLaneRates.size() ? kLanes[width] * kLaneRates[speed] : 0;
}

Status Examine(PortHandle handle, const core::Settings& settings, Port& port) {
  if (!settings.RankOfDevice(port.name())) return Unwanted();
  const Result<ibv_port_attr> attributes = handle.Query();
  if (!attributes.ok()) return attributes.status();
  const bool infiniband = attributes->link_layer != IBV_LINK_LAYER_ETHERNET;
  if (attributes->state != IBV_PORT_ACTIVE) {
    return {Code::kUnavailable,
            core::Formatted("port %s is down; check its cable, and that %s", port.name(),
                            infiniband ? "a subnet manager runs" : "its interface is up")};
  }
  const auto cap = static_cast<ibv_mtu>(std::countr_zero(settings.rdma_mtu / 128));
  port.mtu = std::min(attributes->active_mtu, cap);
  port.largest_mtu = std::min(attributes->max_mtu, cap);
  port.max_message = attributes->max_msg_sz;
  port.gigabits_per_second = GigabitsPerSecond(*attributes);
  const Result<Source> source = ChooseSource(handle, *attributes, settings);
  if (source.ok()) port.source = *source;
  return source.status();
}

// Opening a device takes firmware commands, and resources that a virtual function has few of.
Result<ContextPtr> OpenIfUseful(const ibv_device& device, const core::Settings& settings) {
  const auto names_it = [&device](std::string_view wanted) {
    return core::Settings::Names(wanted.substr(0, wanted.find(':')), device.name);
  };
  if (!settings.devices.empty() && std::ranges::none_of(settings.devices, names_it)) {
    return Unwanted();
  }
  if (device.transport_type == IBV_TRANSPORT_IB) return OpenDevice(device.name);
  const char* kind = device.transport_type == IBV_TRANSPORT_IWARP
                         ? "iWARP"
                         : "neither InfiniBand nor RoCE, like EFA";
  return Status(Code::kUnavailable,
                core::Formatted("%s is %s, over which Towline uses TCP", device.name, kind),
                ENODEV);
}

void AddPorts(const ibv_device& device, const core::Settings& settings, std::vector<Port>& ports) {
  const Result<ContextPtr> context = OpenIfUseful(device, settings);
  if (!context.ok()) return ports.push_back({device.name, 1, context.status()});
  ibv_device_attr attributes{};
  Verbs().ibv_query_device(context->get(), &attributes);
  const Locality locality = Locality::Of(device.ibdev_path, settings.gpu);
  for (int number = 1; number <= attributes.phys_port_cnt; ++number) {
    Port& port = ports.emplace_back(Port{.device = device.name,
                                         .number = static_cast<std::uint8_t>(number),
                                         .locality = locality,
                                         .guid = attributes.node_guid});
    port.problem = Examine({context->get(), port.number}, settings, port);
  }
}

std::vector<std::string> NamesIn(const std::string& folder) {
  std::vector<std::string> names;
  const std::unique_ptr<DIR, int (*)(DIR*)> entries(opendir(folder.c_str()), closedir);
  if (entries == nullptr) return names;
  while (const dirent* entry = readdir(entries.get())) {  // NOLINT(concurrency-mt-unsafe)
    if (entry->d_name[0] != '.') names.emplace_back(entry->d_name);
  }
  std::ranges::sort(names);
  return names;
}

// What the kernel tells without libibverbs, which is only names. `problem` is why.
std::vector<Port> NamePorts(const core::Settings& settings, const Status& problem) {
  const std::string root = "/sys/class/infiniband/";
  std::vector<Port> ports;
  for (const std::string& device : NamesIn(root)) {
    for (const std::string& name : NamesIn(root + device + "/ports")) {
      Port& port = ports.emplace_back(Port{.device = device, .problem = problem});
      std::from_chars(name.data(), name.data() + name.size(), port.number);
      if (!settings.RankOfDevice(port.name())) port.problem = Unwanted();
    }
  }
  // With no device nothing is lost, so it is not worth a warning.
  if (ports.empty()) {
    ports.push_back(
        {.device = "", .problem = {problem.code(), std::string(problem.message()), ENODEV}});
  }
  return ports;
}

std::vector<Port> ExamineAll(const core::Settings& settings) {
  if (!settings.Enables("rc") && !settings.Enables("ud") && !settings.Enables("dc")) {
    return NamePorts(settings, {Code::kUnavailable, "not in TOWLINE_TRANSPORTS"});
  }
  if (const Status loaded = OnDemand<VerbsLibrary>::Load(); !loaded.ok()) {
    return NamePorts(settings, loaded);
  }
  const DeviceList list;
  if (list.error() != 0) {
    return NamePorts(settings, {Code::kUnavailable, "cannot list the RDMA devices", list.error()});
  }
  std::vector<Port> ports;
  for (ibv_device* device : list.devices()) AddPorts(*device, settings, ports);
  return ports;
}

}  // namespace

std::string Port::name() const {
  return device.empty() ? "" : core::Formatted("%s:%d", device, number);
}

std::vector<Port> FindPorts(const core::Settings& settings) {
  std::vector<Port> ports = ExamineAll(settings);
  if (ports.empty()) {
    ports.push_back({.device = "",
                     .problem = {Code::kUnavailable,
                                 "this host has no RDMA device; load its driver and install "
                                 "ibverbs-providers, or make a soft-RoCE one with `rdma link add`",
                                 ENODEV}});
  }
  return ports;
}

Result<ContextPtr> OpenDevice(const std::string& name) {
  const DeviceList list;
  for (ibv_device* device : list.devices()) {
    if (name != device->name) continue;
    if (ContextPtr context = OpenContext(device)) return context;
    const int error = errno;
    return VerbsFailure(core::Formatted("open %s; check the permissions of /dev/infiniband", name),
                        error);
  }
  return VerbsFailure("find " + name, list.error() != 0 ? list.error() : ENODEV);
}

}  // namespace towline::ib
