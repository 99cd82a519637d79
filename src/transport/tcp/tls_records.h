// The records of TLS 1.3 (RFC 8446, section 5), under libcrypto's AES-128-GCM. libssl would copy
// each byte twice more on its way, and keep 14 KiB for an idle connection. No I/O happens here.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "core/base/crypto.h"
#include "core/base/cursor.h"

struct evp_cipher_ctx_st;

namespace towline::tcp {

// One direction's keys, and its count of records. If memory runs out, it throws std::bad_alloc.
class RecordProtection {
 public:
  static constexpr std::size_t kHeaderBytes = 5;
  static constexpr std::size_t kTagBytes = 16;
  static constexpr std::size_t kMaxPlaintext = std::size_t{16} << 10;
  static constexpr std::size_t kOverhead = kHeaderBytes + 1 + kTagBytes;
  static constexpr std::size_t kMaxRecord = kMaxPlaintext + kOverhead;

  // Of the record that starts with this header. Nothing if none may.
  static std::optional<std::size_t> RecordBytes(Bytes header);

  explicit RecordProtection(const core::Key& traffic_secret);
  RecordProtection(const RecordProtection&) = delete;
  RecordProtection& operator=(const RecordProtection&) = delete;
  ~RecordProtection();

  // Under the present key.
  std::uint64_t records() const { return records_; }

  // Each writes one record, and returns its end.
  std::byte* Seal(core::Gather data, std::byte* to);
  // The longest record that there is, with no data.
  std::byte* SealPadding(std::byte* to);
  // After this the next key is in force. If it `asks`, the peer must answer with one of its own.
  std::byte* SealKeyUpdate(bool asks, std::byte* to);

  // Decrypts a whole record in place, and returns its data: none if it was a KeyUpdate. Nothing if
  // it is forged or of any other kind.
  std::optional<Bytes> Open(MutableBytes record);
  // Whether one of those has asked for an update since the last call.
  bool TakeAsked() { return std::exchange(asked_, false); }

 private:
  enum class ContentType : std::uint8_t { kHandshake = 22, kApplicationData = 23 };
  struct Free {
    void operator()(evp_cipher_ctx_st* cipher) const;
  };

  void DeriveKeys();
  void UpdateKeys();
  void Begin(const std::byte* header, bool encrypt);
  std::byte* Apply(Bytes from, std::byte* to);
  std::byte* Seal(ContentType type, core::Gather content, std::size_t padding, std::byte* to);

  core::Key secret_;
  std::array<std::byte, 12> iv_{};
  bool asked_ = false;
  std::uint64_t records_ = 0;
  std::unique_ptr<evp_cipher_ctx_st, Free> cipher_;
};

}  // namespace towline::tcp
