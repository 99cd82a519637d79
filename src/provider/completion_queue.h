#pragma once

#include <vector>

#include "provider/domain.h"
#include "provider/errors.h"
#include "provider/wait_object.h"

namespace towline::provider {

// It grows, and so never overruns. Reading it is what makes progress.
class CompletionQueue : public Object<CompletionQueue, fid_cq> {
 public:
  struct Event {
    fi_cq_tagged_entry entry{};  // Each other format is a beginning of this one.
    fi_addr_t source = FI_ADDR_NOTAVAIL;
    std::size_t overflow = 0;
    Status status;
  };

  // While it lasts, one event's worth of the room that MakeRoom has made is kept free.
  class Reservation {
   public:
    explicit Reservation(CompletionQueue& queue) : queue_(queue) { ++queue_.reserved_; }
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;
    ~Reservation() { --queue_.reserved_; }

   private:
    CompletionQueue& queue_;
  };

  CompletionQueue(Domain& domain, const fi_cq_attr& attributes, void* context);

  Domain& domain() const { return *domain_; }
  Domain::Guard Lock() { return domain_->Lock(); }
  WaitObject& wait_object() { return wait_object_; }

  // For one more event. An operation does this before it starts, so that a lack of memory can never
  // cost it its completion.
  void MakeRoom() {
    just_progressed_ = false;
    const std::size_t needed = events_.size() + reserved_ + 1;
    if (needed > events_.capacity()) events_.reserve(2 * needed);
  }
  void Push(Event&& event) {
    events_.push_back(std::move(event));
    wait_object_.Ring();
  }

  int TryWait() { return empty() ? wait_object_.TryWait() : -FI_EAGAIN; }

 private:
  bool empty() const { return head_ == events_.size(); }
  void Pop();

  ssize_t Take(void* entries, std::size_t count, fi_addr_t* sources);
  ssize_t Read(void* entries, std::size_t count);
  ssize_t ReadFrom(void* entries, std::size_t count, fi_addr_t* sources);
  ssize_t ReadError(fi_cq_err_entry* error, std::uint64_t flags);
  ssize_t Await(void* entries, std::size_t count, const void* threshold, int timeout_ms) {
    return AwaitFrom(entries, count, nullptr, threshold, timeout_ms);
  }
  ssize_t AwaitFrom(void* entries, std::size_t count, fi_addr_t* sources, const void* threshold,
                    int timeout_ms);
  int Control(int command, void* argument) { return wait_object_.Control(command, argument); }

  Hold<Domain> domain_;
  const std::size_t entry_size_;
  std::vector<Event> events_;
  std::size_t head_ = 0;
  std::size_t reserved_ = 0;
  bool just_progressed_ = false;  // With a result, and no operation has started since.
  ErrorText error_text_;
  WaitObject wait_object_;  // Last, since its destructor takes the lock that our maker holds.
};

}  // namespace towline::provider
