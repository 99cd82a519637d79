#include "provider/wait_object.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>

namespace towline::provider {

WaitObject::~WaitObject() {
  const auto lock = domain_.Lock();
  domain_.Forget(*this);
}

int WaitObject::Watch(Worker& worker) {
  if (std::ranges::find(workers_, &worker) != workers_.end()) return 0;
  workers_.push_back(&worker);
  return epoll_.is_open() ? Listen(worker.fd()) : 0;
}

void WaitObject::Unwatch(Worker& worker) {
  if (std::erase(workers_, &worker) != 0 && epoll_.is_open()) {
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, worker.fd(), nullptr);
  }
}

int WaitObject::Listen(int fd) {
  epoll_event event{.events = EPOLLIN};
  return epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) == 0 || errno == EEXIST ? 0 : -errno;
}

// After a failure, the next call does what is left.
int WaitObject::Open() {
  if (listening_) return 0;
  int error = alarm_.is_open() ? 0 : alarm_.Adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (error == 0 && !epoll_.is_open()) error = epoll_.Adopt(epoll_create1(EPOLL_CLOEXEC));
  if (error == 0) error = Listen(alarm_.get());
  for (const Worker* worker : workers_) {
    if (error == 0) error = Listen(worker->fd());
  }
  listening_ = error == 0;
  return error;
}

int WaitObject::Control(int command, void* argument) {
  if (command != FI_GETWAIT && command != FI_GETWAITOBJ) return -FI_ENOSYS;
  if (kind_ == FI_WAIT_NONE) return -FI_ENODATA;
  if (command == FI_GETWAITOBJ) {
    *static_cast<fi_wait_obj*>(argument) = FI_WAIT_FD;
    return 0;
  }
  if (const int error = Open(); error != 0) return error;
  *static_cast<int*>(argument) = epoll_.get();
  return 0;
}

bool WaitObject::ArmWorkers() { return std::ranges::all_of(workers_, &Worker::Arm); }

int WaitObject::Arm() {
  if (const int error = Open(); error != 0) return error;
  if (!ArmWorkers()) return -FI_EAGAIN;
  if (polling_ && !armed_) return -FI_EAGAIN;  // The alarm has rung, and is that thread's.
  if (!armed_) domain_.armed().push_back(this);
  armed_ = true;
  eventfd_t rings = 0;
  if (!polling_) eventfd_read(alarm_.get(), &rings);
  return 0;
}

void WaitObject::RingArmed() {
  armed_ = false;
  std::erase(domain_.armed(), this);
  eventfd_write(alarm_.get(), 1);
}

int WaitObject::Sleep(const Deadline& deadline) {
  const std::uint64_t signals = signals_seen_;
  if (polling_) {
    poll_ended_.wait_until(domain_, deadline.end());
  } else if (const int error = Poll(deadline); error != 0) {
    return error;
  }
  return signals_seen_ == signals ? 0 : -FI_EINTR;
}

int WaitObject::Poll(const Deadline& deadline) {
  const int armed = Arm();
  if (armed != 0 && armed != -FI_EAGAIN) return armed;
  // Arm has reset the alarm, so a Signal that this test misses will ring it.
  const bool sleep = armed == 0 && !signalled_;
  pollfd news{.fd = epoll_.get(), .events = POLLIN};
  polling_ = true;
  domain_.unlock();  // Even if there is work, which might otherwise shut other threads out.
  const bool interrupted = sleep && poll(&news, 1, deadline.left_ms()) < 0;
  domain_.lock();
  polling_ = false;
  if (signalled_.exchange(false)) ++signals_seen_;
  poll_ended_.notify_all();
  return interrupted ? -FI_EINTR : 0;
}

void WaitObject::Signal() {
  signalled_ = true;
  if (alarm_.is_open()) eventfd_write(alarm_.get(), 1);
}

}  // namespace towline::provider
