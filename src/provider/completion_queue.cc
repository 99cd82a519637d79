#include "provider/completion_queue.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <chrono>
#include <cstring>

#include "absl/strings/str_format.h"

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

int ErrorNumber(Code code) {
  switch (code) {
    case Code::kOk: return 0;
    case Code::kCancelled: return FI_ECANCELED;
    case Code::kDeadline: return FI_ETIMEDOUT;
    case Code::kTruncated: return FI_ETRUNC;
    case Code::kNoMessage: return FI_ENOMSG;
    case Code::kWithdrawn:
    case Code::kAborted: return FI_ECONNABORTED;
    case Code::kClosed:
    case Code::kPeerClosed: return FI_ESHUTDOWN;
    case Code::kPeerAborted:
    case Code::kPeerLost: return FI_ECONNRESET;
    case Code::kRefused:
    case Code::kRejected: return FI_ECONNREFUSED;
    case Code::kInvalidArgument: return FI_EINVAL;
    default: return FI_EIO;
  }
}

void Tell(const Status& failure) { absl::FPrintF(stderr, "towline: %s\n", failure.ToString()); }

const char* DescribeError(int code, const void* text, char* buffer, std::size_t size) noexcept {
  const char* description = text != nullptr ? static_cast<const char*>(text)
                                            : fi_strerror(ErrorNumber(static_cast<Code>(code)));
  if (buffer == nullptr || size == 0) return description;
  absl::SNPrintF(buffer, size, "%s", description);
  return buffer;
}

CompletionQueue::CompletionQueue(Domain& domain, fi_cq_format format, int alarm, void* context)
    : Object(FI_CLASS_CQ, context), domain_(domain), entry_size_(EntrySize(format)), alarm_(alarm) {
  static constinit fi_ops_cq table = {
      .size = sizeof table,
      .read = Entry<&CompletionQueue::Read>::Call,
      .readfrom = Entry<&CompletionQueue::ReadFrom>::Call,
      .readerr = Entry<&CompletionQueue::ReadError>::Call,
      .sread = Entry<&CompletionQueue::Await>::Call,
      .sreadfrom = Entry<&CompletionQueue::AwaitFrom>::Call,
      .signal = Entry<&CompletionQueue::Signal>::Call,
      .strerror = [](fid_cq*, auto... rest) { return DescribeError(rest...); }};
  ops = &table;
}

CompletionQueue::~CompletionQueue() { close(alarm_); }

void CompletionQueue::Push(Event event) {
  events_.push_back(std::move(event));
  if (sleepers_ != 0) eventfd_write(alarm_, 1);
}

void CompletionQueue::Pop() {
  if (++head_ * 2 < events_.size()) return;
  events_.erase(events_.begin(), events_.begin() + static_cast<std::ptrdiff_t>(head_));
  head_ = 0;
}

ssize_t CompletionQueue::ReadFrom(void* entries, std::size_t count, fi_addr_t* sources) {
  if (empty() || count == 0) {
    for (Worker* worker : workers_) worker->Progress();
    if (empty()) return -FI_EAGAIN;
  }
  if (!events_[head_].status.ok()) return -FI_EAVAIL;
  std::size_t read = 0;
  for (; read < count && !empty() && events_[head_].status.ok(); ++read, Pop()) {
    std::memcpy(static_cast<char*>(entries) + (read * entry_size_), &events_[head_].entry,
                entry_size_);
    if (sources != nullptr) sources[read] = events_[head_].source;
  }
  return static_cast<ssize_t>(read);
}

ssize_t CompletionQueue::ReadError(fi_cq_err_entry* error, std::uint64_t) {
  if (empty() || events_[head_].status.ok()) return -FI_EAGAIN;
  const auto& [entry, source, overflow, status] = events_[head_];
  auto* const theirs = static_cast<char*>(error->err_data);
  const bool ours = error->err_data_size == 0 || theirs == nullptr || theirs == error_text_.data();
  const std::span<char> text =
      ours ? std::span<char>(error_text_) : std::span(theirs, error->err_data_size);
  absl::SNPrintF(text.data(), text.size(), "%s", status.ToString());
  *error = {.op_context = entry.op_context,
            .flags = entry.flags,
            .len = entry.len,
            .buf = entry.buf,
            .data = entry.data,
            .tag = entry.tag,
            .olen = overflow,
            .err = ErrorNumber(status.code()),
            .prov_errno = static_cast<int>(status.code()),
            .err_data = text.data(),
            .err_data_size = std::strlen(text.data()) + 1};
  Pop();
  return 1;
}

// A threshold is only a hint, by fi_cq(3).
ssize_t CompletionQueue::AwaitFrom(void* entries, std::size_t count, fi_addr_t* sources,
                                   const void*, int timeout_ms) {
  using std::chrono::milliseconds;
  using std::chrono::steady_clock;
  const steady_clock::time_point end = steady_clock::now() + milliseconds(timeout_ms);
  for (bool undisturbed = true;;) {
    const ssize_t result = ReadFrom(entries, count, sources);
    if (result != -FI_EAGAIN || !undisturbed) return result;
    if (signalled_) {
      signalled_ = sleepers_ != 0;  // The last to wake takes it back.
      return result;
    }
    const auto left = std::chrono::ceil<milliseconds>(end - steady_clock::now()).count();
    if (timeout_ms >= 0 && left <= 0) return result;
    ++sleepers_;
    undisturbed = domain_->Sleep(workers_, alarm_, timeout_ms < 0 ? -1 : static_cast<int>(left));
    --sleepers_;
  }
}

// Releasing the lock wakes the sleepers.
int CompletionQueue::Signal() {
  signalled_ = true;
  return 0;
}

}  // namespace towline::provider
