// How failures are told to the application. Telling needs no memory.
#pragma once

#include <rdma/fi_eq.h>

#include <span>

#include "towline/worker.h"

namespace towline::provider {

// The FI_E* that stands for a failure.
int ErrorNumber(const Status& failure);
// Prints a failure that no queue can carry. libfabric's log would not do: it is off by default.
void Tell(const Status& failure) noexcept;
// For a callback that cannot go on. Every operation of the worker then fails. Returns the cause.
Status FailForLackOfMemory(Worker& worker) noexcept;
// For fi_cq_strerror and fi_eq_strerror.
const char* DescribeError(int code, const void* text, char* buffer, std::size_t size) noexcept;

// A queue's buffer for err_data. It is never freed, only lent to a later queue: programs keep an
// error entry past fi_close, and pass it to the next fi_cq_readerr as if the buffer were theirs.
class ErrorText {
 public:
  ErrorText();
  ErrorText(const ErrorText&) = delete;
  ErrorText& operator=(const ErrorText&) = delete;
  ~ErrorText();

  // Sets the fields of `entry` that say what went wrong.
  void Explain(const Status& failure, fi_cq_err_entry& entry);

 private:
  std::span<char> buffer_;
};

}  // namespace towline::provider
