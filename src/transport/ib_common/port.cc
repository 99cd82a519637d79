#include "transport/ib_common/port.h"

#include <arpa/inet.h>
#include <dirent.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <optional>
#include <span>
#include <tuple>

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

// Empty for a hole in the table, or an entry that cannot be read.
std::optional<PortAddress> ReadGid(ibv_context* context, std::uint8_t port, int index) {
  ibv_gid_entry entry{};
  if (Verbs()._ibv_query_gid_ex(context, port, static_cast<std::uint32_t>(index), &entry, 0,
                                sizeof entry) != 0) {
    return std::nullopt;
  }
  PortAddress address;
  if (entry.gid_type == IBV_GID_TYPE_ROCE_V1) address.link = Link::kRoceV1;
  if (entry.gid_type == IBV_GID_TYPE_ROCE_V2) address.link = Link::kRoceV2;
  std::ranges::copy(entry.gid.raw, address.gid.begin());
  return address;
}

// Neither version 1 nor a link-local address gets through a router.
auto Routability(const PortAddress& address) {
  return std::tuple(address.link == Link::kRoceV2, !address.link_local(), address.ipv4());
}

// Within one InfiniBand subnet, whose prefix leads the GID, the LID is enough.
bool RoutesByLid(const PortAddress& from, const PortAddress& to) {
  return from.link == Link::kInfiniBand &&
         std::equal(to.gid.begin(), to.gid.begin() + 8, from.gid.begin());
}

Status ChooseGid(ibv_context* context, int table_size, int wanted, Port& port) {
  std::optional<PortAddress> best;
  for (int index = 0; index < std::min(table_size, 256); ++index) {
    if (wanted != core::Settings::kAutomatic && index != wanted) continue;
    const std::optional<PortAddress> address = ReadGid(context, port.number, index);
    if (!address || (best && Routability(*address) <= Routability(*best))) continue;
    best = address;
    port.gid_index = static_cast<std::uint8_t>(index);
  }
  port.address = best.value_or(PortAddress());
  if (best) return {};
  return {Code::kUnavailable,
          wanted == core::Settings::kAutomatic
              ? core::Formatted("port %s has no GID; give its interface an IP address", port.name())
              : core::Formatted("TOWLINE_GID_INDEX is %d, but port %s has no such entry; "
                                "`ibv_devinfo -v` lists them",
                                wanted, port.name())};
}

Status Examine(ibv_context* context, const core::Settings& settings, Port& port) {
  if (!settings.RankOfDevice(port.name())) {
    return Unwanted();
  }
  if (context->device->transport_type != IBV_TRANSPORT_IB) {
    return {Code::kUnavailable, port.device + " is neither InfiniBand nor RoCE", ENODEV};
  }
  ibv_port_attr attributes{};
  // The parentheses bypass the macro of that name. The function fills only the original fields,
  // which are all that we read.
  auto* old_fields = reinterpret_cast<_compat_ibv_port_attr*>(&attributes);
  if (const int error = (Verbs().ibv_query_port)(context, port.number, old_fields)) {
    return VerbsFailure("query port " + port.name(), error);
  }
  const bool infiniband = attributes.link_layer != IBV_LINK_LAYER_ETHERNET;
  if (attributes.state != IBV_PORT_ACTIVE) {
    return {Code::kUnavailable,
            core::Formatted("port %s is down; check its cable, and that %s", port.name(),
                            infiniband ? "a subnet manager runs" : "its interface is up")};
  }
  port.mtu = attributes.active_mtu;
  port.max_message = attributes.max_msg_sz;
  Status status = ChooseGid(context, attributes.gid_tbl_len, settings.gid_index, port);
  if (infiniband) port.address.lid = attributes.lid;
  return status;
}

void AddPorts(const std::string& device, const core::Settings& settings, std::vector<Port>& ports) {
  const Result<ContextPtr> context = OpenDevice(device);
  if (!context.ok()) {
    const bool wanted = settings.RankOfDevice(device + ":1").has_value();
    return ports.push_back({device, 1, wanted ? context.status() : Unwanted()});
  }
  ibv_device_attr attributes{};
  Verbs().ibv_query_device(context->get(), &attributes);
  for (int number = 1; number <= attributes.phys_port_cnt; ++number) {
    Port& port = ports.emplace_back(Port{device, static_cast<std::uint8_t>(number)});
    port.problem = Examine(context->get(), settings, port);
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

std::vector<Port> FindPorts(const core::Settings& settings) {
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
  for (ibv_device* device : list.devices()) AddPorts(device->name, settings, ports);
  return ports;
}

}  // namespace

void PortAddress::Encode(core::WireWriter& out) const {
  out.Put(link);
  out.Put(lid);
  out.PutBytes(std::as_bytes(std::span(gid)));
}

PortAddress PortAddress::Decode(core::WireReader& in) {
  PortAddress address{.link = in.Get<Link>(), .lid = in.Get<std::uint16_t>()};
  for (std::uint8_t& byte : address.gid) byte = in.Get<std::uint8_t>();
  return address;
}

bool PortAddress::ipv4() const {
  constexpr std::array<std::uint8_t, 12> kMapped{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  return std::equal(kMapped.begin(), kMapped.end(), gid.begin());
}

bool PortAddress::link_local() const {
  return ipv4() ? gid[12] == 169 && gid[13] == 254 : gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80;
}

std::string PortAddress::ToString() const {
  if (link == Link::kInfiniBand) return core::Formatted("LID %d", lid);
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(ipv4() ? AF_INET : AF_INET6, &gid[ipv4() ? 12 : 0], text.data(), text.size());
  return core::Formatted("%s%s", text.data(), link == Link::kRoceV1 ? " (RoCE v1)" : "");
}

std::string Port::name() const {
  return device.empty() ? "" : core::Formatted("%s:%d", device, number);
}

Status Port::CheckReach(const PortAddress& peer) const {
  if (address.CanReach(peer)) return {};
  return {Code::kRefused,
          core::Formatted("our port %s, at %s, is on another kind of network than %s; see "
                          "TOWLINE_DEVICES and TOWLINE_GID_INDEX",
                          name(), address.ToString(), peer.ToString())};
}

ibv_ah_attr Port::PathTo(const PortAddress& peer) const {
  ibv_ah_attr path{};
  path.port_num = number;
  path.dlid = peer.lid;
  if (!RoutesByLid(address, peer)) {
    path.is_global = 1;
    path.grh.sgid_index = gid_index;
    path.grh.hop_limit = 64;
    std::ranges::copy(peer.gid, path.grh.dgid.raw);
  }
  return path;
}

std::vector<Port> ListPorts(const core::Settings& settings) {
  std::vector<Port> ports = FindPorts(settings);
  if (ports.empty()) {
    ports.push_back({.device = "",
                     .problem = {Code::kUnavailable,
                                 "this host has no RDMA device; load its driver and install "
                                 "ibverbs-providers, or make a soft-RoCE one with `rdma link add`",
                                 ENODEV}});
  }
  std::ranges::stable_sort(ports, {}, [&settings](const Port& port) {
    return std::tuple(!port.problem.ok(), port.problem.system_error() == ENODEV,
                      settings.RankOfDevice(port.name()),
                      port.address.link_local() && port.address.lid == 0, port.device);
  });
  return ports;
}

std::vector<HostInfo::Device> InspectPorts(const core::Settings& settings,
                                           std::string_view transport) {
  std::vector<HostInfo::Device> devices;
  for (const Port& port : ListPorts(settings)) {
    devices.push_back({std::string(transport), port.name(),
                       port.problem.ok() ? port.address.ToString() : "",
                       std::string(port.problem.message())});
  }
  return devices;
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
