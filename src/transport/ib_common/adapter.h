#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/event_loop.h"
#include "core/base/intrusive_list.h"
#include "core/base/runtime.h"
#include "core/base/unique_fd.h"
#include "transport/ib_common/connector.h"
#include "transport/ib_common/memory.h"

namespace towline::ib {

// What a worker's RDMA transports share on one port: the device and its events, the registered
// memory, and the control thread. They also end together.
//
// A lack of memory can interrupt any change, on either thread, and nothing is repaired afterwards.
// The adapter halts: the device lets go of the application's buffers, the control thread falls
// silent, so that peers see a loss, and no transport is polled again (G8).
class Adapter : public std::enable_shared_from_this<Adapter> {
 public:
  // Among the ports of its worker.
  struct Place {
    std::uint8_t number = 0;
    std::shared_ptr<Adapter> first{};  // Null for the first itself, which has the rest.
    core::UniqueFd claim{};
    bool has_others = false;
    std::vector<PortAddress> others{};  // Those that were usable at the start.
  };

  static Result<std::shared_ptr<Adapter>> Open(core::Runtime& runtime, core::EventLoop& loop,
                                               const System& system, const Port& port, Place place);
  Adapter(core::Runtime& runtime, core::EventLoop& loop, System system,
          std::unique_ptr<Device> device, Place place);
  Status Start();

  // As DeviceKey::port.
  std::uint8_t number() const { return place_.number; }
  // Of the first port's. The last returns all that are open, having opened those that it can.
  bool has_other_ports() const { return place_.has_others; }
  const std::vector<PortAddress>& other_addresses() const { return place_.others; }
  std::vector<std::shared_ptr<Adapter>> OpenOthers();

  core::Runtime& runtime() const { return runtime_; }
  core::EventLoop& loop() const { return loop_; }
  const System& system() const { return system_; }
  const Device& device() const { return *device_; }
  Memory& memory() { return memory_; }
  Connector& connector() { return connector_; }

  // From now on, the transport must call Shutdown before it is destroyed.
  void Add(Transport& transport);
  // Waits a moment for all closed lanes to deliver their last bytes, which nobody could repeat once
  // we are gone. Then stops the control thread, and resets the connections that are left.
  void Shutdown();

  // Not OK once the device has failed, or it has halted.
  const Status& status() const { return status_; }
  // Adds what is known here of a lane's failure.
  Status Explain(const Status& failure) const;

  // For core::Transport::Halt.
  void Halt() noexcept;
  // As of the events that have been taken.
  bool port_down() const { return port_down_; }
  bool halted() const { return halted_; }
  // For any thread. The worker fails when it next polls.
  void ReportOutOfMemory() noexcept;
  // Before a poll or a sleep. It throws what was reported, as if that had happened just now.
  bool MayPoll() {
    if (report_.load(std::memory_order_relaxed) != nullptr) [[unlikely]] {
      TakeReport();
    }
    return !halted_;
  }
  // For work in a call that must not throw. If memory runs out, this halts and returns false.
  bool Attempt(const auto& work) noexcept {
    try {
      work();
      return true;
    } catch (const std::bad_alloc&) {
      Halt();
      ReportOutOfMemory();
      return false;
    }
  }

  // A completion can overtake the event that explains it, so these three take the device's events
  // first, which may fail any lane.
  //
  // For a queue pair that flushes its work although none of it has failed. Ask before destroying
  // it, which discards its events.
  Status CauseOfFlush(std::uint32_t queue_pair);
  bool IsPortDown();
  // How often the port has gone down.
  std::uint32_t CountOutages();

 private:
  // A peer can cause such events at will, with a wrong key.
  static constexpr std::size_t kRememberedFailures = 256;

  void Report(const char* failure) noexcept;
  void TakeReport();
  void TakeDeviceEvents();
  void OnPortEvent(Device::Event::Kind kind);
  void FailDevice(const char* why);
  void Linger();

  core::Runtime& runtime_;
  core::EventLoop& loop_;
  const System system_;
  const Place place_;
  const std::unique_ptr<Device> device_;
  Memory memory_{*device_, runtime_, place_.number,
                 place_.first == nullptr ? nullptr : &place_.first->memory_};
  // By name. A port keeps its number, which counts from 1 here, even if no transport stays on it.
  std::vector<std::pair<std::string, std::weak_ptr<Adapter>>> others_;
  core::IntrusiveList<Transport, Adapter> transports_;
  core::FdWatcher watcher_;
  std::deque<Device::Event> queue_failures_;  // Newest first.
  std::uint32_t outages_ = 0;
  bool port_down_ = false;
  bool halted_ = false;
  std::uint32_t changes_seen_ = 0;  // As Device::changes.
  // A failure that some thread has met, and that the worker has yet to act on.
  std::atomic<const char*> report_ = nullptr;
  Status status_;
  Connector connector_{*this};
};

// Gives the RDMA drivers of one worker the same Adapter for its first port.
class AdapterSource {
 public:
  explicit AdapterSource(System system = {}) : system_(std::move(system)) {}

  using Opened = Result<std::unique_ptr<core::Transport>>;
  // Calls `open` with the adapter that another transport of that worker has. If there is none, it
  // tries each usable port in turn, the best first.
  Opened OpenTransport(core::Runtime& runtime, core::EventLoop& loop,
                       absl::FunctionRef<Opened(std::shared_ptr<Adapter>)> open);

 private:
  const System system_;
  std::weak_ptr<Adapter> adapter_;
};

}  // namespace towline::ib
