#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/base/task.h"
#include "core/worker/accept_queue.h"

namespace towline::core {

// What a Listener handle owns. As a task, it shows the application its dialers.
class ListenerCore final : public Task, public ListLink<ListenerCore> {
 public:
  // How other workers' threads hand their callers to a listener that has no port. A socket moves as
  // it is. On any other transport the caller is told to dial again, at these contacts.
  struct Inbox {
    const std::vector<Contact> contacts;
    const Referral referral;
    std::mutex mutex{};                // For the rest.
    ListenerCore* listener = nullptr;  // Null once stopped. Only its own worker may follow it.
    std::deque<std::unique_ptr<DetachedConnection>> in_transit{};
  };

  explicit ListenerCore(AcceptContext& accept_context);
  ~ListenerCore();

  // Before the worker next polls.
  void SetHandler(SharedHandler<std::unique_ptr<IncomingConnection>> handler) {
    handler_ = std::move(handler);
  }

  // Dialers first reach it over `bootstrap`, and move to the best of `better` that they can use.
  Status Listen(Transport& bootstrap, std::string_view host_port, std::string_view scheme,
                std::span<Transport* const> better);
  // In place of that. `transports` are the worker's, best first.
  Status ListenWithoutPort(Transport& bootstrap, std::span<Transport* const> transports);
  // Null if it has a port.
  const std::shared_ptr<Inbox>& inbox() const { return inbox_; }
  // On its own worker: takes the oldest connection that is in transit, if it has not stopped.
  static void AttachNext(Inbox& inbox);
  // Frees the port, and drops the dialers that the application has not seen.
  void Stop();

  Context& context() const { return context_; }
  const std::string& address() const { return address_; }
  std::uint16_t port() const { return port_; }

 private:
  void Attach(DetachedConnection& connection);
  void CloseInbox();
  Status AcceptReferrals(std::span<Transport* const> transports);
  std::vector<Contact> referral_contacts() const;
  void OnHello(std::unique_ptr<IncomingConnection> incoming);
  [[nodiscard]] bool MayStay(IncomingConnection& incoming) const;
  void Run() override;
  void Discard() override {}

  AcceptContext& accept_context_;
  Context& context_;
  SharedHandler<std::unique_ptr<IncomingConnection>> handler_;
  std::deque<std::unique_ptr<IncomingConnection>> unseen_;
  std::optional<AcceptQueue> accept_queue_;
  Transport* bootstrap_ = nullptr;
  std::unique_ptr<Acceptor> acceptor_;
  std::vector<std::unique_ptr<Acceptor>> better_;
  Referral referral_;  // Which a dialer must bring to any of better_.
  std::shared_ptr<Inbox> inbox_;
  std::string address_;
  std::uint16_t port_ = 0;
};

}  // namespace towline::core
