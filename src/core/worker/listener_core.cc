#include "core/worker/listener_core.h"

#include "core/base/random.h"

namespace towline::core {

ListenerCore::ListenerCore(AcceptContext& accept_context)
    : accept_context_(accept_context), context_(accept_context.context) {
  accept_queue_.emplace(accept_context, [this](std::unique_ptr<IncomingConnection> incoming) {
    OnHello(std::move(incoming));
  });
}

ListenerCore::~ListenerCore() { CloseInbox(); }

Status ListenerCore::Listen(Transport& bootstrap, std::string_view host_port,
                            std::string_view scheme, std::span<Transport* const> better) {
  Result<std::unique_ptr<Acceptor>> acceptor =
      bootstrap.Listen(host_port, accept_queue_->HandlerFor(bootstrap));
  if (!acceptor.ok()) return acceptor.status();
  if (Status status = AcceptReferrals(better); !status.ok()) return status;
  bootstrap_ = &bootstrap;
  acceptor_ = *std::move(acceptor);
  address_ = std::string(scheme) + acceptor_->address();
  port_ = acceptor_->port();
  context_.log(LogLevel::kInfo, "op=listen on %s", address_);
  return {};
}

Status ListenerCore::ListenWithoutPort(Transport& bootstrap,
                                       std::span<Transport* const> transports) {
  std::vector<Transport*> dialled(transports.begin(), transports.end());
  if (bootstrap.can_attach()) std::erase(dialled, bootstrap_ = &bootstrap);
  if (Status status = AcceptReferrals(dialled); !status.ok()) return status;
  std::vector<Contact> contacts = referral_contacts();
  contacts.resize(std::min(contacts.size(), kMaxContacts));
  inbox_ = std::make_shared<Inbox>(std::move(contacts), referral_);
  inbox_->listener = this;
  return {};
}

Status ListenerCore::AcceptReferrals(std::span<Transport* const> transports) {
  if (Status status = transports.empty() ? Status() : DrawSecret(referral_); !status.ok()) {
    return status;
  }
  for (Transport* transport : transports) {
    Result<std::unique_ptr<Acceptor>> other =
        transport->Advertise(accept_queue_->HandlerFor(*transport));
    if (other.ok()) {
      better_.push_back(*std::move(other));
    } else if (context_.settings.transports.empty()) {
      context_.log(LogLevel::kWarning, "op=listen goes on without %s: %s", transport->name(),
                   other.status().ToString());
    } else {
      return other.status();
    }
  }
  return {};
}

std::vector<Contact> ListenerCore::referral_contacts() const {
  std::vector<Contact> contacts;
  for (const auto& acceptor : better_) {
    std::ranges::move(acceptor->contacts(), std::back_inserter(contacts));
  }
  return contacts;
}

// Their dialers see the connection drop, and come back to the port.
void ListenerCore::CloseInbox() {
  if (inbox_ == nullptr) return;
  const std::lock_guard lock(inbox_->mutex);
  inbox_->listener = nullptr;
  inbox_->in_transit.clear();
}

void ListenerCore::AttachNext(Inbox& inbox) {
  std::unique_lock lock(inbox.mutex);
  if (inbox.in_transit.empty()) return;
  ListenerCore& listener = *inbox.listener;
  const std::unique_ptr<DetachedConnection> connection = std::move(inbox.in_transit.front());
  inbox.in_transit.pop_front();
  lock.unlock();
  listener.Attach(*connection);
}

void ListenerCore::Attach(DetachedConnection& connection) {
  Result<LanePtr> lane = bootstrap_->AttachLane(*connection.lane);
  if (!lane.ok()) return accept_context_.LogFailure("a caller", lane.status());
  std::optional<Refusal> mismatch = connection.handshake.HandTo(accept_context_);
  if (!mismatch && accept_context_.wants_encryption() && !(*lane)->encrypted())
    mismatch = Refusal::kWrongSecret;
  ++connection.hello.moves;
  auto incoming = std::make_unique<IncomingConnection>(
      accept_context_, *bootstrap_, *std::move(lane), std::move(connection.handshake),
      std::move(connection.hello));
  if (mismatch) {
    constexpr const char* kWhy =
        "the worker that it was handed to has another secret or encryption";
    ++accept_context_.strangers_dropped;
    accept_context_.LogFailure(incoming->peer_name(), {Code::kAuthentication, kWhy});
    return incoming->Refuse(*mismatch);
  }
  if (accept_context_.unanswered > AcceptContext::kMaxUnanswered) {
    return incoming->Refuse(Refusal::kTryAgain);
  }
  OnHello(std::move(incoming));
}

void ListenerCore::Stop() {
  CloseInbox();
  TaskQueue::Remove(*this);
  ListLink<ListenerCore>::Unlink();
  acceptor_.reset();
  better_.clear();
  accept_queue_.reset();
  unseen_.clear();
  // Last: the handler may own this listener's handle.
  const auto handler = std::move(handler_);
}

void ListenerCore::OnHello(std::unique_ptr<IncomingConnection> incoming) {
  if (incoming->addressee().worker != WorkerId::kNone)
    return incoming->Refuse(Refusal::kWrongWorker);
  if (&incoming->transport() == bootstrap_) {
    if (!MayStay(*incoming)) return;
  } else if (incoming->hello().referral != referral_) {
    accept_context_.CountStranger(incoming->peer_name(), "it has not come by way of " + address_);
    return incoming->Refuse(Refusal::kWrongWorker);
  }
  unseen_.push_back(std::move(incoming));
  if (!TaskQueue::Linked(*this)) context_.tasks.PushBack(*this);
}

// If it may not, the dialer has been told to move or refused. So the application sees a dialer only
// on the lane that it will keep.
bool ListenerCore::MayStay(IncomingConnection& incoming) const {
  const std::vector<TransportId>& theirs = incoming.hello().transports;
  std::vector<Contact> contacts = incoming.Usable(referral_contacts());
  if (!contacts.empty()) {
    incoming.Move(std::move(contacts), referral_);
    return false;
  }
  if (context_.settings.Enables(bootstrap_->name()) &&
      (theirs.empty() || std::ranges::count(theirs, bootstrap_->id()) != 0)) {
    return true;
  }
  incoming.Refuse(Refusal::kNoTransport);
  return false;
}

void ListenerCore::Run() {
  std::unique_ptr<IncomingConnection> incoming = std::move(unseen_.front());
  unseen_.pop_front();
  // In this round still, or a busy worker would accept just one dialer in each.
  if (!unseen_.empty()) context_.tasks.PushFront(*this);
  if (!incoming->failure().ok()) return;
  const auto handler = handler_;
  (*handler)(std::move(incoming));
}

}  // namespace towline::core
