// What the model's verbs objects hold.
#pragma once

#include <infiniband/mlx5dv.h>

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "core/base/unique_fd.h"
#include "support/random.h"
#include "verbs_model/fabric.h"

namespace towline::model {

struct Context;
struct Mr;
struct Mw;
struct Qp;

// Events behind a real descriptor, which is readable while there are any.
template <typename Event>
class EventQueue {
 public:
  EventQueue();

  int fd() const { return bell_.get(); }
  void Push(Event event);
  std::optional<Event> Pop();
  void Purge(const std::function<bool(const Event&)>& stale);

 private:
  core::UniqueFd bell_;
  std::deque<Event> events_;
};

struct Nic : ibv_device {
  DeviceSpec spec;
  std::uint16_t lid = 0;
  std::vector<ibv_gid> gids;
  bool isolated = false;
  bool unplugged = false;
  int mac = 0;
  std::vector<Context*> contexts;
  // Numbers and keys are reused as soon as they are free, which is the worst that hardware may do.
  std::map<std::uint32_t, Qp*> queue_pairs;
  std::map<std::uint32_t, Mr*> registrations;
  std::map<std::uint32_t, Mw*> windows;  // By their keys without the low byte.
  std::uint32_t keys_made = 0;
  // Its link is taken until then.
  core::Instant sends_until{};
  core::Instant receives_until{};
};

struct Context : ibv_context {
  Nic& nic() const { return static_cast<Nic&>(*device); }

  EventQueue<ibv_async_event> events;
  std::size_t locked_bytes = 0;
  int unacknowledged = 0;
  int users = 0;
};

struct Pd : ibv_pd {
  int users = 0;
};

struct Mr : ibv_mr {
  std::multimap<const std::byte*, Mr*>::iterator place;  // In the fabric's registrations.
  std::byte* pages = nullptr;
  std::vector<std::byte> unmapped_pages;  // What it goes on using once its addresses are unmapped.
  std::shared_ptr<void> dma_buf;          // Its mapping.
  std::uint64_t iova = 0;
  unsigned access = 0;
  std::size_t pinned_bytes = 0;
  int windows = 0;
};

struct Mw : ibv_mw {
  static constexpr std::uint32_t kKeyBit = 1U << 31;

  ibv_mw_bind_info bound{};  // With no registration unless it is bound.
};

struct Channel : ibv_comp_channel {
  EventQueue<ibv_cq*> events;
};

struct Cq : ibv_cq {
  struct Entry {
    ibv_wc completion;
    Qp* qp;
    std::uint32_t frees;  // Places in the send queue. They are free only once this is polled.
    bool shared_receive;
  };

  std::deque<Entry> entries;
  std::size_t pinned_bytes = 0;
  bool armed = false;
  int unacknowledged = 0;
  int users = 0;
};

struct Receive {
  std::uint64_t id;
  ibv_sge place;
};

struct Srq : ibv_srq {
  std::deque<Receive> receives;
  std::size_t capacity = 0;
  std::size_t pinned_bytes = 0;
  int users = 0;
};

struct Ah : ibv_ah {
  ibv_ah_attr path{};
  int mac = 0;  // Of its destination, when it was made.
};

struct DcAddress {
  const ibv_ah* path = nullptr;
  std::uint32_t target = 0;
  std::uint64_t key = 0;
};

struct Builder;

struct Qp : ibv_qp {
  enum class Kind : std::uint8_t { kRc, kUd, kDcInitiator, kDcTarget };

  struct Work {
    ibv_send_wr request;  // Without its pointers.
    ibv_sge local;
    std::vector<std::byte> inline_data;
    DcAddress address{};
    std::size_t moved = 0;
    bool begun = false;
    bool waited = false;
    bool unfenced = false;  // A read that was posted behind an incomplete send or write.
    std::optional<core::Instant> silent_since{};
    core::Instant done_at{};  // If the fabric keeps time.
  };

  Nic& nic() const { return static_cast<Context*>(context)->nic(); }

  Kind kind{};
  std::uint32_t number = 0;  // A DC target's qp_num only from RTR on.
  // As on soft-RoCE, these two outlast a reset.
  std::optional<const Nic*> first_destination;
  bool within_read = false;
  std::uint64_t dc_key = 0;
  std::shared_ptr<Builder> builder;  // A DC initiator's.
  ibv_qp_cap limits{};
  bool signal_all = false;
  ibv_qp_attr attributes{};
  std::deque<Work> sends;
  std::deque<Receive> receives;
  bool busy = false;
  std::uint32_t occupied = 0;
  std::uint32_t unsignalled = 0;  // Done since the last completion.
  std::size_t reads = 0;          // Among `sends`.
  std::optional<Receive> half_filled;
  std::size_t pinned_bytes = 0;
  core::Instant ready_at{};
};

struct Datagram {
  const Nic* from;
  ibv_ah_attr path;
  Nic* to;
  std::uint32_t to_qp;
  std::uint32_t from_qp;
  std::uint32_t qkey;
  std::uint16_t partition;
  std::vector<std::byte> bytes;
};

// One packet of an RDMA write, which the network holds.
struct LateWrite {
  const Nic* from;
  ibv_ah_attr path;
  bool is_dc;
  std::uint32_t from_qp;
  std::uint32_t to_qp;
  std::uint32_t psn;
  std::uint64_t dc_key;
  std::uint32_t key;
  std::uint64_t address;
  std::vector<std::byte> bytes;
};

struct Task {
  ib::ControlThread* thread;
  core::Instant due = core::kNever;
  bool stopped = false;
  core::Instant busy_until{};
};

struct Fabric::State {
  State(std::shared_ptr<const core::Clock> clock, std::uint64_t stream)
      : clock(std::move(clock)), random(stream) {}

  std::shared_ptr<const core::Clock> clock;
  test::Random random;
  std::list<Nic> nics;
  // By each LID and GID that they have ever had, so that routing among thousands is quick.
  std::map<std::array<std::uint8_t, 16>, std::vector<Nic*>> nics_by_address;
  std::multimap<const std::byte*, Mr*> registrations;  // Of all of them, by their start.
  std::size_t longest_registration = 0;
  std::vector<Qp*> busy;    // Those that may have sends, oldest first.
  std::vector<Qp*> silent;  // Busy too, but unanswered. They try again once time has passed.
  core::Instant silent_at{};
  std::size_t tasks_started = 0;
  std::map<std::size_t, Task> tasks;  // In that order.
  std::map<int, std::size_t> task_by_fd;
  std::set<std::pair<core::Instant, std::size_t>> agenda;
  std::vector<Datagram> datagrams;
  std::multimap<core::Instant, Datagram> delayed;
  std::vector<LateWrite> late_writes;
  Tally tally;
  Faults faults;
  bool active = false;
  bool in_turn = false;
  bool keeps_time = false;
  Duration spent{};  // By the thread that is running.
};

// Null unless a Fabric exists.
Fabric::State*& Current();

// Null if nothing gets there.
Nic* Route(const Nic& from, const ibv_ah_attr& path);
// Null unless that device has such a queue pair, and it takes packets.
Qp* Receiving(Nic* nic, std::uint32_t number, Qp::Kind kind);

// For a write that meets silence, and for the end of that.
void HoldWrite(const Qp& qp, const Qp::Work& work, const ibv_ah_attr& path, Bytes unsent);
void ReleaseWrites();

// The key of the partition that a queue pair is in, or 0.
std::uint16_t PartitionOf(const Qp& qp);
bool MayTalk(std::uint16_t partition, const Qp& receiver);

// Has it step at `due`, if not earlier.
void ScheduleTask(std::size_t task, core::Instant due);

// Of the control path. Null, with errno, on failure.
Qp* AddQp(ibv_pd* pd, const ibv_qp_init_attr& wanted, Qp::Kind kind);
bool IsValid(const Nic& nic, const ibv_ah_attr& path);
int SetAttributes(Qp& qp, const ibv_qp_attr& wanted, int mask);

// Of memory.
ibv_mr* Register(ibv_pd* pd, void* address, std::size_t size, std::uint64_t iova, unsigned access);
ibv_mr* RegisterDmaBuf(ibv_pd* pd, std::uint64_t offset, std::size_t size, std::uint64_t iova,
                       int fd, int access);
int Deregister(ibv_mr* handle);
void KeepPinnedPages(const void* address, std::size_t size);
void InstallWindows(ibv_context_ops& operations);
// Null unless the key covers the range, in the queue pair's domain and with that access.
std::byte* Translate(const Qp& qp, std::uint32_t key, std::uint64_t address, std::size_t size,
                     unsigned access);

// Of mlx5.
bool IsMlx5(ibv_device* device);
ibv_qp* CreateDcQp(const ibv_qp_init_attr_ex& wanted, const mlx5dv_qp_init_attr& kind);
ibv_qp_ex* BuilderOf(ibv_qp* qp);
mlx5dv_qp_ex* AddresserOf(ibv_qp_ex* builder);

// Of the data path.
int Enqueue(Qp& qp, const ibv_send_wr& request, const DcAddress& address = {});
void InstallOperations(ibv_context_ops& operations);
void Push(ibv_cq* handle, Cq::Entry entry);
void EnterError(Qp& qp);
void Deliver(const Datagram& datagram);
void Raise(Context& context, ibv_event_type type, ibv_qp* qp = nullptr);

}  // namespace towline::model
