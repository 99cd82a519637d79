#include "provider/operations.h"

#include <rdma/fabric.h>

#include <algorithm>
#include <new>

namespace towline::provider {
namespace {

// The context of a send that will not be reported is ignored, by fi_msg(3): it may be any value.
bool MayBeCancelled(const Ticket& ticket) {
  const bool is_reported_send = (~ticket.flags & (FI_SEND | FI_COMPLETION)) == 0;
  return is_reported_send || (ticket.flags & FI_RECV) != 0;
}

}  // namespace

Operations::Handle Operations::Add(const Ticket& ticket, Request request, CompletionQueue& queue) {
  const auto operation = spare_.begin();
  fresh_.splice(fresh_.end(), spare_, operation);
  operation->ticket = ticket;
  operation->request = std::move(request);
  operation->room.emplace(queue);
  return operation;
}

void Operations::Remove(Handle operation) {
  operation->request = {};
  if (operation->access_request) operation->access_request = {};
  operation->room.reset();
  spare_.splice(spare_.begin(), operation->in_index ? indexed_ : fresh_, operation);
  if (const auto entry = std::exchange(operation->in_index, {})) index_.erase(*entry);
}

bool Operations::HasInjectLike(const Ticket& ticket) const {
  const auto alike = [&ticket](const Operation& other) {
    return (other.ticket.flags & FI_INJECT) != 0 && other.ticket.endpoint == ticket.endpoint &&
           other.ticket.tag == ticket.tag;
  };
  return std::ranges::any_of(indexed_, alike) || std::ranges::any_of(fresh_, alike);
}

void Operations::IndexFresh() try {
  while (!fresh_.empty()) {
    const auto operation = fresh_.begin();
    operation->in_index = index_.emplace(operation->ticket.context, operation);
    indexed_.splice(indexed_.end(), fresh_, operation);
  }
} catch (const std::bad_alloc&) {  // NOLINT(*-empty-catch): the rest are searched one by one.
}

void Operations::TryCancel(void* context) {
  if (context == nullptr) return;
  IndexFresh();
  const auto try_cancel = [context](Operation& operation) {
    return operation.ticket.context == context && MayBeCancelled(operation.ticket) &&
           operation.request.TryCancel();
  };
  for (auto [entry, end] = index_.equal_range(context); entry != end; ++entry) {
    if (try_cancel(*entry->second)) return;
  }
  for (Operation& operation : fresh_) {
    if (try_cancel(operation)) return;
  }
}

void Operations::CancelAll() {
  for (auto* operations : {&indexed_, &fresh_}) {
    for (Operation& operation : *operations) {
      if ((operation.ticket.flags & FI_INJECT) != 0) continue;
      operation.request.Cancel();
      operation.access_request.Cancel();
    }
  }
}

}  // namespace towline::provider
