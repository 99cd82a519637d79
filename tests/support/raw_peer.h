// The far end of a TCP connection, played byte by byte.
#pragma once

#include <cstdint>
#include <optional>

#include "core/base/unique_fd.h"
#include "support/framed.h"
#include "support/testbed.h"

namespace towline::test {

// A loopback socket that listens, and accepts only when told to.
class RawListener {
 public:
  RawListener();

  int fd() const { return socket_.get(); }
  const std::string& host_port() const { return address_; }

 private:
  core::UniqueFd socket_;
  std::string address_;
};

// While it waits, the testbed's workers run.
class RawPeer {
 public:
  struct Frame {
    Buffer header;
    Buffer payload;
  };

  RawPeer(Testbed& bed, std::string_view host_port);
  RawPeer(Testbed& bed, const Listener& connect_to) : RawPeer(bed, connect_to.host_port()) {}
  RawPeer(Testbed& bed, const RawListener& accept_from);

  // Stops early if the other side hangs up.
  void Write(Bytes bytes);
  // Empty once the other side has hung up.
  std::optional<Frame> ReadFrame();
  core::Hello ReadHello();
  void AwaitHangUp();

  void HangUp() { socket_ = {}; }
  void Reset();

 private:
  bool Read(MutableBytes bytes);

  Testbed& bed_;
  core::UniqueFd socket_;
};

}  // namespace towline::test
