#include "provider/event_queue.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "provider/deadline.h"
#include "provider/errors.h"

namespace towline::provider {

EventQueue::EventQueue(Fabric& fabric, const fi_eq_attr& attributes, void* context)
    : Object(FI_CLASS_EQ, context, &with_control<&EventQueue::Control>),
      fabric_(fabric),
      may_wait_(attributes.wait_obj != FI_WAIT_NONE) {
  static constinit fi_ops_eq table = {
      .size = sizeof table,
      .read = Entry<&EventQueue::Read>::Call,
      .readerr = [](auto...) -> ssize_t { return -FI_EAGAIN; },
      .write = Entry<&EventQueue::Write>::Call,
      .sread = Entry<&EventQueue::Await>::Call,
      .strerror = [](fid_eq*, auto... rest) { return DescribeError(rest...); }};
  ops = &table;
}

int EventQueue::Open() {
  return count_.Adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK | EFD_SEMAPHORE));
}

ssize_t EventQueue::Read(std::uint32_t* kind, void* buffer, std::size_t size, std::uint64_t flags) {
  if (events_.empty()) return -FI_EAGAIN;
  const Event& event = events_.front();
  if (size < event.bytes.size()) return -FI_ETOOSMALL;
  const ssize_t length = std::ssize(event.bytes);
  if (kind != nullptr) *kind = event.kind;
  std::ranges::copy(event.bytes, static_cast<char*>(buffer));
  if ((flags & FI_PEEK) == 0) {
    events_.pop_front();
    eventfd_t one = 0;
    eventfd_read(count_.get(), &one);
  }
  return length;
}

ssize_t EventQueue::Await(std::uint32_t* kind, void* buffer, std::size_t size, int timeout_ms,
                          std::uint64_t flags) {
  const Deadline deadline(timeout_ms);
  for (bool undisturbed = true; events_.empty() && undisturbed;) {
    pollfd news{.fd = count_.get(), .events = POLLIN};
    mutex_.unlock();
    undisturbed = poll(&news, 1, deadline.left_ms()) > 0;
    mutex_.lock();
  }
  return Read(kind, buffer, size, flags);
}

ssize_t EventQueue::Write(std::uint32_t kind, const void* buffer, std::size_t size, std::uint64_t) {
  const std::span bytes(static_cast<const char*>(buffer), size);
  events_.push_back({kind, {bytes.begin(), bytes.end()}});
  eventfd_write(count_.get(), 1);
  return std::ssize(bytes);
}

int EventQueue::Control(int command, void* argument) {
  if (command != FI_GETWAIT && command != FI_GETWAITOBJ) return -FI_ENOSYS;
  if (!may_wait_) return -FI_ENODATA;
  if (command == FI_GETWAIT) {
    *static_cast<int*>(argument) = count_.get();
  } else {
    *static_cast<fi_wait_obj*>(argument) = FI_WAIT_FD;
  }
  return 0;
}

}  // namespace towline::provider
