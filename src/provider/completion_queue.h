#pragma once

#include <array>
#include <vector>

#include "provider/domain.h"
#include "provider/info.h"

namespace towline::provider {

// The FI_E* that stands for a code.
int ErrorNumber(Code code);
// Prints a failure that no queue can carry. libfabric's log would not do: it is off by default.
void Tell(const Status& failure);
// For fi_cq_strerror and fi_eq_strerror.
const char* DescribeError(int code, const void* text, char* buffer, std::size_t size) noexcept;

// It grows, and so never overruns. Reading it is what makes progress.
class CompletionQueue : public Object<CompletionQueue, fid_cq> {
 public:
  struct Event {
    fi_cq_tagged_entry entry{};  // Each other format is a beginning of this one.
    fi_addr_t source = FI_ADDR_NOTAVAIL;
    std::size_t overflow = 0;
    Status status;
  };

  // Owns the eventfd `alarm`.
  CompletionQueue(Domain& domain, fi_cq_format format, int alarm, void* context);
  ~CompletionQueue();

  Domain& domain() const { return *domain_; }
  Domain::Guard Lock() { return domain_->Lock(); }

  void Push(Event event);

  // Of the endpoints that are bound to it.
  std::vector<Worker*>& workers() { return workers_; }

 private:
  bool empty() const { return head_ == events_.size(); }
  void Pop();

  ssize_t Read(void* entries, std::size_t count) { return ReadFrom(entries, count, nullptr); }
  ssize_t ReadFrom(void* entries, std::size_t count, fi_addr_t* sources);
  ssize_t ReadError(fi_cq_err_entry* error, std::uint64_t flags);
  ssize_t Await(void* entries, std::size_t count, const void* threshold, int timeout_ms) {
    return AwaitFrom(entries, count, nullptr, threshold, timeout_ms);
  }
  ssize_t AwaitFrom(void* entries, std::size_t count, fi_addr_t* sources, const void* threshold,
                    int timeout_ms);
  int Signal();

  Hold<Domain> domain_;
  const std::size_t entry_size_;
  std::vector<Worker*> workers_;
  std::vector<Event> events_;
  std::size_t head_ = 0;
  const int alarm_;
  int sleepers_ = 0;
  bool signalled_ = false;
  // Never moved: programs pass the last err_data back in, as their own buffer.
  std::array<char, kErrorTextBytes> error_text_{};
};

}  // namespace towline::provider
