// The settings of a worker and of a connection. Plain values, for any thread.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "towline/status.h"
#include "towline/types.h"

namespace towline {

enum class LogLevel : std::uint8_t { kOff, kWarning, kInfo, kDebug };

// What DC runs on: an mlx5 adapter's own DC, or pools of RC queue pairs on any device.
enum class DcBackEnd : std::uint8_t { kAuto, kMlx5, kRc };

// Of a worker that has a secret.
enum class Encryption : std::uint8_t {
  kOff,      // TCP is encrypted only if the peer wants that.
  kAuto,     // TCP is encrypted, and RDMA is not.
  kRequire,  // The same, and the worker stays off RDMA.
};

enum class SnapshotFormat : std::uint8_t { kText, kJson };

// A field left unset takes its value from the variable named beside it, or else the default. A
// blank list counts as unset, and "all" overrides the variable.
struct WorkerOptions {
  // Names the worker in the log. Default: its id.
  std::string name{};
  // TOWLINE_TRANSPORTS: comma-separated. Default: all that work.
  std::optional<std::string> transports{};
  // TOWLINE_DEVICES: the interfaces that the worker's Address offers and the RDMA ports that it may
  // use ("mlx5_0" or "mlx5_0:2"), comma-separated and in order of preference. Those that this host
  // lacks are passed over, unless it has none of them. Default: all that are up, best first.
  std::optional<std::string> devices{};
  // TOWLINE_GID_INDEX: the entry of the RDMA port's GID table. Default: the most routable.
  std::optional<int> gid_index{};
  // TOWLINE_LOG. Default: warning.
  std::optional<LogLevel> log{};
  // Receives each line in place of standard error, one at a time, on a thread that could run a
  // callback. It must not throw, or call into the library.
  std::function<void(LogLevel, std::string_view line)> log_sink{};
  // TOWLINE_UNEXPECTED_BUDGET: memory for messages that await their receive. Default: 64 MiB.
  std::optional<std::uint64_t> unexpected_budget{};
  // TOWLINE_EAGER_LIMIT: longer messages wait for their receive. Default: 256 KiB.
  std::optional<std::uint64_t> eager_limit{};
  // TOWLINE_PEER_TIMEOUT: a link silent for this long is lost. Default: 20 s.
  std::optional<Timeout> peer_timeout{};
  // TOWLINE_CONNECT_TIMEOUT. Default: 30 s.
  std::optional<Timeout> connect_timeout{};
  // TOWLINE_CLOSE_TIMEOUT. Default: 30 s.
  std::optional<Timeout> close_timeout{};
  // TOWLINE_SPIN: how long a wait polls before it sleeps. Default: 100 us.
  std::optional<Timeout> spin{};
  // TOWLINE_RC_PEERS: endpoints beyond this many take DC or UD rather than RC. Default: 64.
  std::optional<int> rc_peers{};
  // TOWLINE_DC_INITIATORS: the peers that DC sends to at one time. Default: 8.
  std::optional<int> dc_initiators{};
  // TOWLINE_DC_BACK_END. Default: mlx5 if it passes a self-test, and else rc.
  std::optional<DcBackEnd> dc_back_end{};
  // TOWLINE_SNAPSHOT_INTERVAL: how often Progress logs a Worker::Snapshot. Default: never.
  std::optional<Timeout> snapshot_interval{};
  // TOWLINE_TCP_PORTS: where to listen when no port is stated, as in "7000-7099,8000,^7050", where
  // ^ leaves ports out. Default: any that the system picks.
  std::optional<std::string> tcp_ports{};
  // TOWLINE_RDMA_NETWORK: the interfaces or subnets ("eth2,10.1.0.0/16") that a RoCE port's GID
  // may be of, in order of preference. Default: all.
  std::optional<std::string> rdma_network{};
  // TOWLINE_PARTITION_KEY, on InfiniBand. Default: the first of which the port is a full member.
  std::optional<int> partition_key{};
  // TOWLINE_SERVICE_LEVEL. Default: 0.
  std::optional<int> service_level{};
  // TOWLINE_TRAFFIC_CLASS: the whole byte, DSCP and ECN. Default: 106 on RoCE v2, and else 0.
  std::optional<int> traffic_class{};
  // TOWLINE_FORCE_GRH: InfiniBand packets have a global route header even where no port asks for
  // it.
  std::optional<bool> force_grh{};
  // TOWLINE_RDMA_MTU: a cap on the port's. Default: 4 KiB.
  std::optional<std::uint64_t> rdma_mtu{};
  // TOWLINE_RC_QUEUE_PAIRS: over which an RC endpoint spreads its reads and writes. Default: 1.
  std::optional<int> rc_queue_pairs{};
  // TOWLINE_RECEIVE_BUFFERS: of 4 KiB, for each RDMA transport. Default: 512, or fewer if little
  // memory can be locked.
  std::optional<int> receive_buffers{};
  // TOWLINE_RAILS: the most links over which an endpoint spreads its bulk data. With 1 it still
  // fails over. Default: 8.
  std::optional<int> rails{};
  // TOWLINE_LANES_PER_LINK: the connections that bulk data takes on each of them. Default: 1.
  std::optional<int> lanes_per_link{};
  // TOWLINE_SECRET: what every peer must prove that it has, of at least 32 characters. While it is
  // being changed, two with a comma or a new line between. Default: none.
  std::optional<std::string> secret{};
  // TOWLINE_SECRET_FILE: the path of a file with the same. Changes to it take effect in a second.
  std::optional<std::string> secret_file{};
  // TOWLINE_ENCRYPTION. Default: auto.
  std::optional<Encryption> encryption{};
  // TOWLINE_PINNED_MEMORY: the most host memory that is pinned for GPUs' data to pass through.
  // Default: 64 MiB.
  std::optional<std::uint64_t> pinned_memory{};
  // Any thread may use the worker and its handles, and many at once.
  bool shared = false;
  // TOWLINE_PROGRESS_THREAD: a thread of the worker's moves data while no other does. It also runs
  // callbacks if both this field and `shared` are true. Default: off.
  std::optional<bool> progress_thread{};
  // TOWLINE_PROGRESS_CPU: the one that the thread runs on. Default: those of the worker's creator.
  std::optional<int> progress_cpu{};

  // Sets a field from text, as its variable would: Set("eager_limit", "1M"). The name may also be
  // the variable's. Fails with Code::kInvalidArgument, saying what is wrong, and changes nothing.
  Status Set(std::string_view field, std::string_view value);
};

struct ConnectOptions {
  // Shown to the listener before it accepts; copied. Not for connecting by Address.
  Bytes private_data{};
  // Default: the worker's connect_timeout. With kForever it waits as long as the peer shows life.
  std::optional<Timeout> timeout{};
};

}  // namespace towline
