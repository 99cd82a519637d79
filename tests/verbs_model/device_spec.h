// What a modelled device is like.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace towline::model {

struct Gid {
  std::string address;  // IPv4 or IPv6. Empty: a hole in the table.
  ibv_gid_type type = IBV_GID_TYPE_ROCE_V2;
  bool readable = true;
  std::uint32_t interface = 0;
};

// What a device has of mlx5's DC.
enum class Dc : std::uint8_t {
  kNone,
  kWorks,
  kRefusesTargets,  // As a bonded port may.
  kSilent,          // It makes the queue pairs, but they carry nothing.
};

// Where drivers differ. By default it has every feature, and reuses keys at once.
struct Driver {
  // What making a queue pair does if more inline bytes are asked for than the device has.
  enum class ExcessInline : std::uint8_t { kInvalid, kFailsWithoutErrno, kGrantsLess };

  std::uint32_t vendor = 0x02c9;
  ExcessInline excess_inline = ExcessInline::kInvalid;
  int max_cqe = 1 << 16;
  bool has_shared_receives = true;
  bool has_atomics = true;
  bool has_windows = true;
  bool resets = true;  // If not, a reset puts a queue pair in error for good.
  bool local_work_uses_iova = true;
  bool raises_last_wqe_reached = true;
  bool reports_flushed_receives = true;
  bool reuses_keys_at_once = true;
  // What its rings count against the limit on locked memory, in bytes. Null: nothing.
  std::size_t (*queue_pair_ring)(const ibv_qp_cap&, ibv_qp_type) = nullptr;
  std::size_t (*completion_ring)(std::size_t entries) = nullptr;
  std::size_t (*shared_receive_ring)(std::size_t entries) = nullptr;
};

struct DeviceSpec {
  std::string name;
  bool infiniband = false;
  std::vector<Gid> gids{};  // Default: a link-local one, and 192.0.2.N.
  ibv_mtu mtu = IBV_MTU_4096;
  int initiator_depth = 16;
  int responder_depth = 16;
  std::uint32_t max_message = 1 << 30;
  std::uint32_t max_inline = 220;
  bool up = true;
  // As soft-RoCE at its worst: an RC queue pair reaches only its first port, no reset ends a read,
  // a read behind an incomplete send or write succeeds after one packet and stops its queue pair,
  // and work is flushed at once while the port is down.
  bool soft = false;
  Dc dc = Dc::kNone;
  int dc_initiator_depth = 8;  // No query tells it.
  Driver driver{};
  ibv_transport_type transport = IBV_TRANSPORT_IB;
  int gigabits_per_second = 100;  // 40, 100, 200 or 400.
  bool requires_grh = false;
  std::vector<std::uint16_t> partitions{0xffff};
  std::string sysfs_path{};
  // Of its registrations. Two devices that differ in this do not take each other's keys by chance.
  std::uint32_t first_key = 17;
};

// The names of the real adapters that a device can be made like.
std::vector<std::string_view> Profiles();
// Limits that are lower than the adapter's stay.
void ApplyProfile(std::string_view profile, DeviceSpec& device);

}  // namespace towline::model
