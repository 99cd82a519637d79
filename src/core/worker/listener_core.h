#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "core/base/task.h"
#include "core/worker/caller.h"

namespace towline::core {

// What a Listener handle owns. As a task, it shows the application its callers.
class ListenerCore final : public Task, public ListLink<ListenerCore> {
 public:
  ListenerCore(Lobby& lobby, SharedHandler<std::unique_ptr<Caller>> handler);

  Status Listen(Transport& transport, std::string_view host_port);
  // Frees the port, and drops the callers that the application has not seen.
  void Stop();

  Context& context() const { return context_; }
  const std::string& address() const { return address_; }
  std::uint16_t port() const { return port_; }

 private:
  void OnHello(std::unique_ptr<Caller> caller);
  void Run() override;
  void Discard() override {}

  Context& context_;
  SharedHandler<std::unique_ptr<Caller>> handler_;
  std::deque<std::unique_ptr<Caller>> unseen_;
  std::optional<Doorway> doorway_;
  std::unique_ptr<Acceptor> acceptor_;
  std::string address_;
  std::uint16_t port_ = 0;
};

}  // namespace towline::core
