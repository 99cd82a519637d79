// A model of RDMA devices and their network, on one thread and a virtual clock.
//
// While a Fabric exists, this program's calls to libibverbs go to it: the linker wraps them, so the
// library itself has no hook. It is as strict as hardware where soft-RoCE forgives. Misuse that
// hardware would report returns its error; misuse that it would suffer in silence fails the test.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/clock.h"
#include "transport/ib_common/control_thread.h"

namespace towline::model {

struct Gid {
  std::string address;  // IPv4 or IPv6. Empty: a hole in the table.
  ibv_gid_type type = IBV_GID_TYPE_ROCE_V2;
  bool readable = true;
};

// What a device has of mlx5's DC.
enum class Dc : std::uint8_t {
  kNone,
  kWorks,
  kRefusesTargets,  // As a bonded port may.
  kSilent,          // It makes the queue pairs, but they carry nothing.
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
};

struct Tally {
  std::size_t objects = 0;  // Alive, of all kinds.
  std::size_t queue_pairs = 0;
  std::size_t pinned_bytes = 0;
  std::size_t allocations = 0;
  std::size_t receiver_not_ready = 0;  // Sends that had to wait for a receive.
  std::size_t lost_receives = 0;      // Shared ones, whose queue pair went before they were polled.
  std::size_t most_reads_posted = 0;  // With atomics, on one queue pair at a time.
  std::size_t longest_message = 0;
  std::uint64_t rdma_bytes = 0;
  std::uint64_t wirings = 0;  // Of an RC queue pair to a peer.
  std::uint64_t sends = 0;    // On RC and DC.
  std::uint64_t signalled_sends = 0;
  std::uint64_t doorbells = 0;
  std::uint64_t datagrams = 0;
  std::uint64_t datagram_doorbells = 0;
  std::uint64_t inlined_datagrams = 0;
  std::uint64_t overflows = 0;  // Datagrams that found no receive.
};

// What becomes of a datagram.
struct Fate {
  int copies = 1;
  Duration delay{};                       // Later ones overtake it meanwhile.
  ibv_wc_status status = IBV_WC_SUCCESS;  // Of its send. Any other puts the queue pair in error.
};

struct Faults {
  // Nothing gets from one device to another.
  bool partitioned = false;
  // The same for RC and DC alone, as when only their route is broken.
  bool only_datagrams_pass = false;
  // A soft device cuts every read short, as if an old acknowledgement had been delayed until then.
  bool reorders_acknowledgements = false;
  std::size_t memlock_bytes = SIZE_MAX;
  // This allocation, counted as in the tally, fails with ENOMEM.
  std::size_t failing_allocation = SIZE_MAX;
  // Asked as each RC or DC work request begins. Anything but success is how it completes.
  std::function<ibv_wc_status(ibv_wr_opcode)> work;
  // Raised for the queue pair when that is a flush.
  std::optional<ibv_event_type> cause_of_flush;
  // Asked once one has been executed. If it says so, no acknowledgement ever comes back.
  std::function<bool()> unacknowledged;
  // Asked as each work request is posted.
  std::function<bool(ibv_wr_opcode)> refuses;
  // Asked for each datagram.
  std::function<Fate(Bytes)> datagram;
  // May change each datagram and each connected send, as it is about to be received.
  std::function<void(std::vector<std::byte>&)> tamper;
};

// Those that this process has asked real devices for, less those that it has destroyed.
std::atomic<int>& RealQueuePairs();

class Fabric {
 public:
  struct State;

  // `stream` selects how far the devices get in each turn.
  Fabric(std::shared_ptr<const core::Clock> clock, std::uint64_t stream);
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  // Fails the test if anything has leaked.
  ~Fabric();

  void AddDevice(DeviceSpec spec);
  void SetPort(const std::string& device, bool up);
  // Nothing gets from it to another device, or back.
  void Isolate(const std::string& device, bool isolated);
  void Unplug(const std::string& device);
  // Datagrams along the address handles that were made before no longer reach it.
  void ChangeMac(const std::string& device);

  // Control threads run within the fabric's turns. Calls that may block are a failure anywhere
  // else.
  ib::Threading threading();

  // The devices also take one in each poll of a completion queue.
  static void TakeTurn();
  // Whether any has done something since the last call.
  bool TakeActivity();
  // When the next delayed datagram arrives.
  core::Instant next_arrival() const;
  // As SIGSTOP does to the control thread that was started as the `index`th, unless it has ended.
  void StopThread(std::size_t index, bool stopped);
  // Delivers each of the first thousand datagrams once more.
  void ReplayDatagrams();

  const Tally& tally() const;
  Faults& faults();

 private:
  std::unique_ptr<State> state_;
};

}  // namespace towline::model
