#include "transport/tcp/tls_stream.h"

#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string_view>
#include <utility>

namespace towline::tcp {
namespace {

constexpr const char* kCipherSuite = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> kCipherSuiteId{0x13, 0x01};
constexpr std::string_view kIdentity = "towline";

Bytes BytesOf(const iovec& vector) {
  return {static_cast<const std::byte*>(vector.iov_base), vector.iov_len};
}

}  // namespace

// OpenSSL reads and writes the context's buffers, and we move those to and from the socket. Left to
// itself it would make a system call for each record.
struct TlsStream::Callbacks {
  static int Write(BIO* bio, const char* data, std::size_t size, std::size_t* written) {
    TlsContext& context = *static_cast<TlsStream*>(BIO_get_data(bio))->context_;
    if (size > context.outgoing_.size() - context.outgoing_size_) return 0;
    std::memcpy(context.outgoing_.data() + context.outgoing_size_, data, size);
    context.outgoing_size_ += size;
    *written = size;
    return 1;
  }

  static int Read(BIO* bio, char* data, std::size_t size, std::size_t* read) {
    TlsStream& stream = *static_cast<TlsStream*>(BIO_get_data(bio));
    BIO_clear_retry_flags(bio);
    if (stream.input_.empty()) {
      stream.starved_ = true;
      BIO_set_retry_read(bio);
      return 0;
    }
    *read = std::min(size, stream.input_.size());
    std::memcpy(data, stream.input_.data(), *read);
    stream.input_ = stream.input_.subspan(*read);
    return 1;
  }

  static long Control(BIO*, int command, long, void*) {  // NOLINT(*-runtime-int)
    return command == BIO_CTRL_FLUSH ? 1 : 0;
  }

  // Of the client, and of the server. Each gives OpenSSL the key, and returns 0 if it cannot.
  static int OfferKey(SSL* ssl, const EVP_MD*, const unsigned char** identity, std::size_t* size,
                      SSL_SESSION** session) {
    *identity = reinterpret_cast<const unsigned char*>(kIdentity.data());
    *size = kIdentity.size();
    return FindKey(ssl, *identity, *size, session);
  }
  static int FindKey(SSL* ssl, const unsigned char*, std::size_t, SSL_SESSION** session) {
    const core::Key& key = static_cast<TlsStream*>(BIO_get_data(SSL_get_rbio(ssl)))->key_;
    *session = SSL_SESSION_new();
    if (*session != nullptr &&
        SSL_SESSION_set1_master_key(*session, reinterpret_cast<const unsigned char*>(key.data()),
                                    key.size()) == 1 &&
        SSL_SESSION_set_cipher(*session, SSL_CIPHER_find(ssl, kCipherSuiteId.data())) == 1 &&
        SSL_SESSION_set_protocol_version(*session, TLS1_3_VERSION) == 1) {
      return 1;
    }
    SSL_SESSION_free(std::exchange(*session, nullptr));
    return 0;
  }
};

Result<std::unique_ptr<TlsContext>> TlsContext::Create(std::uint32_t records_per_key) {
  using Callbacks = TlsStream::Callbacks;
  const core::OpenSslCall call;
  std::unique_ptr<TlsContext> tls(new TlsContext(records_per_key));
  SSL_CTX* context = tls->context_ = SSL_CTX_new(TLS_method());
  BIO_METHOD* buffers = tls->buffers_ = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "towline");
  if (context == nullptr || buffers == nullptr ||
      SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context, kCipherSuite) != 1 ||
      SSL_CTX_set1_groups_list(context, "X25519") != 1) {
    return core::OpenSslFailure(Code::kUnavailable, "cannot set up TLS");
  }
  BIO_meth_set_write_ex(buffers, Callbacks::Write);
  BIO_meth_set_read_ex(buffers, Callbacks::Read);
  BIO_meth_set_ctrl(buffers, Callbacks::Control);
  SSL_CTX_set_psk_use_session_callback(context, Callbacks::OfferKey);
  SSL_CTX_set_psk_find_session_callback(context, Callbacks::FindKey);
  // The host's configuration may have set these two.
  SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
  SSL_CTX_set_block_padding(context, 0);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
  // Only a handshake shows whether that configuration allows our cipher. It needs no socket so far.
  TlsStream trial(*tls, -1, {});
  if (!trial.Open(/*is_client=*/true) || (SSL_do_handshake(trial.ssl_) != 1 && !trial.starved_)) {
    return core::OpenSslFailure(
        Code::kUnavailable, "OpenSSL's configuration rules out TLS with AES-128-GCM and X25519");
  }
  tls->outgoing_size_ = 0;
  return tls;
}

TlsContext::~TlsContext() {
  const core::OpenSslCall call;
  SSL_CTX_free(context_);
  BIO_meth_free(buffers_);
}

Result<std::unique_ptr<TlsStream>> TlsStream::Start(TlsContext& context, int socket,
                                                    const core::Key& key, bool is_client) {
  std::unique_ptr<TlsStream> stream(new TlsStream(context, socket, key));
  if (!stream->Open(is_client)) {
    return core::OpenSslFailure(Code::kUnavailable, "cannot start TLS", ENOMEM);
  }
  if (is_client && !stream->ContinueHandshake()) return stream->failure_;
  return stream;
}

bool TlsStream::Open(bool is_client) {
  const core::OpenSslCall call;
  ssl_ = SSL_new(context_->context_);
  if (ssl_ == nullptr || !Attach(*context_)) return false;
  is_client ? SSL_set_connect_state(ssl_) : SSL_set_accept_state(ssl_);
  return true;
}

bool TlsStream::Attach(TlsContext& context) {
  const core::OpenSslCall call;
  BIO* bio = BIO_new(context.buffers_);
  if (bio == nullptr) return false;
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_, bio, bio);
  context_ = &context;
  return true;
}

void TlsStream::Detach() {
  const core::OpenSslCall call;
  SSL_set_bio(ssl_, nullptr, nullptr);
  context_ = nullptr;
}

TlsStream::~TlsStream() {
  const core::OpenSslCall call;
  SSL_free(ssl_);
}

// Returns false if it has failed.
bool TlsStream::ContinueHandshake() {
  const core::OpenSslCall call;
  starved_ = false;
  const bool done = SSL_do_handshake(ssl_) == 1;
  // A server that shows a certificate in place of the key has proved nothing.
  if (done ? SSL_session_reused(ssl_) != 1 : !starved_) {
    Fail("the handshake of TLS has failed");
  } else if (!Flush()) {  // A new socket has room for all of it, unless it is broken.
    failure_ = {Code::kPeerLost, "the connection ended in the handshake of TLS", errno};
  }
  established_ = done && failure_.ok();
  return failure_.ok();
}

ssize_t TlsStream::Fail(const char* what) {
  context_->outgoing_size_ = 0;  // Its alert would tell the peer no more than the end does.
  input_ = {};
  failure_ = core::OpenSslFailure(Code::kPeerLost, what, EBADMSG);
  errno = EBADMSG;
  return -1;
}

ssize_t TlsStream::Send(std::span<const iovec> vectors) {
  if (sealed_ == 0) sealed_ = Seal(vectors);
  if (sealed_ == 0) return Fail("cannot encrypt");
  return Flush() ? static_cast<ssize_t>(std::exchange(sealed_, 0)) : -1;
}

// Returns how many bytes it has put in records, all of them full but the last. 0 on failure.
std::size_t TlsStream::Seal(std::span<const iovec> vectors) {
  constexpr std::size_t kRecordBytes = TlsContext::kRecordBytes;
  auto& gathered = context_->gathered_;
  Bytes piece;
  const auto has_more = [&] {
    for (; piece.empty() && !vectors.empty(); vectors = vectors.subspan(1)) {
      piece = BytesOf(vectors.front());
    }
    return !piece.empty();
  };
  const auto take = [&piece](std::size_t most) {
    const Bytes part = piece.first(std::min(most, piece.size()));
    piece = piece.subspan(part.size());
    return part;
  };
  std::size_t total = 0;
  while (total < TlsContext::kBurstBytes && has_more()) {
    Bytes record = take(kRecordBytes);
    if (record.size() < kRecordBytes && has_more()) {
      auto* end = std::ranges::copy(record, gathered.begin()).out;
      while (end != gathered.end() && has_more()) {
        end = std::ranges::copy(take(static_cast<std::size_t>(gathered.end() - end)), end).out;
      }
      record = {gathered.begin(), end};
    }
    if (!SealRecord(record)) return 0;
    total += record.size();
  }
  return total;
}

bool TlsStream::SealRecord(Bytes plaintext) {
  if (++records_ == context_->records_per_key_) {
    records_ = 0;
    if (SSL_key_update(ssl_, SSL_KEY_UPDATE_NOT_REQUESTED) != 1) return false;
  }
  std::size_t written = 0;
  return SSL_write_ex(ssl_, plaintext.data(), plaintext.size(), &written) == 1;
}

// Returns false, with errno, unless all records are in the kernel.
bool TlsStream::Flush() {
  const bool is_fresh = backlog_.empty();
  const std::size_t fresh_size = std::exchange(context_->outgoing_size_, 0);
  Bytes rest = is_fresh ? Bytes(context_->outgoing_).first(fresh_size)
                        : Bytes(backlog_).subspan(backlog_sent_);
  while (!rest.empty()) {
    const ssize_t size = send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (size < 0) {
      const int error = errno;
      if (is_fresh && error == EAGAIN) backlog_.assign(rest.begin(), rest.end());
      backlog_sent_ = backlog_.size() - std::min(rest.size(), backlog_.size());
      errno = error;
      return false;
    }
    rest = rest.subspan(static_cast<std::size_t>(size));
  }
  backlog_ = std::vector<std::byte>();
  return true;
}

bool TlsStream::has_input() const { return !input_.empty() || SSL_pending(ssl_) > 0; }

ssize_t TlsStream::Receive(std::span<const iovec> vectors, std::size_t total) {
  if (!has_input()) {
    auto& incoming = context_->incoming_;
    const std::size_t wanted = std::min(total + TlsContext::kOverhead, incoming.size());
    const ssize_t size = recv(socket_, incoming.data(), wanted, 0);
    if (size <= 0) return size;
    input_ = Bytes(incoming).first(static_cast<std::size_t>(size));
  }
  if (!established_ && !ContinueHandshake()) {
    errno = EBADMSG;
    return -1;
  }
  std::size_t received = 0;
  starved_ = false;
  for (const iovec& vector : vectors) {
    for (std::size_t filled = 0; filled < vector.iov_len && established_ && has_input();) {
      std::size_t size = 0;
      if (SSL_read_ex(ssl_, static_cast<char*>(vector.iov_base) + filled, vector.iov_len - filled,
                      &size) != 1 &&
          !starved_) {
        return Fail("a record of TLS was damaged or forged");
      }
      filled += size;
      received += size;
    }
  }
  // A peer that follows the protocol makes OpenSSL answer nothing here.
  if (context_->outgoing_size_ != 0) return Fail("the peer has made TLS answer out of turn");
  if (received != 0) return static_cast<ssize_t>(received);
  errno = EAGAIN;
  return -1;
}

}  // namespace towline::tcp
