#pragma once

#include <rdma/fi_tagged.h>

#include <unordered_map>

#include "provider/completions.h"
#include "provider/multi_receives.h"
#include "provider/staging.h"

namespace towline::provider {

// An enabled endpoint's sends and receives. In each call `flags` has FI_MSG or FI_TAGGED, and
// FI_COMPLETION if success is to be reported. A call gets all the memory that it needs before it
// starts anything, so one that throws std::bad_alloc has had no effect.
class Transfers {
 public:
  Transfers(Worker& worker, Peers& peers, Completions& completions, Staging& staging,
            std::uint64_t capabilities, const std::size_t& min_multi_receive)
      : worker_(worker),
        peers_(peers),
        completions_(completions),
        staging_(staging),
        capabilities_(capabilities),
        multi_receives_(worker, completions, min_multi_receive) {}

  int Send(const fi_msg_tagged& message, std::uint64_t flags);
  int Receive(const fi_msg_tagged& message, std::uint64_t flags);
  void Cancel(void* context);
  // Drops the messages that it has claimed, and claims no more.
  void Abandon();

 private:
  int Inject(Peer& peer, const Pieces<Bytes>& pieces, const SendOptions& options,
             const Ticket& ticket);
  bool MayInject(Peer& peer, const Ticket& ticket) const;
  // `source` is the worker or an endpoint.
  int Match(auto& source, TagMatch match, const Pieces<MutableBytes>& pieces, std::uint64_t flags,
            const Ticket& ticket);
  int Peek(auto& source, TagMatch match, std::uint64_t flags, const Ticket& ticket);
  int ReceiveClaimed(const Pieces<MutableBytes>& pieces, std::uint64_t flags, const Ticket& ticket);

  Worker& worker_;
  Peers& peers_;
  Completions& completions_;
  Staging& staging_;
  const std::uint64_t capabilities_;
  MultiReceives multi_receives_;
  std::unordered_map<void*, Message> claimed_;  // By context.
};

}  // namespace towline::provider
