#include "transport/tcp/tls_stream.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <utility>

namespace towline::tcp {
namespace {

// The most that one read takes during the handshake, which keeps a buffer of that size.
constexpr std::size_t kHandshakeBytes = 1024;

}  // namespace

Result<std::unique_ptr<TlsContext>> TlsContext::Create(std::uint32_t records_per_key) {
  Result<TlsHandshake::Settings> settings = TlsHandshake::MakeSettings();
  if (!settings.ok()) return settings.status();
  return std::unique_ptr<TlsContext>(new TlsContext(*std::move(settings), records_per_key));
}

Result<std::unique_ptr<TlsStream>> TlsStream::Start(TlsContext& context, int socket,
                                                    const core::Key& key, bool is_client) {
  std::unique_ptr<TlsStream> stream(new TlsStream(context, socket));
  stream->handshake_ = std::make_unique<TlsHandshake>(context.settings_, key, is_client);
  if (is_client && !stream->ContinueHandshake()) return stream->failure_;
  return stream;
}

// Those that return bool return false on failure, with errno.
bool TlsStream::ContinueHandshake() {
  const Result<std::vector<std::byte>> answer = handshake_->Continue(input_);
  if (!answer.ok()) return Fail(answer.status());
  // A new socket has room for all of it, unless it is broken.
  if (Bytes records = *answer; !Write(records)) {
    return Fail({Code::kPeerLost, "the connection ended in the handshake of TLS", errno});
  }
  if (!handshake_->done()) return true;
  outbound_.emplace(handshake_->our_secret());
  inbound_.emplace(handshake_->peers_secret());
  handshake_.reset();
  return true;
}

// An alert would tell the peer no more than the end of the connection does.
bool TlsStream::Fail(Status cause) {
  failure_ = std::move(cause);
  input_ = {};
  errno = EBADMSG;
  return false;
}

ssize_t TlsStream::Send(std::span<const iovec> vectors) {
  if (unsent_.empty()) unsent_ = Seal(vectors);
  if (Write(unsent_)) {
    backlog_ = std::vector<std::byte>();
    return static_cast<ssize_t>(sealed_);
  }
  if (backlog_.empty()) {
    const int error = errno;
    backlog_.assign(unsent_.begin(), unsent_.end());
    unsent_ = backlog_;
    errno = error;
  }
  return -1;
}

// Returns a burst of records, all of them full but the last.
Bytes TlsStream::Seal(std::span<const iovec> vectors) {
  constexpr std::size_t kMostBytes = TlsContext::kBurstRecords * RecordProtection::kMaxPlaintext;
  std::vector<Bytes>& pieces = context_->pieces_;
  pieces.clear();
  sealed_ = 0;
  for (const iovec& vector : vectors) {
    pieces.emplace_back(static_cast<const std::byte*>(vector.iov_base), vector.iov_len);
    sealed_ = std::min(sealed_ + vector.iov_len, kMostBytes);
    if (sealed_ == kMostBytes) break;
  }
  std::byte* end = SealOwed(context_->outgoing_.data());
  for (core::Gather rest(pieces, sealed_); !rest.empty();) {
    if (outbound_->records() >= context_->records_per_key_)
      end = outbound_->SealKeyUpdate(/*asks=*/false, end);
    end = outbound_->Seal(rest.Take(RecordProtection::kMaxPlaintext), end);
  }
  return {context_->outgoing_.data(), end};
}

// The question is a KeyUpdate that asks for another. It follows padding too, since the peer may be
// waiting for the end of a record just as we are.
std::byte* TlsStream::SealOwed(std::byte* to) {
  if (owes_question_ || owes_answer_) to = outbound_->SealPadding(to);
  if (std::exchange(owes_answer_, false)) to = outbound_->SealKeyUpdate(/*asks=*/false, to);
  if (std::exchange(owes_question_, false)) to = outbound_->SealKeyUpdate(/*asks=*/true, to);
  return to;
}

// Steps `records` over what the kernel takes.
bool TlsStream::Write(Bytes& records) const {
  while (!records.empty()) {
    const ssize_t size = send(socket_, records.data(), records.size(), MSG_NOSIGNAL);
    if (size < 0) return false;
    records = records.subspan(static_cast<std::size_t>(size));
  }
  return true;
}

ssize_t TlsStream::Receive(std::span<const iovec> vectors, std::size_t total) {
  if (!has_input()) {
    const ssize_t size =
        Read(established() ? total + RecordProtection::kMaxRecord : kHandshakeBytes);
    if (size <= 0) return size;
  }
  if (!established() && !ContinueHandshake()) return -1;
  std::size_t received = 0;
  for (const iovec& vector : vectors) {
    MutableBytes room(static_cast<std::byte*>(vector.iov_base), vector.iov_len);
    while (!room.empty() && has_input()) {
      if (plaintext_.empty() && !OpenRecord()) return -1;
      const std::size_t size = std::min(room.size(), plaintext_.size());
      core::Copy(room.data(), plaintext_.first(size));
      room = room.subspan(size);
      plaintext_ = plaintext_.subspan(size);
      received += size;
    }
  }
  if (received != 0) return static_cast<ssize_t>(received);
  errno = EAGAIN;
  return -1;
}

// As recv, into input_.
ssize_t TlsStream::Read(std::size_t wanted) {
  const MutableBytes buffer = context_->incoming_;
  const MutableBytes room = buffer.subspan(partial_.size());
  const ssize_t size = recv(socket_, room.data(), std::min(wanted, room.size()), 0);
  if (size <= 0) return size;
  input_ = buffer.first(partial_.size() + static_cast<std::size_t>(size));
  core::Copy(buffer.data(), std::exchange(partial_, {}));
  return size;
}

// Moves the first record of input_ to plaintext_, or to partial_ if it is not all there.
bool TlsStream::OpenRecord() {
  const std::optional<std::size_t> size = input_.size() < RecordProtection::kHeaderBytes
                                              ? RecordProtection::kHeaderBytes
                                              : RecordProtection::RecordBytes(input_);
  headway_ |= size <= input_.size() || size == RecordProtection::kMaxRecord;
  if (size > input_.size()) {
    partial_.assign(input_.begin(), input_.end());
    input_ = {};
    return true;
  }
  const std::optional<Bytes> data = size ? inbound_->Open(input_.first(*size)) : std::nullopt;
  if (!data) {
    return Fail(
        core::OpenSslFailure(Code::kPeerLost, "a record of TLS was damaged or forged", EBADMSG));
  }
  const bool asked = inbound_->TakeAsked();
  owes_answer_ |= asked;
  if (after_padding_ && !asked) awaits_answer_ = false;
  after_padding_ = data->empty() && *size == RecordProtection::kMaxRecord;
  plaintext_ = *data;
  input_ = input_.subspan(*size);
  return true;
}

}  // namespace towline::tcp
