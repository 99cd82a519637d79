// What the functions of towline_c.h share: the handles, and the ways in which values cross.
#pragma once

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#include "towline/towline.h"
#include "towline/towline_c.h"

namespace towline::c {

template <typename T>
struct Holder {
  T value{};
};

}  // namespace towline::c

struct towline_address : towline::c::Holder<towline::Address> {};
struct towline_connection_request : towline::c::Holder<towline::ConnectionRequest> {};
struct towline_endpoint : towline::c::Holder<towline::Endpoint> {};
struct towline_host : towline::c::Holder<towline::HostInfo> {};
struct towline_key : towline::c::Holder<towline::RemoteKey> {};
struct towline_listener : towline::c::Holder<towline::Listener> {};
struct towline_message : towline::c::Holder<towline::Message> {};
struct towline_options : towline::c::Holder<towline::WorkerOptions> {};
struct towline_region : towline::c::Holder<towline::Region> {};
struct towline_request : towline::c::Holder<towline::Request> {};
struct towline_worker {
  towline::Worker owned{};  // Empty if it is a job's.
  towline::Worker& value = owned;
};

namespace towline::c {

// What a handle holds, or for NULL an empty one, which no call changes.
template <typename Handle>
auto& Of(Handle* handle) {
  // Never destroyed, for the calls that come as the process ends.
  static union Immortal {
    Immortal() : handle() {}
    ~Immortal() {}  // NOLINT(*-use-equals-default): that would be deleted.
    std::remove_const_t<Handle> handle;
  } empty;
  return (handle != nullptr ? *handle : empty.handle).value;
}

// Leaves a failure with this thread. The library towline does not export it.
towline_code Report(const Status& status) noexcept;

inline towline_code ReportInvalid(const char* message) {
  return towline_fail(TOWLINE_INVALID_ARGUMENT, message, TOWLINE_NOT_DELIVERED, 0);
}
inline towline_code ReportNullHandle() {
  return towline_fail(TOWLINE_STALE_HANDLE, "stale handle: it is NULL", TOWLINE_NOT_DELIVERED, 0);
}

// Thrown by the conversions below, and never further than Guarded.
struct InvalidArgument {
  const char* message;
};

// Runs the body of a function. Nothing that we throw gets out: it is reported, and the result is
// its code, or else zero.
template <typename Body>
auto Guarded(Body body) -> decltype(body()) {
  [[maybe_unused]] towline_code code = TOWLINE_OK;
  try {
    return body();
  } catch (const InvalidArgument& invalid) {
    code = ReportInvalid(invalid.message);
  } catch (const std::exception&) {
    code = towline_fail(TOWLINE_UNAVAILABLE, "out of memory", TOWLINE_NOT_DELIVERED, ENOMEM);
  }
  if constexpr (std::is_same_v<decltype(body()), towline_code>) {
    return code;
  } else {
    return decltype(body())();
  }
}

template <typename T>
T& Required(T* pointer) {
  if (pointer == nullptr) throw InvalidArgument{"an argument is NULL that must not be"};
  return *pointer;
}

// Sets `*out` to a new handle with the Result of `make`, or to NULL. The handle is allocated first,
// so that a lack of memory has no other effect.
template <auto kReport = Report, typename Handle, typename Make>
towline_code Create(Handle** out, Make make) {
  return Guarded([&] {
    Required(out) = nullptr;
    auto handle = std::make_unique<Handle>();
    Result<std::remove_reference_t<decltype(handle->value)>> made = make();
    if (!made.ok()) return kReport(made.status());
    handle->value = *std::move(made);
    *out = handle.release();
    return TOWLINE_OK;
  });
}

// The same for the Request that `start` makes of what `handle` holds.
template <typename Handle, typename Start>
towline_request* StartOn(Handle* handle, Start start) {
  return Guarded([&]() -> towline_request* {
    if (handle == nullptr) {
      ReportNullHandle();
      return nullptr;
    }
    auto request = std::make_unique<towline_request>();
    request->value = start(handle->value);
    return request.release();
  });
}

template <typename Make>
std::size_t WriteText(char* text, std::size_t capacity, Make make) {
  if (text == nullptr) capacity = 0;
  if (capacity != 0) *text = '\0';
  return Guarded([&] {
    const auto whole = make();
    if (capacity != 0) text[whole.copy(text, capacity - 1)] = '\0';
    return whole.size();
  });
}

// The caller's struct may be older and shorter than ours, or newer and longer.
template <typename Struct>
std::size_t SizeOf(const Struct* theirs) {
  constexpr std::size_t kMoreThanAny = 4096;
  std::size_t size = 0;
  std::memcpy(&size, &Required(reinterpret_cast<const std::byte*>(theirs)), sizeof size);
  if (size < sizeof size || size > kMoreThanAny) {
    throw InvalidArgument{"a struct's struct_size is not set: make it with TOWLINE_INIT"};
  }
  return size;
}

template <typename Struct>
Struct ReadStruct(const Struct* theirs) {
  Struct ours{};
  if (theirs == nullptr) return ours;
  const Bytes bytes(reinterpret_cast<const std::byte*>(theirs), SizeOf(theirs));
  const std::size_t known = std::min(bytes.size(), sizeof ours);
  if (std::ranges::any_of(bytes.subspan(known),
                          [](std::byte byte) { return byte != std::byte{}; })) {
    throw InvalidArgument{"a struct sets a field that this version of the library does not know"};
  }
  std::memcpy(&ours, theirs, known);
  return ours;
}

template <typename Struct>
void WriteStruct(Struct* theirs, Struct ours) {
  const std::size_t size = ours.struct_size = SizeOf(theirs);
  std::memset(theirs, 0, size);
  std::memcpy(theirs, &ours, std::min(size, sizeof ours));
}

inline Bytes BytesAt(const void* data, std::size_t size) {
  if (data == nullptr && size != 0) throw InvalidArgument{"a buffer is NULL, but has a size"};
  if (size > PTRDIFF_MAX) throw InvalidArgument{"a buffer's size is more than memory can hold"};
  return {static_cast<const std::byte*>(data), size};
}
inline MutableBytes BytesAt(void* data, std::size_t size) {
  return {static_cast<std::byte*>(data), BytesAt(static_cast<const void*>(data), size).size()};
}

template <typename T>
T* DataOf(std::span<T> span, std::size_t* size) {
  if (size != nullptr) *size = span.size();
  return span.data();
}

inline std::string_view TextAt(const char* text) { return &Required(text); }

inline std::optional<Timeout> UnlessZero(std::int64_t nanoseconds) {
  return nanoseconds == 0 ? std::nullopt : std::optional<Timeout>(Duration(nanoseconds));
}

// The C++ enumerator with the same number, which must be at most `last`.
template <typename Enum>
Enum EnumOf(int number, Enum last, const char* objection) {
  if (number < 0 || number > static_cast<int>(last)) throw InvalidArgument{objection};
  return static_cast<Enum>(number);
}

inline MemoryKind MemoryKindOf(towline_memory_kind kind) {
  static_assert(TOWLINE_MEMORY_CUDA == static_cast<int>(MemoryKind::kCuda));
  return EnumOf(kind, MemoryKind::kCuda, "there is no such towline_memory_kind");
}

}  // namespace towline::c
