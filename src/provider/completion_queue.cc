#include "provider/completion_queue.h"

#include <cstring>

namespace towline::provider {
namespace {

std::size_t EntrySize(fi_cq_format format) {
  switch (format) {
    case FI_CQ_FORMAT_MSG: return sizeof(fi_cq_msg_entry);
    case FI_CQ_FORMAT_DATA: return sizeof(fi_cq_data_entry);
    case FI_CQ_FORMAT_TAGGED: return sizeof(fi_cq_tagged_entry);
    default: return sizeof(fi_cq_entry);
  }
}

}  // namespace

CompletionQueue::CompletionQueue(Domain& domain, const fi_cq_attr& attributes, void* context)
    : Object(FI_CLASS_CQ, context, &with_control<&CompletionQueue::Control>),
      domain_(domain),
      entry_size_(EntrySize(attributes.format)),
      wait_object_(domain, attributes.wait_obj) {
  static constinit fi_ops_cq table = {
      .size = sizeof table,
      .read = Entry<&CompletionQueue::Read>::Call,
      .readfrom = Entry<&CompletionQueue::ReadFrom>::Call,
      .readerr = Entry<&CompletionQueue::ReadError>::Call,
      .sread = Entry<&CompletionQueue::Await>::Call,
      .sreadfrom = Entry<&CompletionQueue::AwaitFrom>::Call,
      .signal =
          [](fid_cq* queue) {
            From(queue).wait_object_.Signal();
            return 0;
          },
      .strerror = [](fid_cq*, auto... rest) { return DescribeError(rest...); }};
  ops = &table;
}

inline void CompletionQueue::Pop() {
  if (++head_ * 2 < events_.size()) return;
  if (empty()) {
    events_.clear();
  } else {
    events_.erase(events_.begin(), events_.begin() + static_cast<std::ptrdiff_t>(head_));
  }
  head_ = 0;
}

inline ssize_t CompletionQueue::ReadFrom(void* entries, std::size_t count, fi_addr_t* sources) {
  if (empty() || count == 0) {
    // Programs read until the queue is empty, and only then act on what they have read.
    if (std::exchange(just_progressed_, false) && count != 0) return -FI_EAGAIN;
    wait_object_.Progress();
    if (empty()) return -FI_EAGAIN;
    just_progressed_ = true;
  }
  return Take(entries, count, sources);
}

ssize_t CompletionQueue::Read(void* entries, std::size_t count) {
  return ReadFrom(entries, count, nullptr);
}

ssize_t CompletionQueue::Take(void* entries, std::size_t count, fi_addr_t* sources) {
  if (!events_[head_].status.ok()) return -FI_EAVAIL;
  std::size_t read = 0;
  for (; read < count && !empty() && events_[head_].status.ok(); ++read, Pop()) {
    if (entry_size_ == sizeof(fi_cq_tagged_entry)) {
      static_cast<fi_cq_tagged_entry*>(entries)[read] = events_[head_].entry;
    } else {
      std::memcpy(static_cast<char*>(entries) + (read * entry_size_), &events_[head_].entry,
                  entry_size_);
    }
    if (sources != nullptr) sources[read] = events_[head_].source;
  }
  return static_cast<ssize_t>(read);
}

ssize_t CompletionQueue::ReadError(fi_cq_err_entry* error, std::uint64_t) {
  if (empty() || events_[head_].status.ok()) return -FI_EAGAIN;
  const auto& [entry, source, overflow, status] = events_[head_];
  // Field by field, because the structure's size depends on the application's API version.
  error->op_context = entry.op_context;
  error->flags = entry.flags;
  error->len = entry.len;
  error->buf = entry.buf;
  error->data = entry.data;
  error->tag = entry.tag;
  error->olen = overflow;
  error_text_.Explain(status, *error);
  Pop();
  return 1;
}

// A threshold is only a hint, by fi_cq(3).
ssize_t CompletionQueue::AwaitFrom(void* entries, std::size_t count, fi_addr_t* sources,
                                   const void*, int timeout_ms) {
  const Deadline deadline(timeout_ms);
  for (int error = 0;; error = wait_object_.Sleep(deadline)) {
    const ssize_t result = ReadFrom(entries, count, sources);
    if (result != -FI_EAGAIN || error == -FI_EINTR || deadline.passed()) return result;
    if (error != 0) return error;
  }
}

}  // namespace towline::provider
