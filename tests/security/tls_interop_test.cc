// Our records against libssl's, set up from docs/wire-format.md alone.
#include <openssl/ssl.h>

#include "security/tls_pair.h"

namespace towline::test {
namespace {

// The parameter says whether our end is the client.
class BesideLibssl : public testing::TestWithParam<bool>, public TlsPair {
 protected:
  void SetUp() override {
    SSL* ssl = theirs.get();
    SSL_set_fd(ssl, sockets[1].get());
    SSL_set_num_tickets(ssl, 0);
    SSL_set_psk_use_session_callback(ssl, OfferKey);
    SSL_set_psk_find_session_callback(ssl, FindKey);
    GetParam() ? SSL_set_accept_state(ssl) : SSL_set_connect_state(ssl);
    ours = Must(tcp::TlsStream::Start(*context, sockets[0].get(), KeyOf(1), GetParam()));
    for (int turn = 0; turn < 3; ++turn) {
      SSL_do_handshake(ssl);
      ASSERT_TRUE(ReceiveAll(*ours, received)) << ours->failure();
    }
    ASSERT_TRUE(ours->established());
    ASSERT_EQ(SSL_is_init_finished(ssl), 1);
  }

  static int OfferKey(SSL* ssl, const EVP_MD*, const unsigned char** identity, std::size_t* size,
                      SSL_SESSION** session) {
    *identity = reinterpret_cast<const unsigned char*>("towline");
    *size = 7;
    return FindKey(ssl, nullptr, 0, session);
  }
  static int FindKey(SSL* ssl, const unsigned char*, std::size_t, SSL_SESSION** session) {
    constexpr std::array<unsigned char, 2> kAes128Gcm{0x13, 0x01};
    *session = SSL_SESSION_new();
    SSL_SESSION_set1_master_key(*session, core::Octets(Bytes(KeyOf(1))), sizeof(core::Key));
    SSL_SESSION_set_cipher(*session, SSL_CIPHER_find(ssl, kAes128Gcm.data()));
    return SSL_SESSION_set_protocol_version(*session, TLS1_3_VERSION);
  }

  static constexpr std::array kSizes{1, 15, 16, 17, 1000, 16383, 16384, 16385, 50'000};

  const std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> settings{SSL_CTX_new(TLS_method()),
                                                              SSL_CTX_free};
  const std::unique_ptr<SSL, void (*)(SSL*)> theirs{SSL_new(settings.get()), SSL_free};
  std::unique_ptr<tcp::TlsStream> ours;
  Buffer received;
};
INSTANTIATE_TEST_SUITE_P(, BesideLibssl, testing::Bool(),
                         [](const auto& run) { return run.param ? "client" : "server"; });

TEST_P(BesideLibssl, ItReadsOurRecordsThroughChangesOfKey) {
  int updates = 0;
  SSL_set_msg_callback_arg(theirs.get(), &updates);
  SSL_set_msg_callback(theirs.get(),
                       [](int, int, int type, const void*, std::size_t, SSL*, void* count) {
                         if (type == SSL3_RT_HANDSHAKE) ++*static_cast<int*>(count);
                       });
  for (int round = 0; round < 3; ++round) {
    for (const int size : kSizes) {
      const Buffer data = Pattern(static_cast<std::size_t>(size));
      ASSERT_EQ(Send(*ours, data), size);
      Buffer buffer(data.size());
      for (int at = 0, read = 0; at < size; at += read) {
        read = SSL_read(theirs.get(), buffer.data() + at, size - at);
        ASSERT_GT(read, 0);
      }
      EXPECT_TRUE(SameBytes(buffer, data));
    }
  }
  EXPECT_EQ(updates, 5);  // For 39 records.
}

// More than 256 records under one key, so that their number takes two bytes of the nonce.
TEST_P(BesideLibssl, WeReadItsRecordsWithPaddingAndThroughChangesOfKey) {
  for (std::size_t round = 0; round < 32; ++round) {
    if (round >= 30) SSL_key_update(theirs.get(), SSL_KEY_UPDATE_NOT_REQUESTED);
    SSL_set_block_padding(theirs.get(), round % 2 * 512);
    for (const int size : kSizes) {
      Buffer data = Pattern(static_cast<std::size_t>(size));
      data.back() = std::byte{0};  // Which is no padding.
      ASSERT_EQ(SSL_write(theirs.get(), data.data(), size), size);
      ASSERT_TRUE(ReceiveAll(*ours, received)) << ours->failure();
      EXPECT_TRUE(SameBytes(std::exchange(received, {}), data));
    }
  }
}

TEST_P(BesideLibssl, AnAlertIsNotTakenForData) {
  SSL_shutdown(theirs.get());
  EXPECT_FALSE(ReceiveAll(*ours, received));
  EXPECT_TRUE(received.empty());
}

TEST_P(BesideLibssl, ManyQuestionsGetOneAnswerThatWouldEndAnyRecord) {
  for (int question = 0; question < 3; ++question) {
    SSL_key_update(theirs.get(), SSL_KEY_UPDATE_REQUESTED);
    ASSERT_EQ(SSL_write(theirs.get(), "x", 1), 1);
  }
  ASSERT_TRUE(ReceiveAll(*ours, received)) << ours->failure();
  ASSERT_TRUE(ours->has_output());
  ASSERT_EQ(ours->Send({}), 0);
  EXPECT_FALSE(ours->has_output());
  constexpr std::size_t kLongest = tcp::RecordProtection::kMaxRecord;
  Buffer buffer(3 * kLongest);
  const ssize_t size = recv(sockets[1].get(), buffer.data(), buffer.size(), MSG_PEEK);
  EXPECT_EQ(size / static_cast<ssize_t>(kLongest), 1);

  ours->AskForPadding();
  ASSERT_EQ(Send(*ours, BytesOf("y")), 1);
  ASSERT_EQ(SSL_read(theirs.get(), buffer.data(), 2), 1);
  ASSERT_EQ(SSL_write(theirs.get(), "z", 1), 1);
  ASSERT_TRUE(ReceiveAll(*ours, received)) << ours->failure();
  EXPECT_TRUE(SameBytes(received, BytesOf("xxxz")));
}

}  // namespace
}  // namespace towline::test
