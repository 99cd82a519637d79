#pragma once

#include "provider/access_format.h"
#include "provider/completions.h"
#include "provider/staging.h"
#include "provider/tags.h"

namespace towline::provider {

struct AtomicCall {
  AccessKind kind = AccessKind::kAtomic;
  fi_msg_atomic message{};
  BufferList<fi_ioc> compares{};
  BufferList<fi_ioc> results{};
};

// The reads, writes and atomics that an endpoint starts. Each completes with its peer's reply, and
// so at the level of FI_DELIVERY_COMPLETE. A call that throws std::bad_alloc has had no effect.
class Accesses {
 public:
  // With `in_order`, they take effect at each peer in the order of their calls.
  Accesses(Peers& peers, Completions& completions, Staging& staging, std::uint64_t capabilities,
           bool in_order)
      : peers_(peers),
        completions_(completions),
        staging_(staging),
        capabilities_(capabilities),
        in_order_(in_order) {}

  // `flags` has FI_READ or FI_WRITE.
  int Transfer(const fi_msg_rma& message, std::uint64_t flags);
  int Atomic(const AtomicCall& call, std::uint64_t flags);

 private:
  struct Access {
    // Takes as much of a remote range as the local buffers have bytes for.
    void AddRange(fi_rma_iov range);

    AccessHeader header;
    fi_addr_t peer = FI_ADDR_NOTAVAIL;
    void* context = nullptr;
    std::uint64_t data = 0;
    std::size_t length = 0;
    std::size_t covered = 0;  // By the ranges.
    absl::InlinedVector<fi_rma_iov, 1> ranges{};
    Pieces<Bytes> source{};  // A write's data, or an atomic's operands.
    Pieces<Bytes> compares{};
    Pieces<MutableBytes> results{};
  };

  int Start(Access& access, std::uint64_t flags);
  void Issue(Access& access, Peer& peer, std::uint64_t flags);
  void AwaitReply(Operations::Handle operation, const Completion& sent);

  Peers& peers_;
  Completions& completions_;
  Staging& staging_;
  const std::uint64_t capabilities_;
  const bool in_order_;
  Tag next_reply_tag_ = kFirstReplyTag;
};

}  // namespace towline::provider
