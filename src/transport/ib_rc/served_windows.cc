#include "transport/ib_rc/served_windows.h"

#include <tuple>

#include "absl/cleanup/cleanup.h"
#include "core/base/random.h"

namespace towline::rc {
namespace {

constexpr std::uint64_t kLowHalf = UINT32_MAX;

}  // namespace

Result<core::Registration> ServedWindows::Register(MutableBytes memory, Rights, Lifetime,
                                                   core::Gpu*) {
  auto& window = pool_.New<Window>(DrawName(), memory);
  absl::Cleanup undo = [&] { pool_.Delete(window); };
  if (!open_.emplace(window.name, &window).second) {
    return Status(Code::kUnavailable, "the same key was drawn twice");
  }
  std::move(undo).Cancel();
  return core::Registration(
      *this, &window,
      {window.name & ~kLowHalf, static_cast<std::uint32_t>(window.name), memory_.port()});
}

ServedWindows::Name ServedWindows::DrawName() {
  if (unused_ == 0) {
    std::ignore = core::DrawSecret(drawn_);  // As in DrawRandom.
    unused_ = drawn_.size();
  }
  return drawn_[--unused_] | kServedAddressBit;
}

ServedWindows::Source ServedWindows::Resolve(const ReadRequest& request, Reader& reader,
                                             ib::Memory::User& user) {
  const auto entry = open_.find((request.address & ~kLowHalf) | request.key);
  const std::uint64_t offset = request.address & kLowHalf;
  if (entry == open_.end() || offset + request.size > entry->second->memory.size()) return {};
  Window& window = *entry->second;
  const Bytes bytes = window.memory.subspan(offset, request.size);
  const ib::Memory::Found found = memory_.Find(bytes, /*for_writing=*/false, user);
  if (found.region == nullptr) {
    window.lapsed = true;
    return {};
  }
  window.readers.PushBack(reader);
  return {bytes, found.description};
}

// The newest first: a device that has finished that one has finished the others of its lane.
void ServedWindows::Revoke(void* handle) {
  Window& window = *static_cast<Window*>(handle);
  while (Reader* reader = window.readers.back()) reader->Finish();
  open_.erase(window.name);
  pool_.Delete(window);
}

}  // namespace towline::rc
