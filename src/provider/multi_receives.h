#pragma once

#include <list>
#include <map>

#include "provider/completions.h"
#include "provider/pieces.h"

namespace towline::provider {

// The buffers of FI_MULTI_RECV, and the untagged receives that were posted behind one. Such a
// buffer keeps its place in the order while it takes many messages, which no receive of Towline's
// does. So they wait here, and a claim for each source says when there is a message to deal out.
class MultiReceives {
 public:
  // A buffer is given back once less than `minimum` is left of it.
  MultiReceives(Worker& worker, Completions& completions, const std::size_t& minimum)
      : worker_(worker), completions_(completions), minimum_(minimum) {}

  bool empty() const { return posted_.empty(); }

  // `from` is null for any source.
  [[gnu::noinline]] void Post(const Endpoint* from, Pieces<MutableBytes> pieces,
                              const Ticket& ticket);
  bool TryCancel(void* context);
  void Abandon();

 private:
  struct Buffer {
    Buffer(const Ticket& ticket, Pieces<MutableBytes> pieces, std::size_t minimum,
           CompletionQueue& queue)
        : ticket(ticket), pieces(std::move(pieces)), minimum(minimum), room(queue) {}

    bool takes_many() const { return (ticket.flags & FI_MULTI_RECV) != 0; }

    const Ticket ticket;
    const Pieces<MutableBytes> pieces;
    const std::size_t minimum;
    const CompletionQueue::Reservation room;
    EndpointId source = EndpointId::kNone;
    std::size_t used = 0;
    std::size_t receives_pending = 0;
    std::multimap<void*, std::list<Buffer>::iterator>::iterator in_index;
    std::optional<Status> end;  // Set once it takes no more.
  };
  using Handle = std::list<Buffer>::iterator;

  struct Source {
    Endpoint endpoint;  // Empty for any.
    Message claimed;
    Request claim;
    std::size_t buffers = 0;
  };

  // Calls `use` with the endpoint, or else the worker.
  auto On(Source& source, auto use) {
    return source.endpoint ? use(source.endpoint) : use(worker_);
  }
  void Watch(Source& source);
  static void Unwatch(Source& source);
  void DealOut(bool after_failure);
  // Returns whether the buffer could take more.
  bool Fill(Handle buffer);
  void Take(Handle buffer, Source& source, std::size_t length);
  void Retire(Handle buffer, Status cause);
  void Release(Handle buffer);
  void OnReceived(Handle buffer, Operations::Handle operation, const Completion& done);

  Worker& worker_;
  Completions& completions_;
  const std::size_t& minimum_;
  std::list<Buffer> posted_;
  std::multimap<void*, Handle> index_;  // Of those, by context.
  std::list<Buffer> retired_;           // Messages are still landing in them.
  std::map<EndpointId, Source> sources_;
};

}  // namespace towline::provider
