// rc://host:port, over rdma_cm: a listener at an IP address and port tells callers its contact.
//
// It is rdma_cm's service resolution (SIDR), one request and one reply. The connection itself is
// then set up like any other, so there is one handshake to get right, and no CM state to outlive
// it.
#pragma once

#include <rdma/rdma_cma.h>

#include <memory>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "core/base/event_loop.h"
#include "transport/ib_common/verbs.h"
#include "transport/ip/socket_address.h"

namespace towline::rc {

class CmResolver {
 public:
  // Called once, while the worker polls. It may destroy the resolver.
  using OnContact = absl::AnyInvocable<void(Result<std::vector<std::byte>>)>;

  static Result<std::unique_ptr<CmResolver>> Listen(core::EventLoop& loop,
                                                    const ip::SocketAddress& address,
                                                    std::vector<std::byte> contact);
  static Result<std::unique_ptr<CmResolver>> Ask(core::EventLoop& loop,
                                                 const ip::SocketAddress& address,
                                                 OnContact on_contact);

  ip::SocketAddress local_address() const;
  // Empty if it listens on all.
  std::string device() const;

 private:
  struct Closer {
    void operator()(rdma_event_channel* channel) const;
    void operator()(rdma_cm_id* id) const;
  };

  static Result<std::unique_ptr<CmResolver>> Open(core::EventLoop& loop,
                                                  const ip::SocketAddress& address);

  // False, with errno, on failure.
  bool CreateId();
  void OnReadable();
  void Answer(rdma_cm_id& caller) const;
  void Advance(rdma_cm_event_type event, int status, Bytes data);

  std::unique_ptr<rdma_event_channel, Closer> channel_;
  std::unique_ptr<rdma_cm_id, Closer> id_;
  core::FdWatcher watcher_;
  std::vector<std::byte> contact_;
  OnContact on_contact_;
};

}  // namespace towline::rc
