#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/functional/any_invocable.h"
#include "core/base/event_loop.h"
#include "core/base/hash_table.h"
#include "core/base/unique_fd.h"
#include "core/lane/lane.h"
#include "transport/ip/socket_address.h"

namespace towline::ip {

// Tells by which network interface the kernel reaches a peer, and when an interface goes down or
// up.
class LinkMonitor {
 public:
  struct Egress {
    core::Link link;
    std::string interface{};  // Empty for loopback, or if the kernel cannot be asked.
    bool is_local = false;    // The address is one of our own.
  };
  // Called while the worker polls, with the Link::id, and perhaps with no change.
  using Handler = absl::AnyInvocable<void(std::uint32_t link, bool up)>;

  LinkMonitor(core::EventLoop& loop, Handler handler) : loop_(loop), handler_(std::move(handler)) {}

  // None if there is no route. The first call for a peer beyond loopback starts the watch.
  std::optional<Egress> EgressTo(const SocketAddress& peer);

 private:
  bool Open();
  Egress Describe(std::uint32_t index);
  void ReadEvents();

  core::EventLoop& loop_;
  Handler handler_;
  core::UniqueFd queries_;
  core::UniqueFd events_;
  core::FdWatcher watcher_;
  core::FlatMap<std::uint32_t, Egress> known_;  // Asking a driver for its speed can take long.
};

}  // namespace towline::ip
