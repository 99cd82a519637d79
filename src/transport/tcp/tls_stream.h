// TLS 1.3 on a socket.
#pragma once

#include <sys/uio.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "transport/tcp/tls_handshake.h"
#include "transport/tcp/tls_records.h"

namespace towline::tcp {

// What a worker's TlsStreams share. Nothing stays in its buffers from one turn to the next, so that
// an idle stream holds none.
class TlsContext {
 public:
  // Well within what RFC 8446, 5.5 allows for AES-GCM.
  static constexpr std::uint32_t kRecordsPerKey = 1 << 22;

  static Result<std::unique_ptr<TlsContext>> Create(std::uint32_t records_per_key = kRecordsPerKey);

 private:
  friend class TlsStream;

  // For one system call: 256 KiB with their frames' headers. They stay in the cache between the
  // cipher and the kernel's copy.
  static constexpr std::size_t kBurstRecords = 17;
  // With room for padding and for KeyUpdates.
  using Burst = std::array<std::byte, (kBurstRecords + 2) * RecordProtection::kMaxRecord>;

  TlsContext(TlsHandshake::Settings settings, std::uint32_t records_per_key)
      : settings_(std::move(settings)), records_per_key_(records_per_key) {}

  const TlsHandshake::Settings settings_;
  const std::uint32_t records_per_key_;
  std::vector<Bytes> pieces_;
  Burst outgoing_;
  Burst incoming_;
};

// Send and Receive are as sendmsg and recvmsg on a socket that does not block. Once TLS has failed
// they give EBADMSG, and failure() says why. No byte is received before its record has been
// checked.
class TlsStream {
 public:
  static Result<std::unique_ptr<TlsStream>> Start(TlsContext& context, int socket,
                                                  const core::Key& key, bool is_client);

  // Only while it has no input. Until then it does not touch its old context.
  void MoveTo(TlsContext& context) { context_ = &context; }

  bool established() const { return handshake_ == nullptr; }
  const Status& failure() const { return failure_; }

  // Once established. Bytes count as sent only when all of their records are in the kernel, so
  // after EAGAIN the next call must begin with the same ones.
  ssize_t Send(std::span<const iovec> vectors);
  // It also runs the handshake. `total` is the vectors' size.
  ssize_t Receive(std::span<const iovec> vectors, std::size_t total);
  // Receive must be called until this is false, before any other stream's.
  bool has_input() const { return !plaintext_.empty() || !input_.empty(); }

  // A record's length is checked only with the rest of it. If that has grown on the way, the end
  // may never come. So the peer can be asked for enough padding to end any record.
  bool awaits_end_of_record() const { return !partial_.empty(); }
  // Whether that wait has begun anew since the last call: a record has ended, or more has come of
  // one that is as long as any.
  bool TakeHeadway() { return std::exchange(headway_, false); }
  // It does nothing while an answer is on its way, so on a slow link padding never calls for more.
  // Only the answer's last record has no padding behind it.
  void AskForPadding() {
    if (!awaits_answer_ || after_padding_) owes_question_ = awaits_answer_ = true;
  }
  // Whether Send has work even with no vectors.
  bool has_output() const { return owes_question_ || owes_answer_ || !unsent_.empty(); }

 private:
  TlsStream(TlsContext& context, int socket) : context_(&context), socket_(socket) {}

  bool ContinueHandshake();
  Bytes Seal(std::span<const iovec> vectors);
  std::byte* SealOwed(std::byte* to);
  bool Write(Bytes& records) const;
  ssize_t Read(std::size_t wanted);
  bool OpenRecord();
  bool Fail(Status cause);

  TlsContext* context_;
  const int socket_;
  std::unique_ptr<TlsHandshake> handshake_;  // Until it is done, and then these two:
  std::optional<RecordProtection> outbound_;
  std::optional<RecordProtection> inbound_;

  std::vector<std::byte> backlog_;  // Records that the socket had no room for.
  Bytes unsent_;                    // What is left of them.
  std::size_t sealed_ = 0;          // The plaintext that is in them.
  bool owes_question_ = false;
  bool owes_answer_ = false;
  bool awaits_answer_ = false;
  bool after_padding_ = false;  // That was the last record to be opened.

  // These two are in the context's buffer.
  Bytes plaintext_;                 // Checked, and not yet received.
  MutableBytes input_;              // The records behind it.
  std::vector<std::byte> partial_;  // A record whose end has yet to arrive.
  bool headway_ = false;
  Status failure_;
};

}  // namespace towline::tcp
