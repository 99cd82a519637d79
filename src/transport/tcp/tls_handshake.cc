#include "transport/tcp/tls_handshake.h"

#include <openssl/ssl.h>

#include <array>
#include <cerrno>
#include <string_view>
#include <utility>

namespace towline::tcp {
namespace {

constexpr const char* kCipherSuite = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> kCipherSuiteId{0x13, 0x01};
constexpr std::string_view kIdentity = "towline";

}  // namespace

struct TlsHandshake::Callbacks {
  static TlsHandshake& Of(const SSL* ssl) {
    return *static_cast<TlsHandshake*>(SSL_get_app_data(ssl));
  }

  // Of the client, and of the server. Each gives OpenSSL the key, and returns 0 if it cannot.
  static int OfferKey(SSL* ssl, const EVP_MD*, const unsigned char** identity, std::size_t* size,
                      SSL_SESSION** session) {
    *identity = reinterpret_cast<const unsigned char*>(kIdentity.data());
    *size = kIdentity.size();
    return FindKey(ssl, *identity, *size, session);
  }
  static int FindKey(SSL* ssl, const unsigned char*, std::size_t, SSL_SESSION** session) {
    const Bytes key = Of(ssl).key_;
    *session = SSL_SESSION_new();
    if (*session != nullptr &&
        SSL_SESSION_set1_master_key(*session, core::Octets(key), key.size()) == 1 &&
        SSL_SESSION_set_cipher(*session, SSL_CIPHER_find(ssl, kCipherSuiteId.data())) == 1 &&
        SSL_SESSION_set_protocol_version(*session, TLS1_3_VERSION) == 1) {
      return 1;
    }
    SSL_SESSION_free(std::exchange(*session, nullptr));
    return 0;
  }

  // libssl gives secrets out only as the lines of a key log: a label, the client's random and the
  // secret, the last two in hexadecimal.
  static void OnSecret(const SSL* ssl, const char* text) {
    const std::string_view line = text;
    const bool is_servers = line.starts_with("SERVER_TRAFFIC_SECRET_0 ");
    if (!is_servers && !line.starts_with("CLIENT_TRAFFIC_SECRET_0 ")) return;
    TlsHandshake& self = Of(ssl);
    const MutableBytes secret =
        is_servers == (SSL_is_server(ssl) == 1) ? self.our_secret_ : self.peers_secret_;
    std::size_t size = 0;
    OPENSSL_hexstr2buf_ex(core::Octets(secret), secret.size(), &size, text + line.rfind(' ') + 1,
                          0);
    if (size == secret.size()) ++self.secrets_;
  }
};

void TlsHandshake::Free::operator()(ssl_ctx_st* settings) const {
  const core::OpenSslCall call;
  SSL_CTX_free(settings);
}

void TlsHandshake::Free::operator()(ssl_st* ssl) const {
  const core::OpenSslCall call;
  SSL_free(ssl);
}

Result<TlsHandshake::Settings> TlsHandshake::MakeSettings() {
  const core::OpenSslCall call;
  Settings settings(SSL_CTX_new(TLS_method()));
  SSL_CTX* const context = settings.get();
  if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context, kCipherSuite) != 1 ||
      SSL_CTX_set1_groups_list(context, "X25519") != 1) {
    return core::OpenSslFailure(Code::kUnavailable, "cannot set up TLS");
  }
  SSL_CTX_set_psk_use_session_callback(context, Callbacks::OfferKey);
  SSL_CTX_set_psk_find_session_callback(context, Callbacks::FindKey);
  SSL_CTX_set_keylog_callback(context, Callbacks::OnSecret);
  // The host's configuration may have set these two.
  SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
  SSL_CTX_set_block_padding(context, 0);
  // A ticket would be a record under the traffic secret, whose first nonce is ours to use.
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
  // Only a handshake shows whether that configuration allows our cipher.
  MutableBytes no_input;
  const auto trial = TlsHandshake(settings, {}, /*is_client=*/true).Continue(no_input);
  if (trial.ok()) return settings;
  return Status(Code::kUnavailable,
                "OpenSSL's configuration rules out TLS with AES-128-GCM and X25519; " +
                    std::string(trial.status().message()));
}

TlsHandshake::TlsHandshake(const Settings& settings, const core::Key& key, bool is_client)
    : key_(key) {
  const core::OpenSslCall call;
  ssl_.reset(SSL_new(settings.get()));
  core::RequireMemory(ssl_ != nullptr && SSL_set_app_data(ssl_.get(), this) == 1);
  is_client ? SSL_set_connect_state(ssl_.get()) : SSL_set_accept_state(ssl_.get());
  SSL_set_bio(ssl_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  core::RequireMemory(SSL_get_rbio(ssl_.get()) != nullptr && SSL_get_wbio(ssl_.get()) != nullptr);
}

TlsHandshake::~TlsHandshake() {
  OPENSSL_cleanse(our_secret_.data(), our_secret_.size());
  OPENSSL_cleanse(peers_secret_.data(), peers_secret_.size());
}

Result<std::vector<std::byte>> TlsHandshake::Continue(MutableBytes& input) {
  const core::OpenSslCall call;
  SSL* const ssl = ssl_.get();
  BIO* const in = SSL_get_rbio(ssl);
  BIO* const out = SSL_get_wbio(ssl);
  core::RequireMemory(input.empty() ||
                      BIO_write(in, input.data(), static_cast<int>(input.size())) > 0);
  BIO_clear_retry_flags(in);
  done_ = SSL_do_handshake(ssl) == 1;
  // A server that shows a certificate in place of the key has proved nothing.
  if (done_ ? SSL_session_reused(ssl) != 1 || secrets_ != 2 : !BIO_should_read(in)) {
    done_ = false;
    return core::OpenSslFailure(Code::kPeerLost, "the handshake of TLS has failed", EBADMSG);
  }
  input = input.last(BIO_ctrl_pending(in));  // libssl reads no further than it must.
  std::vector<std::byte> output(BIO_ctrl_pending(out));
  BIO_read(out, output.data(), static_cast<int>(output.size()));
  return output;
}

}  // namespace towline::tcp
