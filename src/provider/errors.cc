#include "provider/errors.h"

#include <rdma/fi_errno.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <list>
#include <mutex>
#include <new>

#include "provider/info.h"

namespace towline::provider {
namespace {

struct TextPool {
  struct Buffer {
    std::array<char, kErrorTextBytes> text{};
    bool lent = false;
  };

  // Never destroyed, because a queue may be closed by an exit handler.
  static TextPool& Get() {
    static TextPool& pool = *new TextPool;  // NOLINT(*-non-const-global-variables)
    return pool;
  }

  Buffer* Find(const void* text) {
    const auto found = std::ranges::find_if(
        buffers, [text](const Buffer& buffer) { return buffer.text.data() == text; });
    return found == buffers.end() ? nullptr : &*found;
  }
  bool Owns(const void* text) {
    const std::lock_guard lock(mutex);
    return Find(text) != nullptr;
  }

  std::mutex mutex;
  std::list<Buffer> buffers;
};

// The others are ordinary outcomes, which the entry describes in full. Programs expect no err_data
// with those, and read them into entries that they have not cleared.
bool HasCause(Code code) {
  return code != Code::kOk && code != Code::kCancelled && code != Code::kNoMessage &&
         code != Code::kTruncated;
}

// As much as fits before a terminating zero, which the returned size includes.
std::size_t CopyText(std::string_view text, std::span<char> buffer) {
  const std::size_t length = text.copy(buffer.data(), buffer.size() - 1);
  buffer[length] = '\0';
  return length + 1;
}

}  // namespace

int ErrorNumber(const Status& failure) {
  switch (failure.code()) {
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
    case Code::kRemoteAccess:
    case Code::kAuthentication: return FI_EACCES;
    case Code::kInvalidArgument: return FI_EINVAL;
    default: break;
  }
  const int cause = failure.system_error();  // libfabric's numbers are the system's.
  return cause == EMFILE || cause == ENOMEM || cause == EADDRINUSE || cause == EADDRNOTAVAIL
             ? cause
             : FI_EIO;
}

void Tell(const Status& failure) noexcept {
  const auto print = [](std::string_view text) {
    std::fprintf(stderr, "towline: %.*s\n", static_cast<int>(text.size()), text.data());
  };
  try {
    print(failure.ToString());
  } catch (const std::bad_alloc&) {
    print(failure.message().empty() ? ToString(failure.code()) : failure.message());
  }
}

Status FailForLackOfMemory(Worker& worker) noexcept {
  std::fputs("towline: out of memory\n", stderr);
  worker.Shutdown();
  return Status(Code::kAborted);
}

const char* DescribeError(int code, const void* text, char* buffer, std::size_t size) noexcept {
  const Status failure(static_cast<Code>(code));
  const char* description = text != nullptr && HasCause(failure.code())
                                ? static_cast<const char*>(text)
                                : fi_strerror(ErrorNumber(failure));
  if (buffer == nullptr || size == 0) return description;
  if (buffer != description) CopyText(description, {buffer, size});
  return buffer;
}

ErrorText::ErrorText() {
  TextPool& pool = TextPool::Get();
  const std::lock_guard lock(pool.mutex);
  const auto idle = std::ranges::find(pool.buffers, false, &TextPool::Buffer::lent);
  TextPool::Buffer& buffer = idle == pool.buffers.end() ? pool.buffers.emplace_back() : *idle;
  buffer.lent = true;
  buffer_ = buffer.text;
}

ErrorText::~ErrorText() {
  TextPool& pool = TextPool::Get();
  const std::lock_guard lock(pool.mutex);
  pool.Find(buffer_.data())->lent = false;
}

void ErrorText::Explain(const Status& failure, fi_cq_err_entry& entry) {
  entry.err = ErrorNumber(failure);
  entry.prov_errno = static_cast<int>(failure.code());
  if (entry.err_data_size == 0) entry.err_data = nullptr;
  if (!HasCause(failure.code())) {
    entry.err_data_size = 0;
    return;
  }
  const std::span<char> text =
      entry.err_data == nullptr || TextPool::Get().Owns(entry.err_data)
          ? buffer_
          : std::span(static_cast<char*>(entry.err_data), entry.err_data_size);
  entry.err_data = text.data();
  try {
    entry.err_data_size = CopyText(failure.ToString(), text);
  } catch (const std::bad_alloc&) {
    entry.err_data_size = CopyText(fi_strerror(entry.err), text);
  }
}

}  // namespace towline::provider
