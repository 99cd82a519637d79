#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "support/failing_allocations.h"
#include "verbs_model/objects.h"

namespace towline::model {
namespace {

class ModelRunner final : public ib::ControlThread::Runner {
 public:
  ModelRunner(Fabric::State& fabric, ib::ControlThread& thread)
      : fabric_(fabric), task_(fabric.tasks_started++) {
    fabric.tasks.emplace(task_, &thread);
    fabric.task_by_fd[thread.fd()] = task_;
    ScheduleTask(task_, {});
  }
  ~ModelRunner() override {
    const Task task = fabric_.tasks.extract(task_).mapped();
    fabric_.agenda.erase({task.due, task_});
    fabric_.task_by_fd.erase(task.thread->fd());
  }

  void Wake() override { ScheduleTask(task_, {}); }

 private:
  Fabric::State& fabric_;
  const std::size_t task_;
};

// From 192.0.2.1 on.
std::string Ipv4Address(std::size_t number) {
  return "192.0." + std::to_string(2 + (number / 256)) + '.' + std::to_string(number % 256);
}

ibv_gid ParseGid(const std::string& text) {
  ibv_gid gid{};
  inet_pton(AF_INET6, (text.find('.') == std::string::npos ? text : "::ffff:" + text).c_str(),
            gid.raw);
  return gid;
}

std::array<std::uint8_t, 16> AddressOf(const ibv_gid& gid) { return std::to_array(gid.raw); }
std::array<std::uint8_t, 16> AddressOf(std::uint16_t lid) {
  return {static_cast<std::uint8_t>(lid >> 8), static_cast<std::uint8_t>(lid)};
}

void Index(Nic& nic) {
  const auto add = [&nic](const auto& address) {
    std::vector<Nic*>& holders = Current()->nics_by_address[address];
    if (std::ranges::count(holders, &nic) == 0) holders.push_back(&nic);
  };
  if (nic.spec.infiniband) return add(AddressOf(nic.lid));
  for (const ibv_gid& gid : nic.gids) add(AddressOf(gid));
}

Nic& Named(std::list<Nic>& nics, const std::string& name) {
  return *std::ranges::find_if(nics, [&name](const Nic& nic) { return nic.spec.name == name; });
}

}  // namespace

template <typename Event>
EventQueue<Event>::EventQueue() : bell_(eventfd(0, EFD_SEMAPHORE | EFD_NONBLOCK | EFD_CLOEXEC)) {}

template <typename Event>
void EventQueue<Event>::Push(Event event) {
  events_.push_back(event);
  eventfd_write(fd(), 1);
}

template <typename Event>
std::optional<Event> EventQueue<Event>::Pop() {
  if (events_.empty()) return std::nullopt;
  eventfd_t one = 0;
  eventfd_read(fd(), &one);
  const Event event = events_.front();
  events_.pop_front();
  return event;
}

template <typename Event>
void EventQueue<Event>::Purge(const std::function<bool(const Event&)>& stale) {
  for (std::size_t left = events_.size(); left != 0; --left) {
    if (const Event event = *Pop(); !stale(event)) Push(event);
  }
}

template class EventQueue<ibv_async_event>;
template class EventQueue<ibv_cq*>;

Fabric::State*& Current() {
  static Fabric::State* current = nullptr;  // NOLINT(*-non-const-global-variables)
  return current;
}

void ScheduleTask(std::size_t task, core::Instant due) {
  const test::SpareAllocations model;
  Fabric::State& fabric = *Current();
  core::Instant& planned = fabric.tasks.at(task).due;
  if (due >= planned) return;
  fabric.agenda.erase({std::exchange(planned, due), task});
  fabric.agenda.emplace(due, task);
}

Qp* Receiving(Nic* nic, std::uint32_t number, Qp::Kind kind) {
  if (nic == nullptr || !nic->queue_pairs.contains(number)) return nullptr;
  Qp* qp = nic->queue_pairs.at(number);
  return qp->kind == kind && (qp->state == IBV_QPS_RTR || qp->state == IBV_QPS_RTS) ? qp : nullptr;
}

Nic* Route(const Nic& from, const ibv_ah_attr& path) {
  const std::vector<Gid>& sources = from.spec.gids;
  if (path.is_global != 0 &&
      (path.grh.sgid_index >= sources.size() || sources[path.grh.sgid_index].address.empty())) {
    return nullptr;  // That GID has gone since the path was made.
  }
  const auto holders = Current()->nics_by_address.find(
      from.spec.infiniband ? AddressOf(path.dlid) : AddressOf(path.grh.dgid));
  if (holders == Current()->nics_by_address.end()) return nullptr;
  for (Nic* holder : holders->second) {
    Nic& to = *holder;
    if (!from.spec.up || !to.spec.up || to.unplugged ||
        to.spec.infiniband != from.spec.infiniband ||
        ((Current()->faults.partitioned || from.isolated || to.isolated) && &to != &from)) {
      continue;
    }
    if (to.spec.infiniband && to.lid == path.dlid) {
      return to.spec.requires_grh && path.is_global == 0 ? nullptr : &to;
    }
    for (std::size_t i = 0; !to.spec.infiniband && i < to.gids.size(); ++i) {
      if (std::ranges::equal(to.gids[i].raw, path.grh.dgid.raw) &&
          to.spec.gids[i].type == from.spec.gids[path.grh.sgid_index].type) {
        return &to;
      }
    }
  }
  return nullptr;
}

std::uint16_t PartitionOf(const Qp& qp) {
  const std::vector<std::uint16_t>& keys = qp.nic().spec.partitions;
  return qp.attributes.pkey_index < keys.size() ? keys[qp.attributes.pkey_index] : 0;
}

// One of the two must be a full member.
bool MayTalk(std::uint16_t partition, const Qp& receiver) {
  const std::uint16_t other = PartitionOf(receiver);
  return ((partition ^ other) & 0x7fff) == 0 && ((partition | other) & 0x8000) != 0;
}

void Raise(Context& context, ibv_event_type type, ibv_qp* qp) {
  ibv_async_event event{};
  event.event_type = type;
  if (qp != nullptr) {
    event.element.qp = qp;
  } else {
    event.element.port_num = 1;
  }
  context.events.Push(event);
}

Fabric::Fabric(std::shared_ptr<const core::Clock> clock, std::uint64_t stream)
    : state_(std::make_unique<State>(std::move(clock), stream)) {
  EXPECT_EQ(std::exchange(Current(), state_.get()), nullptr) << "only one fabric at a time";
}

Fabric::~Fabric() {
  EXPECT_EQ(state_->tally.objects, 0) << "verbs objects have leaked";
  Current() = nullptr;
}

void Fabric::AddDevice(DeviceSpec spec) {
  Nic& nic = state_->nics.emplace_back();
  const std::string number = std::to_string(state_->nics.size());
  if (spec.gids.empty() && spec.infiniband) spec.gids = {{"fe80::" + number, IBV_GID_TYPE_IB}};
  if (spec.gids.empty()) spec.gids = {{"fe80::" + number}, {Ipv4Address(state_->nics.size())}};
  for (const Gid& gid : spec.gids) nic.gids.push_back(ParseGid(gid.address));
  nic.lid = spec.infiniband ? static_cast<std::uint16_t>(state_->nics.size()) : 0;
  nic.transport_type = spec.transport;
  spec.sysfs_path.copy(nic.ibdev_path, sizeof nic.ibdev_path - 1);
  spec.name.copy(nic.name, sizeof nic.name - 1);
  nic.spec = std::move(spec);
  Index(nic);
}

void Fabric::SetPort(const std::string& device, bool up) {
  Nic& nic = Named(state_->nics, device);
  nic.spec.up = up;
  for (Context* context : nic.contexts) {
    Raise(*context, up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
  }
  ReleaseWrites();
}

void Fabric::Isolate(const std::string& device, bool isolated) {
  Named(state_->nics, device).isolated = isolated;
  ReleaseWrites();
}

void Fabric::Unplug(const std::string& device) {
  Nic& nic = Named(state_->nics, device);
  nic.unplugged = true;
  for (Context* context : nic.contexts) Raise(*context, IBV_EVENT_DEVICE_FATAL);
}

void Fabric::ChangeMac(const std::string& device) { ++Named(state_->nics, device).mac; }

void Fabric::SetGids(const std::string& device, std::vector<Gid> gids) {
  Nic& nic = Named(state_->nics, device);
  nic.gids.clear();
  for (const Gid& gid : gids) nic.gids.push_back(ParseGid(gid.address));
  nic.spec.gids = std::move(gids);
  Index(nic);
  for (Context* context : nic.contexts) Raise(*context, IBV_EVENT_GID_CHANGE);
}

void Fabric::SetLid(const std::string& device, std::uint16_t lid) {
  Nic& nic = Named(state_->nics, device);
  nic.lid = lid;
  Index(nic);
  for (Context* context : nic.contexts) Raise(*context, IBV_EVENT_LID_CHANGE);
}

void Fabric::SetPartitions(const std::string& device, std::vector<std::uint16_t> keys) {
  Nic& nic = Named(state_->nics, device);
  nic.spec.partitions = std::move(keys);
  for (Context* context : nic.contexts) Raise(*context, IBV_EVENT_PKEY_CHANGE);
}

void Fabric::KeepTime() { state_->keeps_time = true; }
Duration Fabric::TakeTimeSpent() { return std::exchange(state_->spent, {}); }

ib::System Fabric::system() {
  const auto start = [&fabric = *state_](ib::ControlThread& thread) {
    const test::SpareAllocations model;
    return Result<std::unique_ptr<ib::ControlThread::Runner>>(
        std::make_unique<ModelRunner>(fabric, thread));
  };
  const auto lockable = [&fabric = *state_]() -> std::optional<std::uint64_t> {
    const std::size_t limit = fabric.faults.memlock_bytes;
    if (limit == SIZE_MAX) return fabric.faults.memlock_bytes_each;
    return limit - std::min(limit, fabric.tally.pinned_bytes);
  };
  return {.start = start, .launch = std::launch::deferred, .lockable = lockable};
}

bool Fabric::TakeActivity() { return std::exchange(state_->active, false); }

core::Instant Fabric::next_arrival() const {
  core::Instant next = state_->delayed.empty() ? core::kNever : state_->delayed.begin()->first;
  if (!state_->keeps_time) return next;
  if (!state_->agenda.empty()) next = std::min(next, state_->agenda.begin()->first);
  for (const Qp* qp : state_->busy) {
    if (!qp->sends.empty()) next = std::min(next, qp->sends.front().done_at);
  }
  return next;
}

void Fabric::StopThread(std::size_t index, bool stopped) {
  if (!state_->tasks.contains(index)) return;
  state_->tasks.at(index).stopped = stopped;
  ScheduleTask(index, {});
}

void Fabric::ReplayDatagrams() {
  for (const Datagram& datagram : state_->datagrams) Deliver(datagram);
}

const Tally& Fabric::tally() const { return state_->tally; }
Faults& Fabric::faults() { return state_->faults; }

}  // namespace towline::model
