#include "core/worker/listener_core.h"

namespace towline::core {

ListenerCore::ListenerCore(Lobby& lobby, SharedHandler<std::unique_ptr<Caller>> handler)
    : context_(lobby.context), handler_(std::move(handler)) {
  doorway_.emplace(lobby, [this](std::unique_ptr<Caller> caller) { OnHello(std::move(caller)); });
}

Status ListenerCore::Listen(Transport& transport, std::string_view host_port) {
  Result<std::unique_ptr<Acceptor>> acceptor = transport.Listen(host_port, doorway_->handler());
  if (!acceptor.ok()) return acceptor.status();
  acceptor_ = *std::move(acceptor);
  address_ = acceptor_->address();
  port_ = acceptor_->port();
  context_.log(LogLevel::kInfo, "op=listen on %s", address_);
  return {};
}

void ListenerCore::Stop() {
  TaskQueue::Remove(*this);
  ListLink<ListenerCore>::Unlink();
  acceptor_.reset();
  doorway_.reset();
  unseen_.clear();
  // Last: the handler may own this listener's handle.
  const auto handler = std::move(handler_);
}

void ListenerCore::OnHello(std::unique_ptr<Caller> caller) {
  if (caller->hello().ticket) return caller->Refuse(Refusal::kWrongWorker);
  unseen_.push_back(std::move(caller));
  if (!TaskQueue::Linked(*this)) context_.tasks.PushBack(*this);
}

void ListenerCore::Run() {
  std::unique_ptr<Caller> caller = std::move(unseen_.front());
  unseen_.pop_front();
  if (!unseen_.empty()) context_.tasks.PushBack(*this);
  if (!caller->failure().ok()) return;
  const auto handler = handler_;
  (*handler)(std::move(caller));
}

}  // namespace towline::core
