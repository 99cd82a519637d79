#pragma once

#include <rdma/fi_atomic.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_rma.h>

#include <mutex>
#include <unordered_map>
#include <vector>

#include "provider/fabric.h"
#include "towline/worker.h"

namespace towline::provider {

class MemoryRegion;
class WaitObject;

// One lock guards a domain and all that was opened in it, so any thread may make any call. With
// FI_THREAD_DOMAIN the application does that itself.
class Domain : public Object<Domain, fid_domain> {
 public:
  using Guard = std::lock_guard<Domain>;

  // An enabled endpoint.
  class Member {
   public:
    virtual Worker& worker() = 0;
    // When it returns, nothing touches that memory for a peer.
    virtual void OnRevoked(const MemoryRegion& region) = 0;

   protected:
    ~Member() = default;
  };

  Domain(Fabric& fabric, const fi_info& info, void* context);

  Guard Lock() { return Guard(*this); }
  void lock() {
    if (is_shared_) mutex_.lock();
  }
  void unlock() {
    if (!armed_.empty()) Rearm();
    if (is_shared_) mutex_.unlock();
  }

  std::uint32_t api_version() const { return fabric_->api_version; }
  std::uint32_t address_format() const { return address_format_; }
  // Any of them.
  bool offers(std::uint64_t capabilities) const { return (capabilities_ & capabilities) != 0; }
  // FI_MR_BASIC: peers use our keys, and virtual addresses.
  bool has_basic_regions() const { return has_basic_regions_; }
  std::uint64_t NewKey() { return ++last_key_; }
  // Those that peers may access, by key.
  std::unordered_map<std::uint64_t, MemoryRegion*>& regions() { return regions_; }

  // Those that return an int return 0 or a negative FI_E*.
  int Join(Member& member);
  void Leave(Member& member);
  const std::vector<Member*>& members() const { return members_; }
  // Has `driver` make progress on all members, later ones too.
  int DriveEndpointsBy(WaitObject& driver);

  // A call that was answered with -FI_EAGAIN may succeed after any progress, and no completion says
  // so. Therefore that progress is counted, and fi_trywait refuses once for each.
  void OnCallRefused() { has_refused_call_ = true; }
  void Progress(Worker& worker) {
    if (worker.Progress() && has_refused_call_) InviteRetries();
  }
  std::uint64_t invitations() const { return invitations_; }

  std::vector<WaitObject*>& armed() { return armed_; }
  void Forget(WaitObject& object);

 private:
  [[gnu::noinline]] void Rearm();
  [[gnu::noinline]] void InviteRetries();

  int OpenAddressVector(fi_av_attr* attributes, fid_av** vector, void* context);
  int OpenCompletionQueue(fi_cq_attr* attributes, fid_cq** queue, void* context);
  int OpenCounter(fi_cntr_attr* attributes, fid_cntr** counter, void* context);
  int OpenEndpoint(fi_info* info, fid_ep** endpoint, void* context);
  int Register(const fi_mr_attr* attributes, std::uint64_t flags, fid_mr** region);

  Hold<Fabric> fabric_;
  const std::uint64_t capabilities_;
  const std::uint32_t address_format_;
  const bool is_shared_;
  const bool has_basic_regions_;
  std::mutex mutex_;
  std::vector<WaitObject*> armed_;
  std::vector<WaitObject*> drivers_;
  std::vector<Member*> members_;
  std::unordered_map<std::uint64_t, MemoryRegion*> regions_;
  std::uint64_t last_key_ = 0;
  bool has_refused_call_ = false;
  std::uint64_t invitations_ = 0;
};

}  // namespace towline::provider
