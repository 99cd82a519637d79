#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "core/base/event_loop.h"
#include "core/base/log.h"
#include "transport/ib_common/completion_queue.h"

namespace towline::ib {

// Puts a device and its completion queues into a worker's event loop, and keeps track of its
// health.
class DeviceWatch {
 public:
  class Observer {
   public:
    virtual void OnDeviceFailed(const Status& cause) = 0;
    virtual void OnQueueDrained(std::uint32_t /*queue_pair*/) {}

   protected:
    ~Observer() = default;
  };

  DeviceWatch(core::Log& log, const Device& device, Observer& observer)
      : log_(log), device_(device), observer_(observer) {}

  Status Start(core::EventLoop& loop, std::initializer_list<CompletionQueue*> queues);

  // Not OK once the device has failed.
  const Status& status() const { return status_; }
  // Adds what is known here of a lane's failure.
  Status Explain(const Status& failure) const;

 private:
  void OnEvents();

  core::Log& log_;
  const Device& device_;
  Observer& observer_;
  std::vector<core::FdWatcher> watchers_;
  bool port_down_ = false;
  Status status_;
};

}  // namespace towline::ib
