#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

namespace towline::provider {

// Owns a file descriptor, once it is given one. Any thread may read its number.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (is_open()) close(fd_);
  }

  bool is_open() const { return fd_ >= 0; }
  int get() const { return fd_; }

  // Takes the result of a system call. Returns 0 or a negative FI_E*.
  int Adopt(int fd) {
    if (fd < 0) return -errno;
    if (fd > STDERR_FILENO) {
      fd_ = fd;
      return 0;
    }
    // A standard descriptor was closed, and the application's output must not come here.
    const int error = Adopt(fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
    close(fd);
    return error;
  }

 private:
  std::atomic<int> fd_ = -1;
};

}  // namespace towline::provider
