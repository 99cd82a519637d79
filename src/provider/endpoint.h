#pragma once

#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>

#include <array>
#include <optional>

#include "provider/accesses.h"
#include "provider/responder.h"
#include "provider/transfers.h"

namespace towline::provider {

// Flags of our own, in bits that libfabric leaves to providers.
inline constexpr std::uint64_t kPlainCall = std::uint64_t{1} << 60;  // It takes the default flags.
inline constexpr std::uint64_t kSilentCall = std::uint64_t{1} << 61;
inline constexpr std::uint64_t kInjectCall = FI_INJECT | kSilentCall;

// An FI_EP_RDM endpoint is a worker.
class RdmEndpoint final : public Object<RdmEndpoint, fid_ep>, Domain::Member {
 public:
  RdmEndpoint(Domain& domain, const fi_info& info, void* context);

  Status Open(const fi_info& info);

  Domain::Guard Lock() { return domain_->Lock(); }

  // Every call that moves data comes to one of these. The first two have FI_MSG or FI_TAGGED among
  // their flags, and the third FI_READ or FI_WRITE.
  ssize_t Send(const fi_msg_tagged& message, std::uint64_t flags);
  ssize_t Receive(const fi_msg_tagged& message, std::uint64_t flags);
  ssize_t Transfer(const fi_msg_rma& message, std::uint64_t flags);
  ssize_t Atomic(const AtomicCall& call, std::uint64_t flags);

 private:
  struct Direction {
    std::uint64_t Effective(std::uint64_t flags) const;
    CompletionQueue* queue_or_null() const { return queue ? &**queue : nullptr; }

    std::uint64_t defaults = 0;
    std::optional<Hold<CompletionQueue>> queue;
    bool selective = false;
  };

  // What it has once it is enabled.
  struct Enabled {
    Enabled(RdmEndpoint& owner, const Bindings& bindings);

    Completions completions;
    Staging staging;
    Transfers transfers;
    Accesses accesses;
    Responder responder;
  };

  static fi_ops* Calls();

  Worker& worker() override { return worker_; }
  void OnRevoked(const MemoryRegion& region) override {
    if (enabled_) enabled_->responder.OnRevoked(region);
  }

  int Bind(::fid* other, std::uint64_t flags);
  int BindQueue(CompletionQueue& queue, std::uint64_t flags);
  int BindCounter(Counter& counter, std::uint64_t flags);
  int Control(int command, void* argument);
  int GetOption(int level, int name, void* value, std::size_t* size);
  int SetOption(int level, int name, const void* value, std::size_t size);
  int Enable();
  // Those of its queues and counters. One may come twice.
  absl::InlinedVector<WaitObject*, 2 + Bindings::kCounters> WaitObjects() const;
  int GetName(void* name, std::size_t* size);
  ssize_t Cancel(void* context);
  void Shut() noexcept;
  void AwaitPeers();

  Hold<Domain> domain_;
  const std::uint64_t capabilities_;
  const bool accesses_in_order_;
  std::size_t min_multi_receive_ = 64;
  Address name_;
  std::optional<ServiceName> service_;
  Direction transmits_;
  Direction receives_;
  std::array<std::optional<Hold<Counter>>, Bindings::kCounters> counters_;
  Worker worker_;
  Listener name_service_;
  std::optional<Peers> peers_;
  std::optional<Enabled> enabled_;
};

// The tables of fi_msg(3), fi_tagged(3), fi_rma(3) and fi_atomic(3).
fi_ops_msg* MessageTable();
fi_ops_tagged* TaggedTable();
fi_ops_rma* RmaTable();
fi_ops_atomic* AtomicTable();

}  // namespace towline::provider
