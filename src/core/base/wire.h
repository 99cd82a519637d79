// Integers as they travel: little-endian and unaligned.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <string_view>
#include <type_traits>
#include <vector>

#include "towline/types.h"

namespace towline::core {

template <typename T>
concept WireScalar = std::is_unsigned_v<T> || std::is_enum_v<T>;

template <WireScalar T>
void Store(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof value);
  if constexpr (std::endian::native == std::endian::big) std::reverse(to, to + sizeof value);
}

// Back to back.
template <WireScalar... Fields>
[[gnu::always_inline]] inline void StoreAll(std::byte* to, Fields... fields) {
  ((Store(to, fields), to += sizeof(Fields)), ...);
}

template <WireScalar T>
T Load(const std::byte* from) {
  std::array<std::byte, sizeof(T)> bytes;
  std::memcpy(bytes.data(), from, sizeof(T));
  if constexpr (std::endian::native == std::endian::big) std::ranges::reverse(bytes);
  return std::bit_cast<T>(bytes);
}

inline Bytes AsBytes(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view AsText(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// 64-bit FNV-1a: a stable digest, not a secure one. Changing any one byte changes it, and its low
// 32 bits too.
inline std::uint64_t Digest(Bytes bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const std::byte byte : bytes) {
    hash = (hash ^ std::to_integer<unsigned>(byte)) * 0x100000001b3;
  }
  return hash;
}

// Between counters that wrap. Negative if `to` comes first.
constexpr std::int32_t Distance(std::uint32_t from, std::uint32_t to) {
  return static_cast<std::int32_t>(to - from);
}

// Builds a record of variable length.
class WireWriter {
 public:
  template <WireScalar T>
  void Put(T value) {
    std::array<std::byte, sizeof value> encoded;
    Store(encoded.data(), value);
    PutBytes(encoded);
  }
  void PutBytes(Bytes bytes) { std::ranges::copy(bytes, std::back_inserter(bytes_)); }

  Bytes bytes() const { return bytes_; }
  std::vector<std::byte> Finish() && { return std::move(bytes_); }

 private:
  std::vector<std::byte> bytes_;
};

// Reads untrusted bytes. Past the end it yields zeros and empty spans, so check ok() once, last.
class WireReader {
 public:
  explicit WireReader(Bytes bytes) : rest_(bytes) {}

  template <WireScalar T>
  T Get() {
    const Bytes bytes = GetBytes(sizeof(T));
    return bytes.empty() ? T{} : Load<T>(bytes.data());
  }

  Bytes GetBytes(std::size_t size) {
    if (size > rest_.size()) {
      ok_ = false;
      rest_ = {};
      return {};
    }
    const Bytes head = rest_.first(size);
    rest_ = rest_.subspan(size);
    return head;
  }

  bool ok() const { return ok_; }
  Bytes rest() const { return rest_; }

 private:
  Bytes rest_;
  bool ok_ = true;
};

}  // namespace towline::core
