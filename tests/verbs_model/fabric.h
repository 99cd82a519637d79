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
#include <set>
#include <string>
#include <vector>

#include "core/base/clock.h"
#include "transport/ib_common/control_thread.h"
#include "verbs_model/device_spec.h"

namespace towline::model {

struct Tally {
  std::size_t objects = 0;  // Alive, of all kinds.
  std::size_t queue_pairs = 0;
  std::size_t pinned_bytes = 0;
  std::size_t allocations = 0;
  std::size_t registrations = 0;         // So far, like the next two.
  std::size_t binds = 0;                 // Of memory windows, with the unbinds.
  std::size_t fork_guards = 0;           // Calls of ibv_fork_init.
  std::size_t relaxed_bytes = 0;         // Registered with relaxed ordering just now.
  std::size_t destroyed_by_workers = 0;  // Queue pairs, and not by a control thread.
  std::set<int> completion_vectors;
  std::set<std::string> opened_devices;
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
  // For each open device, as if its worker had a process of its own.
  std::optional<std::size_t> memlock_bytes_each;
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
  // How each bind or unbind of a memory window completes.
  ibv_wc_status binds = IBV_WC_SUCCESS;
  bool polls_fail = false;
  // Asked as an RC queue pair is connected to a peer. If it says so, that fails with ENETUNREACH.
  std::function<bool()> unreachable;
  // Stands for the peer-memory module: where a device finds a GPU's memory, or null for any other.
  std::function<void*(const void*)> peer_memory;
  bool takes_dma_bufs = false;
  // If not empty, the only device that is listed, as if each were in a host of its own.
  std::string only_listed;
  // As before Linux 5.13.
  bool forks_share_pinned_pages = false;
  // Shown each path that an address handle or a queue pair is given.
  std::function<void(const ibv_ah_attr&)> on_path;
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
  // Nothing gets from it to another device, or back. See also late_writes.cc.
  void Isolate(const std::string& device, bool isolated);
  void Unplug(const std::string& device);
  // Datagrams along the address handles that were made before no longer reach it.
  void ChangeMac(const std::string& device);

  // Each raises its event.
  void SetGids(const std::string& device, std::vector<Gid> gids);
  void SetLid(const std::string& device, std::uint16_t lid);
  void SetPartitions(const std::string& device, std::vector<std::uint16_t> keys);

  // From now on links and calls take time, as timing.h has it. Control threads wait for what their
  // calls have cost. Whoever drives a worker should too, by TakeTimeSpent.
  void KeepTime();
  Duration TakeTimeSpent();

  // Control threads run within the fabric's turns. Calls that may block are a failure anywhere
  // else.
  ib::System system();

  // The devices also take one in each poll of a completion queue.
  static void TakeTurn();
  // Whether any has done something since the last call.
  bool TakeActivity();
  // When the next delayed datagram arrives, or if it keeps time, when anything next happens.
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
