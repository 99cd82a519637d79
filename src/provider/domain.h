#pragma once

#include <rdma/fi_domain.h>

#include <mutex>
#include <span>
#include <vector>

#include "provider/fabric.h"
#include "towline/worker.h"

namespace towline::provider {

// One lock guards a domain and all that was opened in it, so any thread may make any call.
class Domain : public Object<Domain, fid_domain> {
 public:
  // A call may undo Worker::Arm, so it ends by waking those who sleep in the domain.
  class Guard {
   public:
    explicit Guard(Domain& domain) : domain_(domain) { domain.mutex_.lock(); }
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    ~Guard() {
      if (!domain_.alarms_.empty()) domain_.WakeSleepers();
      domain_.mutex_.unlock();
    }

   private:
    Domain& domain_;
  };

  Domain(Fabric& fabric, void* context);

  Guard Lock() { return Guard(*this); }

  // Without the lock, until one of `workers` has work, the eventfd `alarm` is written, or the
  // time has passed; a negative time never does. Returns false if a signal came.
  bool Sleep(std::span<Worker* const> workers, int alarm, int timeout_ms);

  // Of its endpoints.
  std::vector<Worker*>& workers() { return workers_; }

 private:
  void WakeSleepers();

  int OpenAddressVector(fi_av_attr* attributes, fid_av** vector, void* context);
  int OpenCompletionQueue(fi_cq_attr* attributes, fid_cq** queue, void* context);
  int OpenEndpoint(fi_info* info, fid_ep** endpoint, void* context);
  int Register(const fi_mr_attr* attributes, std::uint64_t flags, fid_mr** region);

  Hold<Fabric> fabric_;
  std::mutex mutex_;
  std::vector<int> alarms_;
  std::vector<Worker*> workers_;
};

}  // namespace towline::provider
