// What the C functions add to those of C++. The tests of the package compile a caller as C.
#include <array>
#include <cstring>
#include <string>
#include <thread>

#include "support/testbed.h"
#include "towline/towline_c.h"

namespace towline::test {
namespace {

template <typename Struct>
Struct Sized() {
  Struct value{};
  value.struct_size = sizeof value;
  return value;
}

template <typename Handle>
std::string TextFrom(std::size_t (*write)(const Handle*, char*, std::size_t),
                     const Handle* handle) {
  std::string text(write(handle, nullptr, 0), ' ');
  write(handle, text.data(), text.size() + 1);
  return text;
}

#define EXPECT_CODE(call, code) EXPECT_EQ(call, code) << towline_last_message()

// One worker, connected to itself through a listener that hands the caller to another.
class CApi : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(towline_options_create(&options), TOWLINE_OK);
    EXPECT_CODE(towline_options_set(options, "devices", "lo"), TOWLINE_OK);
    ASSERT_EQ(towline_worker_create(options, &worker), TOWLINE_OK);
    const auto accept = [](void* self, towline_connection_request* request) {
      std::size_t size = 0;
      const void* data = towline_connection_request_private_data(request, &size);
      EXPECT_EQ(std::string_view(static_cast<const char*>(data), size), "me");
      EXPECT_CODE(towline_connection_request_accept(request, &static_cast<CApi*>(self)->server),
                  TOWLINE_OK);
      towline_endpoint* again = nullptr;
      EXPECT_CODE(towline_connection_request_accept(request, &again), TOWLINE_STALE_HANDLE);
      towline_connection_request_free(request);
    };
    const auto hand_on = [](void* inbox, towline_connection_request* request) {
      EXPECT_CODE(
          towline_connection_request_hand_to(request, static_cast<towline_listener*>(inbox)),
          TOWLINE_OK);
      towline_connection_request_free(request);
    };
    towline_listener* inbox = nullptr;
    towline_listener* port = nullptr;
    EXPECT_CODE(towline_worker_listen(worker, nullptr, accept, this, &inbox), TOWLINE_OK);
    EXPECT_CODE(towline_worker_listen(worker, "127.0.0.1:0", hand_on, inbox, &port), TOWLINE_OK);
    auto connect = Sized<towline_connect_options>();
    connect.private_data = "me";
    connect.private_data_size = 2;
    EXPECT_CODE(towline_worker_connect(worker, TextFrom(towline_listener_host_port, port).c_str(),
                                       &connect, &client),
                TOWLINE_OK);
    EXPECT_CODE(Finish(towline_endpoint_flush(client)), TOWLINE_OK);
    towline_listener_free(port);
    towline_listener_free(inbox);
  }
  void TearDown() override {
    towline_worker_free(worker);
    towline_endpoint_free(client);
    towline_endpoint_free(server);
    towline_options_free(options);
  }

  towline_code Finish(towline_request* request) { return towline_request_finish(request, &done); }

  towline_options* options = nullptr;
  towline_worker* worker = nullptr;
  towline_endpoint* client = nullptr;
  towline_endpoint* server = nullptr;
  towline_completion done = Sized<towline_completion>();
};

TEST_F(CApi, AMessageIsProbedClaimedAndScattered) {
  std::string first = "ab";
  std::string second = "cde";
  const std::array<towline_buffer, 2> parts{{{first.data(), 2}, {second.data(), 3}}};
  auto send = Sized<towline_send_options>();
  send.immediate = 9;
  send.mode = TOWLINE_SEND_CONFIRMED;
  EXPECT_CODE(Finish(towline_endpoint_send_list(client, 0x17, parts.data(), 2, &send)), TOWLINE_OK);

  auto envelope = Sized<towline_envelope>();
  EXPECT_CODE(towline_endpoint_probe(server, 7, TOWLINE_EXACT_TAG, &envelope), TOWLINE_NO_MESSAGE);
  EXPECT_CODE(towline_worker_probe(worker, 7, 0xf, &envelope), TOWLINE_OK);
  EXPECT_EQ(std::tuple(envelope.tag, envelope.length, envelope.immediate, envelope.source,
                       envelope.sender),
            std::tuple(0x17, 5, 9, towline_endpoint_id(server), towline_worker_id(worker)));

  towline_message* message = nullptr;
  ASSERT_EQ(towline_message_create(&message), TOWLINE_OK);
  EXPECT_CODE(towline_message_envelope(message, &envelope), TOWLINE_STALE_HANDLE);
  EXPECT_CODE(Finish(towline_endpoint_claim(server, 0, TOWLINE_ANY_TAG, message)), TOWLINE_OK);
  const std::array<towline_buffer, 2> swapped{parts[1], parts[0]};
  EXPECT_CODE(Finish(towline_message_receive_list(message, swapped.data(), 2, nullptr)),
              TOWLINE_OK);
  EXPECT_EQ(second + '|' + first, "abc|de");
  EXPECT_EQ(done.length, 5);
  towline_message_free(message);
}

TEST_F(CApi, AnActiveMessageReachesItsHandler) {
  towline_message* message = nullptr;
  towline_worker_on_active_message(
      worker, 3,
      [](void* kept, towline_message* got) { *static_cast<towline_message**>(kept) = got; },
      static_cast<void*>(&message));
  std::string body = "body";
  const towline_buffer segment{body.data(), body.size()};
  EXPECT_CODE(
      Finish(towline_endpoint_send_active_message(client, 3, "head", 4, &segment, 1, nullptr)),
      TOWLINE_OK);
  while (message == nullptr) towline_worker_wait(worker, TOWLINE_FOREVER);
  std::size_t size = 0;
  EXPECT_EQ(std::memcmp(towline_message_header(message, &size), "head", 4), 0);
  EXPECT_EQ(size, 4);
  EXPECT_EQ(*towline_message_segment_sizes(message, &size), 4);
  std::string buffer(4, ' ');
  EXPECT_CODE(Finish(towline_message_receive(message, buffer.data(), 4)), TOWLINE_OK);
  EXPECT_EQ(buffer, body);
  towline_message_free(message);
}

TEST_F(CApi, CompletionsComeByCallbackOrFromAQueueWithTheirCauses) {
  towline_queue* queue = nullptr;
  ASSERT_EQ(towline_queue_create(&queue), TOWLINE_OK);
  std::array<char, 2> buffers{};
  for (char& buffer : buffers) {
    towline_request* receive = towline_endpoint_receive(server, 1, TOWLINE_EXACT_TAG, &buffer, 1);
    EXPECT_CODE(towline_request_report_to(receive, queue, &buffer), TOWLINE_OK);
    towline_request_free(receive);
  }
  EXPECT_CODE(towline_queue_pop(queue, &done), TOWLINE_NO_MESSAGE);
  towline_completion unsized{};
  EXPECT_CODE(towline_queue_pop(queue, &unsized), TOWLINE_INVALID_ARGUMENT);
  EXPECT_CODE(Finish(towline_endpoint_send(client, 1, "a", 1, nullptr)), TOWLINE_OK);
  EXPECT_CODE(Finish(towline_endpoint_send(client, 1, "bc", 2, nullptr)), TOWLINE_OK);
  for (char& buffer : buffers) {
    while (towline_queue_pop(queue, &done) != TOWLINE_OK)
      towline_worker_wait(worker, TOWLINE_FOREVER);
    EXPECT_EQ(done.context, &buffer);
    EXPECT_EQ(done.code, buffer == 'a' ? TOWLINE_OK : TOWLINE_TRUNCATED);
  }
  EXPECT_CONTAINS(towline_last_message(), "truncated");

  std::string cause;
  towline_request* timed = towline_worker_receive(worker, 2, TOWLINE_EXACT_TAG, nullptr, 0);
  EXPECT_FALSE(towline_request_wait_for(timed, 1000));
  towline_request_set_timeout(timed, 1000);
  towline_request_on_complete(
      timed,
      [](const towline_completion* completion) {
        *static_cast<std::string*>(completion->context) = towline_last_message();
      },
      &cause);
  towline_request_free(timed);

  towline_request* unseen = towline_endpoint_flush(client);
  towline_request_report_to(unseen, queue, nullptr);
  towline_queue_free(queue);
  EXPECT_CODE(Finish(unseen), TOWLINE_OK);
  while (cause.empty()) towline_worker_wait(worker, TOWLINE_FOREVER);
  EXPECT_CONTAINS(cause, "was waiting for a message from any peer");
}

TEST_F(CApi, OneSidedOperationsKeepToTheirKeys) {
  towline_region* region = nullptr;
  towline_region* lease = nullptr;
  towline_key* made = nullptr;
  towline_key* key = nullptr;
  ASSERT_EQ(towline_worker_allocate(worker, 64, nullptr, &region), TOWLINE_OK);
  ASSERT_EQ(towline_region_key(region, &made), TOWLINE_OK);
  ASSERT_EQ(towline_key_parse(TextFrom(towline_key_to_string, made).c_str(), &key), TOWLINE_OK);
  towline_key_free(made);

  std::uint64_t word = 40;
  auto access = Sized<towline_access_options>();
  access.notify = true;
  access.notify_tag = 5;
  const towline_piece piece{8, &word, sizeof word};
  towline_request* put = towline_endpoint_put_batch(client, key, &piece, 1, &access);
  towline_endpoint_fence(client);
  EXPECT_CODE(Finish(towline_endpoint_atomic64(client, key, 8, TOWLINE_ATOMIC_ADD, 2)), TOWLINE_OK);
  EXPECT_EQ(done.fetched, 40);
  EXPECT_CODE(Finish(put), TOWLINE_OK);
  EXPECT_CODE(Finish(towline_worker_receive(worker, 5, TOWLINE_EXACT_TAG, nullptr, 0)), TOWLINE_OK);
  EXPECT_CODE(Finish(towline_endpoint_compare_swap64(client, key, 8, 42, 43)), TOWLINE_OK);
  towline_key_free(key);

  ASSERT_EQ(towline_region_lease(region, 8, 8, TOWLINE_RIGHT_GET, &lease), TOWLINE_OK);
  ASSERT_EQ(towline_region_key(lease, &key), TOWLINE_OK);
  EXPECT_CODE(Finish(towline_endpoint_get(client, key, 0, &word, 8, nullptr)), TOWLINE_OK);
  EXPECT_EQ(word, 43);
  EXPECT_CODE(Finish(towline_endpoint_put(client, key, 0, &word, 8, nullptr)),
              TOWLINE_REMOTE_ACCESS);
  EXPECT_EQ(done.delivery, TOWLINE_NOT_DELIVERED);
  towline_key_free(key);
  towline_region_free(lease);
  towline_region_free(region);
}

TEST_F(CApi, StructsOfOlderAndNewerCallersWork) {
  struct Newer {
    towline_send_options known = {sizeof(Newer), 7, TOWLINE_SEND_STANDARD, {}, {}, {}};
    std::uint64_t unknown = 0;
  } newer;
  EXPECT_CODE(Finish(towline_endpoint_send(client, 1, nullptr, 0, &newer.known)), TOWLINE_OK);
  newer.unknown = 1;
  EXPECT_CODE(Finish(towline_endpoint_send(client, 1, nullptr, 0, &newer.known)),
              TOWLINE_INVALID_ARGUMENT);
  EXPECT_CONTAINS(towline_last_message(), "does not know");
  newer.known.struct_size = 0;
  EXPECT_EQ(towline_endpoint_send(client, 1, nullptr, 0, &newer.known), nullptr);
  EXPECT_CONTAINS(towline_last_message(), "TOWLINE_INIT");

  done.struct_size = offsetof(towline_completion, immediate);
  done.immediate = 99;
  EXPECT_CODE(Finish(towline_worker_receive(worker, 1, TOWLINE_EXACT_TAG, nullptr, 0)), TOWLINE_OK);
  EXPECT_EQ(done.tag, 1);
  EXPECT_EQ(done.immediate, 99);

  struct Longer {
    towline_counters known{};
    std::uint64_t unknown = 99;
  } longer;
  longer.known.struct_size = sizeof longer;
  EXPECT_CODE(towline_worker_counters(worker, &longer.known), TOWLINE_OK);
  EXPECT_EQ(std::tuple(longer.known.messages_sent, longer.known.endpoints, longer.unknown),
            std::tuple(1, 2, 0));
}

TEST_F(CApi, BadArgumentsFailWithTheirCause) {
  EXPECT_CODE(Finish(towline_endpoint_send(nullptr, 1, "a", 1, nullptr)), TOWLINE_STALE_HANDLE);
  EXPECT_CODE(Finish(towline_endpoint_send(client, 1, nullptr, 1, nullptr)),
              TOWLINE_INVALID_ARGUMENT);
  EXPECT_CODE(Finish(towline_endpoint_get(client, nullptr, 0, nullptr, 0, nullptr)),
              TOWLINE_INVALID_ARGUMENT);
  EXPECT_CODE(Finish(towline_worker_claim(worker, 0, 0, nullptr)), TOWLINE_INVALID_ARGUMENT);
  const towline_buffer one{};
  EXPECT_CODE(Finish(towline_endpoint_send_list(client, 1, &one, SIZE_MAX, nullptr)),
              TOWLINE_INVALID_ARGUMENT);
  EXPECT_CODE(Finish(towline_endpoint_send(client, 1, "a", SIZE_MAX, nullptr)),
              TOWLINE_INVALID_ARGUMENT);
  EXPECT_CODE(
      Finish(towline_endpoint_atomic64(client, nullptr, 0, static_cast<towline_atomic_op>(99), 0)),
      TOWLINE_INVALID_ARGUMENT);
  EXPECT_CONTAINS(towline_last_message(), "towline_atomic_op");
  EXPECT_STRNE(towline_code_name(static_cast<towline_code>(256)), "ok");
  towline_endpoint* endpoint = client;
  EXPECT_CODE(towline_worker_connect(nullptr, "127.0.0.1:1", nullptr, &endpoint),
              TOWLINE_STALE_HANDLE);
  EXPECT_EQ(endpoint, nullptr);
  EXPECT_CODE(towline_worker_connect(worker, nullptr, nullptr, &endpoint),
              TOWLINE_INVALID_ARGUMENT);
  EXPECT_CODE(towline_worker_advertise(worker, nullptr), TOWLINE_INVALID_ARGUMENT);
  EXPECT_FALSE(towline_worker_progress(nullptr));
  EXPECT_CODE(towline_options_set(options, "eager_limit", "lots"), TOWLINE_INVALID_ARGUMENT);
  EXPECT_CONTAINS(towline_last_message(), "eager_limit");

  std::array<char, 3> short_text{'x', 'x', 'x'};
  EXPECT_EQ(towline_endpoint_transport(client, short_text.data(), short_text.size()), 3);
  EXPECT_STREQ(short_text.data(), "sh");
}

// As a binding does that keeps its worker in a thread's own variable.
TEST_F(CApi, FailuresAreReportedWhileAThreadEnds) {
  struct AtThreadExit {
    ~AtThreadExit() {
      std::uint64_t bytes = 0;
      towline_parse_size("a second size that is none", &bytes);
      message = towline_last_message();
    }
    std::string& message;
  };
  std::string message;
  std::thread([&message] {
    thread_local const AtThreadExit last{message};
    std::uint64_t bytes = 0;
    towline_parse_size("a first size that is none", &bytes);
    EXPECT_CONTAINS(towline_last_message(), "a first");
  }).join();
  EXPECT_CONTAINS(message, "a second");
}

TEST_F(CApi, AnEndIsReportedAndLanesAreListed) {
  std::string transports;
  towline_endpoint_lanes(
      client,
      [](void* all, const towline_lane* lane) {
        *static_cast<std::string*>(all) += lane->transport;
      },
      &transports);
  EXPECT_EQ(transports, "shm");
  std::vector<std::uint64_t> ids;
  const auto note = [](void* all, towline_endpoint* endpoint) {
    static_cast<std::vector<std::uint64_t>*>(all)->push_back(towline_endpoint_id(endpoint));
    towline_endpoint_free(endpoint);
  };
  EXPECT_CODE(towline_worker_endpoints(worker, note, &ids), TOWLINE_OK);
  EXPECT_EQ(ids, (std::vector{towline_endpoint_id(client), towline_endpoint_id(server)}));
  towline_code end = TOWLINE_OK;
  towline_endpoint_on_end(
      server, [](void* kept, towline_code code) { *static_cast<towline_code*>(kept) = code; },
      &end);
  EXPECT_CODE(Finish(towline_endpoint_close(client)), TOWLINE_OK);
  while (end == TOWLINE_OK) towline_worker_wait(worker, TOWLINE_FOREVER);
  EXPECT_EQ(end, TOWLINE_PEER_CLOSED);
  EXPECT_STREQ(towline_code_name(towline_endpoint_status(client)), "closed");
}

TEST_F(CApi, TheHostShowsSettingsThatWereSetByName) {
  EXPECT_CODE(towline_options_set(options, " Eager_Limit ", "1 MiB\n"), TOWLINE_OK);
  towline_host* host = nullptr;
  ASSERT_EQ(towline_host_inspect(options, &host), TOWLINE_OK);
  std::string all;
  auto setting = Sized<towline_setting>();
  for (std::size_t i = 0; towline_host_setting(host, i, &setting); ++i) {
    all += std::string(setting.variable) + '=' + setting.value + ' ' + setting.origin + '\n';
  }
  auto device = Sized<towline_device>();
  for (std::size_t i = 0; towline_host_device(host, i, &device); ++i) {
    all += std::string(device.transport) + ' ' + device.name + '\n';
  }
  EXPECT_CONTAINS(all, "TOWLINE_EAGER_LIMIT=1 MiB option");
  EXPECT_CONTAINS(all, "tcp lo");
  towline_host_free(host);
}

TEST_F(CApi, AJobLendsItsWorker) {
  auto join = Sized<towline_job_options>();
  join.root = "127.0.0.1:0";
  join.size = 1;
  join.rank = 1;
  join.worker = options;
  towline_job* job = nullptr;
  EXPECT_CODE(towline_job_join(&join, &job), TOWLINE_INVALID_ARGUMENT);
  EXPECT_CONTAINS(towline_last_message(), "TOWLINE_RANK");
  join.rank = 0;
  ASSERT_EQ(towline_job_join(&join, &job), TOWLINE_OK);
  towline_endpoint* self = nullptr;
  EXPECT_CODE(towline_job_connect(job, 0, &self), TOWLINE_OK);
  EXPECT_CODE(Finish(towline_endpoint_send(self, 1, nullptr, 0, nullptr)), TOWLINE_OK);
  EXPECT_CODE(
      Finish(towline_worker_receive(towline_job_worker(job), 1, TOWLINE_EXACT_TAG, nullptr, 0)),
      TOWLINE_OK);
  EXPECT_EQ(towline_job_rank_of(job, done.sender), 0);
  EXPECT_CODE(towline_job_leave(job, 0), TOWLINE_OK);
  towline_endpoint_free(self);
  towline_job_free(job);
}

}  // namespace
}  // namespace towline::test
