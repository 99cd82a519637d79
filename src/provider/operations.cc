#include "provider/operations.h"

#include <rdma/fabric.h>

namespace towline::provider {

Operations::Handle Operations::Add(const Ticket& ticket) {
  if (spare_.empty()) spare_.emplace_back();
  const auto operation = spare_.begin();
  fresh_.splice(fresh_.end(), spare_, operation);
  operation->ticket = ticket;
  return operation;
}

void Operations::Remove(Handle operation) {
  operation->request = {};
  spare_.splice(spare_.begin(), operation->in_index ? indexed_ : fresh_, operation);
  if (const auto entry = std::exchange(operation->in_index, {})) index_.erase(*entry);
}

void Operations::TryCancel(void* context) {
  while (!fresh_.empty()) {
    const auto operation = fresh_.begin();
    operation->in_index = index_.emplace(operation->ticket.context, operation);
    indexed_.splice(indexed_.end(), fresh_, operation);
  }
  for (auto [entry, end] = index_.equal_range(context); entry != end; ++entry) {
    if (entry->second->request.TryCancel()) return;
  }
}

void Operations::CancelAll() {
  for (auto* operations : {&indexed_, &fresh_}) {
    for (Operation& operation : *operations) {
      if ((operation.ticket.flags & FI_INJECT) == 0) operation.request.Cancel();
    }
  }
}

}  // namespace towline::provider
