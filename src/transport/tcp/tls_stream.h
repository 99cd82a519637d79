// TLS 1.3 on a socket, under a pre-shared key and with an X25519 exchange for forward secrecy.
#pragma once

#include <sys/uio.h>

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/base/crypto.h"
#include "towline/status.h"

struct bio_method_st;
struct ssl_ctx_st;
struct ssl_st;

namespace towline::tcp {

// What a worker's TlsStreams share. Nothing stays in its buffers from one turn to the next, so that
// an idle stream holds none.
class TlsContext {
 public:
  // Well within what RFC 8446, 5.5 allows for AES-GCM.
  static constexpr std::uint32_t kRecordsPerKey = 1 << 22;

  static Result<std::unique_ptr<TlsContext>> Create(std::uint32_t records_per_key = kRecordsPerKey);
  TlsContext(const TlsContext&) = delete;
  TlsContext& operator=(const TlsContext&) = delete;
  ~TlsContext();

 private:
  friend class TlsStream;

  static constexpr std::size_t kRecordBytes = std::size_t{16} << 10;
  // For one system call. It stays in the cache between the cipher and the kernel's copy.
  static constexpr std::size_t kBurstBytes = 16 * kRecordBytes;
  static constexpr std::size_t kOverhead = 1024;  // Of a burst's records, or of a handshake.

  explicit TlsContext(std::uint32_t records_per_key) : records_per_key_(records_per_key) {}

  const std::uint32_t records_per_key_;
  ssl_ctx_st* context_ = nullptr;
  bio_method_st* buffers_ = nullptr;
  std::size_t outgoing_size_ = 0;
  std::array<std::byte, kRecordBytes> gathered_;
  std::array<std::byte, kBurstBytes + kOverhead> outgoing_;
  std::array<std::byte, kBurstBytes + kOverhead> incoming_;
};

// Send and Receive are as sendmsg and recvmsg on a socket that does not block. Once TLS has failed
// they give EBADMSG, and failure() says why. No byte is received before its record has been
// checked.
class TlsStream {
 public:
  static Result<std::unique_ptr<TlsStream>> Start(TlsContext& context, int socket,
                                                  const core::Key& key, bool is_client);
  TlsStream(const TlsStream&) = delete;
  TlsStream& operator=(const TlsStream&) = delete;
  ~TlsStream();

  // Between these two, while it has no input, it needs no context. Attach fails for lack of memory.
  void Detach();
  [[nodiscard]] bool Attach(TlsContext& context);

  bool established() const { return established_; }
  const Status& failure() const { return failure_; }

  // Once established. Bytes count as sent only when all of their records are in the kernel, so
  // after EAGAIN the next call must begin with the same ones.
  ssize_t Send(std::span<const iovec> vectors);
  // It also runs the handshake. `total` is the vectors' size.
  ssize_t Receive(std::span<const iovec> vectors, std::size_t total);
  // Receive must be called until this is false, before any other stream's.
  bool has_input() const;

 private:
  friend TlsContext;
  struct Callbacks;

  TlsStream(TlsContext& context, int socket, const core::Key& key)
      : context_(&context), socket_(socket), key_(key) {}

  bool Open(bool is_client);
  bool ContinueHandshake();
  std::size_t Seal(std::span<const iovec> vectors);
  bool SealRecord(Bytes plaintext);
  bool Flush();
  ssize_t Fail(const char* what);

  TlsContext* context_;
  const int socket_;
  const core::Key key_;
  ssl_st* ssl_ = nullptr;
  Bytes input_;                     // In the context's buffer.
  std::vector<std::byte> backlog_;  // Records that the socket had no room for.
  std::size_t backlog_sent_ = 0;
  std::size_t sealed_ = 0;  // The plaintext that is in them.
  std::uint32_t records_ = 0;
  bool starved_ = false;  // OpenSSL has asked for input that we lack.
  bool established_ = false;
  Status failure_;
};

}  // namespace towline::tcp
