#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "provider/descriptor.h"
#include "provider/fabric.h"

namespace towline::provider {

// It has only what the application writes: there are no connection events, and every control call
// ends before it returns.
class EventQueue : public Object<EventQueue, fid_eq> {
 public:
  EventQueue(Fabric& fabric, const fi_eq_attr& attributes, void* context);

  // Returns 0 or a negative FI_E*.
  int Open();

  std::lock_guard<std::mutex> Lock() { return std::lock_guard(mutex_); }
  int TryWait() { return events_.empty() ? 0 : -FI_EAGAIN; }

 private:
  struct Event {
    std::uint32_t kind = 0;
    std::vector<char> bytes;
  };

  ssize_t Read(std::uint32_t* kind, void* buffer, std::size_t size, std::uint64_t flags);
  ssize_t Await(std::uint32_t* kind, void* buffer, std::size_t size, int timeout_ms,
                std::uint64_t flags);
  ssize_t Write(std::uint32_t kind, const void* buffer, std::size_t size, std::uint64_t flags);
  int Control(int command, void* argument);

  Hold<Fabric> fabric_;
  const bool may_wait_;
  std::mutex mutex_;
  std::deque<Event> events_;
  Descriptor count_;  // An eventfd, which is readable while there are events.
};

}  // namespace towline::provider
