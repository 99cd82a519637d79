#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <vector>

#include "towline/request.h"

namespace towline::provider {

// What a completion needs to know of its call.
struct Ticket {
  void* context = nullptr;
  std::uint64_t flags = 0;   // The direction, the kind, and FI_COMPLETION if success is reported.
  std::size_t capacity = 0;  // Of a receive's buffers.
};

// An endpoint's pending operations. Their records are used again, and they are indexed by context
// only once something is cancelled, so that the usual operation allocates nothing.
class Operations {
 public:
  struct Operation;
  using Handle = std::list<Operation>::iterator;

  struct Operation {
    Ticket ticket;
    Request request;
    std::vector<std::byte> injected;
    std::optional<std::multimap<void*, Handle>::iterator> in_index;
  };

  Handle Add(const Ticket& ticket);
  void Remove(Handle operation);

  // Cancels one operation with that context, if nothing is lost by it.
  void TryCancel(void* context);
  // All that use the application's buffers.
  void CancelAll();

 private:
  std::list<Operation> spare_;
  std::list<Operation> fresh_;
  std::list<Operation> indexed_;
  std::multimap<void*, Handle> index_;
};

}  // namespace towline::provider
