// Towline for C11, and for languages that call C. Each function does what its C++ namesake does,
// and the C++ headers are the reference for that. This one says what differs.
//
// Each handle that you are given is yours, and has a function that frees it. NULL acts as an empty
// handle does in C++: calls on it fail with TOWLINE_STALE_HANDLE.
//
// A function that can fail returns a code, and leaves the details with the calling thread.
//
// A struct that may grow begins with its size, which must be set:
//
//   towline_completion done = TOWLINE_INIT(done);
//
// Zero is the default of every other field, and NULL stands for options that are all defaults. A
// field that is newer than the library must be zero, and reads as zero.
//
// A function with `text` and `capacity` writes as snprintf does, and returns the whole length.
// Times are nanoseconds.
#ifndef TOWLINE_TOWLINE_C_H
#define TOWLINE_TOWLINE_C_H

// NOLINTBEGIN(modernize-*, *-deprecated-headers): this is C.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define TOWLINE_ANY_INT : int  // An enum of C may hold a value that it does not name.
extern "C" {
#else
#define TOWLINE_ANY_INT
#endif

#define TOWLINE_INIT(variable) {.struct_size = sizeof(variable)}
#define TOWLINE_FOREVER INT64_MAX
#define TOWLINE_MAX_SEGMENTS 131072
#define TOWLINE_MAX_PIECES 16777216
#define TOWLINE_MAX_HEADER_BYTES 65536
#define TOWLINE_MAX_PRIVATE_DATA_BYTES 16384
#define TOWLINE_KEY_BYTES 64
#define TOWLINE_COMPACT_ADDRESS_BYTES 64
// Masks of a receive.
#define TOWLINE_EXACT_TAG UINT64_MAX
#define TOWLINE_ANY_TAG UINT64_C(0)

typedef struct towline_address towline_address;
typedef struct towline_connection_request towline_connection_request;
typedef struct towline_endpoint towline_endpoint;
typedef struct towline_host towline_host;
typedef struct towline_job towline_job;
typedef struct towline_key towline_key;
typedef struct towline_listener towline_listener;
typedef struct towline_message towline_message;
typedef struct towline_options towline_options;
typedef struct towline_queue towline_queue;
typedef struct towline_region towline_region;
typedef struct towline_request towline_request;
typedef struct towline_worker towline_worker;

// Failures

typedef enum towline_code TOWLINE_ANY_INT {
  TOWLINE_OK,
  TOWLINE_CANCELLED,
  TOWLINE_DEADLINE,
  TOWLINE_TRUNCATED,
  TOWLINE_DECLINED,
  TOWLINE_WITHDRAWN,
  TOWLINE_NO_MESSAGE,
  TOWLINE_REMOTE_ACCESS,
  TOWLINE_INTERRUPTED,
  TOWLINE_CLOSED,
  TOWLINE_ABORTED,
  TOWLINE_PEER_CLOSED,
  TOWLINE_PEER_ABORTED,
  TOWLINE_PEER_LOST,
  TOWLINE_REFUSED,
  TOWLINE_REJECTED,
  TOWLINE_PROTOCOL,
  TOWLINE_DEVICE,
  TOWLINE_INVALID_ARGUMENT,
  TOWLINE_STALE_HANDLE,
  TOWLINE_LIMIT,
  TOWLINE_UNAVAILABLE,
  TOWLINE_AUTHENTICATION
} towline_code;

typedef enum towline_delivery TOWLINE_ANY_INT {
  TOWLINE_DELIVERY_NOT_APPLICABLE,
  TOWLINE_NOT_DELIVERED,
  TOWLINE_DELIVERY_UNKNOWN
} towline_delivery;

// The text is static.
const char* towline_code_name(towline_code code);

// Of the latest failure that this thread was told of, by a return value, a completion or a
// callback. The message is one line of up to 2 KiB, with the cause and the peer. It lasts until the
// thread's next failure.
towline_code towline_last_code(void);
const char* towline_last_message(void);
towline_delivery towline_last_delivery(void);
int towline_last_errno(void);
// Sets those four, for layers that report failures of their own. Returns `code`.
towline_code towline_fail(towline_code code, const char* message, towline_delivery delivery,
                          int system_error);

// Settings

typedef enum towline_log_level TOWLINE_ANY_INT {
  TOWLINE_LOG_WARNING = 1,
  TOWLINE_LOG_INFO,
  TOWLINE_LOG_DEBUG
} towline_log_level;

towline_code towline_options_create(towline_options** options);
// As WorkerOptions::Set: ("eager_limit", "1M"), ("shared", "on").
towline_code towline_options_set(towline_options* options, const char* name, const char* value);
towline_code towline_options_set_log_sink(towline_options* options,
                                          void (*sink)(void* context, towline_log_level level,
                                                       const char* line),
                                          void* context);
void towline_options_free(towline_options* options);

// Requests

typedef struct towline_envelope {
  size_t struct_size;
  uint64_t tag;
  uint64_t length;
  uint64_t source;  // The id of an endpoint.
  uint64_t sender;  // The id of a worker.
  uint32_t immediate;
  uint32_t reserved;
} towline_envelope;

typedef struct towline_completion {
  size_t struct_size;
  void* context;  // As it was given with the callback or the queue.
  towline_code code;
  towline_delivery delivery;
  uint64_t fetched;
  // As in towline_envelope.
  uint64_t tag;
  uint64_t length;
  uint64_t source;
  uint64_t sender;
  uint32_t immediate;
  uint32_t reserved;
} towline_completion;

// A function that returns a request reports its failures through that. It returns NULL only if its
// handle is NULL, an argument is malformed or memory has run out, and has then started nothing.
// A NULL request counts as done, with the thread's latest failure.
bool towline_request_done(const towline_request* request);
// These two return the completion's code. `completion` may be NULL. The second also frees the
// request.
towline_code towline_request_wait(towline_request* request, towline_completion* completion);
towline_code towline_request_finish(towline_request* request, towline_completion* completion);
bool towline_request_wait_for(towline_request* request, int64_t timeout);
void towline_request_set_timeout(towline_request* request, int64_t timeout);

void towline_request_cancel(towline_request* request);
bool towline_request_try_cancel(towline_request* request);
// After success of either, the request may be freed and carries on. A NULL callback takes either
// back. While it has one, a second gets a completion with TOWLINE_INVALID_ARGUMENT. One that is
// still owed when its worker is freed is never called, nor queued.
towline_code towline_request_on_complete(towline_request* request,
                                         void (*callback)(const towline_completion* completion),
                                         void* context);
towline_code towline_request_report_to(towline_request* request, towline_queue* queue,
                                       void* context);
// Cancels it if it is pending, and has neither a callback nor a queue.
void towline_request_free(towline_request* request);

// Completions, in the order in which they came, of any workers' requests. Any thread may use it.
towline_code towline_queue_create(towline_queue** queue);
// Returns TOWLINE_NO_MESSAGE if it is empty, and TOWLINE_OK with a completion, also a failed one.
// It makes no progress: use towline_worker_progress or towline_worker_wait.
towline_code towline_queue_pop(towline_queue* queue, towline_completion* completion);
// The requests that report to it carry on, unseen.
void towline_queue_free(towline_queue* queue);

// Addresses and keys. Their bytes last as long as they do.

towline_code towline_address_from_bytes(const void* bytes, size_t size, towline_address** address);
towline_code towline_address_parse(const char* text, towline_address** address);
towline_code towline_address_compact(const towline_address* address, towline_address** compact);
const void* towline_address_bytes(const towline_address* address, size_t* size);
size_t towline_address_to_string(const towline_address* address, char* text, size_t capacity);
uint64_t towline_address_worker(const towline_address* address);
void towline_address_free(towline_address* address);

towline_code towline_key_from_bytes(const void* bytes, size_t size, towline_key** key);
towline_code towline_key_parse(const char* text, towline_key** key);
const void* towline_key_bytes(const towline_key* key, size_t* size);
size_t towline_key_to_string(const towline_key* key, char* text, size_t capacity);
uint64_t towline_key_worker(const towline_key* key);
uint64_t towline_key_size(const towline_key* key);
void towline_key_free(towline_key* key);

// Workers

// An element of a list. A send or a put only reads it.
typedef struct towline_buffer {
  void* data;
  size_t size;
} towline_buffer;

typedef enum towline_memory_kind TOWLINE_ANY_INT {
  TOWLINE_MEMORY_DETECT,
  TOWLINE_MEMORY_HOST,
  TOWLINE_MEMORY_CUDA
} towline_memory_kind;

// As kNoStream. Any other `stream` is a cudaStream_t.
#define TOWLINE_NO_STREAM ((void*)UINTPTR_MAX)

// For the functions that receive into a list.
typedef struct towline_receive_options {
  size_t struct_size;
  void* stream;
  towline_memory_kind memory;
  uint32_t reserved;
} towline_receive_options;

typedef struct towline_connect_options {
  size_t struct_size;
  const void* private_data;
  size_t private_data_size;
  int64_t timeout;
} towline_connect_options;

// The last seven are zero for an endpoint.
typedef struct towline_counters {
  size_t struct_size;
  uint64_t messages_sent;
  uint64_t bytes_sent;
  uint64_t messages_received;
  uint64_t bytes_received;
  uint64_t rendezvous_sends;
  uint64_t unexpected_messages;
  uint64_t credit_waits;
  uint64_t control_frames;
  uint64_t failovers;
  uint64_t strangers_dropped;
  uint64_t packets_resent;
  uint64_t packets_dropped;
  uint64_t endpoints;
  uint64_t pending_operations;
  uint64_t held_bytes;
  uint64_t secret_mismatches;
} towline_counters;

typedef enum towline_snapshot_format TOWLINE_ANY_INT {
  TOWLINE_SNAPSHOT_TEXT,
  TOWLINE_SNAPSHOT_JSON
} towline_snapshot_format;

towline_code towline_worker_create(const towline_options* options, towline_worker** worker);
void towline_worker_shutdown(towline_worker* worker);
void towline_worker_free(towline_worker* worker);

// With a NULL `host_port` it has no port, and gets the callers that are handed to it.
towline_code towline_worker_listen(towline_worker* worker, const char* host_port,
                                   void (*on_request)(void* context,
                                                      towline_connection_request* request),
                                   void* context, towline_listener** listener);
towline_code towline_worker_connect(towline_worker* worker, const char* host_port,
                                    const towline_connect_options* options,
                                    towline_endpoint** endpoint);
towline_code towline_worker_advertise(towline_worker* worker, towline_address** address);
towline_code towline_worker_connect_address(towline_worker* worker, const towline_address* address,
                                            const towline_connect_options* options,
                                            towline_endpoint** endpoint);
void towline_worker_on_endpoint(towline_worker* worker,
                                void (*handler)(void* context, towline_endpoint* endpoint),
                                void* context);
towline_code towline_worker_find_endpoint(towline_worker* worker, uint64_t id,
                                          towline_endpoint** endpoint);
// Calls `visit` with a new handle to each, before it returns.
towline_code towline_worker_endpoints(towline_worker* worker,
                                      void (*visit)(void* context, towline_endpoint* endpoint),
                                      void* context);

towline_request* towline_worker_receive(towline_worker* worker, uint64_t tag, uint64_t mask,
                                        void* buffer, size_t size);
towline_request* towline_worker_receive_list(towline_worker* worker, uint64_t tag, uint64_t mask,
                                             const towline_buffer* buffers, size_t count,
                                             const towline_receive_options* options);
towline_code towline_worker_probe(towline_worker* worker, uint64_t tag, uint64_t mask,
                                  towline_envelope* envelope);
// `message` is from towline_message_create, and like a buffer must last until the completion.
towline_request* towline_worker_claim(towline_worker* worker, uint64_t tag, uint64_t mask,
                                      towline_message* message);
uint64_t towline_worker_discard(towline_worker* worker, uint64_t tag, uint64_t mask);
void towline_worker_on_active_message(towline_worker* worker, uint32_t id,
                                      void (*handler)(void* context, towline_message* message),
                                      void* context);

bool towline_worker_progress(towline_worker* worker);
bool towline_worker_wait(towline_worker* worker, int64_t timeout);
int towline_worker_fd(const towline_worker* worker);
bool towline_worker_arm(towline_worker* worker);
int64_t towline_worker_spin_time(towline_worker* worker);
towline_code towline_worker_post(towline_worker* worker, void (*task)(void* context),
                                 void* context);
void towline_worker_wake(towline_worker* worker);

bool towline_worker_has_secret(const towline_worker* worker);
towline_code towline_worker_set_secret(towline_worker* worker, const char* secret);
uint64_t towline_worker_id(const towline_worker* worker);
towline_code towline_worker_counters(const towline_worker* worker, towline_counters* counters);
size_t towline_worker_snapshot(const towline_worker* worker, towline_snapshot_format format,
                               char* text, size_t capacity);

// Listeners

size_t towline_listener_host_port(const towline_listener* listener, char* text, size_t capacity);
uint16_t towline_listener_port(const towline_listener* listener);
void towline_listener_free(towline_listener* listener);

uint64_t towline_connection_request_peer(const towline_connection_request* request);
size_t towline_connection_request_peer_name(const towline_connection_request* request, char* text,
                                            size_t capacity);
const void* towline_connection_request_private_data(const towline_connection_request* request,
                                                    size_t* size);
// These three answer it, and it must still be freed.
towline_code towline_connection_request_accept(towline_connection_request* request,
                                               towline_endpoint** endpoint);
void towline_connection_request_reject(towline_connection_request* request, const char* reason);
towline_code towline_connection_request_hand_to(towline_connection_request* request,
                                                const towline_listener* listener);
void towline_connection_request_free(towline_connection_request* request);

// Endpoints

typedef enum towline_send_mode TOWLINE_ANY_INT {
  TOWLINE_SEND_STANDARD,
  TOWLINE_SEND_CONFIRMED,
  TOWLINE_SEND_SYNCHRONOUS
} towline_send_mode;

typedef struct towline_send_options {
  size_t struct_size;
  uint32_t immediate;
  towline_send_mode mode;
  void* stream;
  towline_memory_kind memory;
  uint32_t reserved;
} towline_send_options;

typedef enum towline_lane_role TOWLINE_ANY_INT {
  TOWLINE_LANE_PRIMARY,
  TOWLINE_LANE_RAIL,
  TOWLINE_LANE_STANDBY
} towline_lane_role;

typedef struct towline_lane {
  size_t struct_size;
  const char* transport;
  const char* peer_name;
  uint64_t bytes_sent;
  uint64_t bytes_received;
  towline_lane_role role;
  bool stalled;
  bool encrypted;
} towline_lane;

towline_request* towline_endpoint_send(towline_endpoint* endpoint, uint64_t tag, const void* data,
                                       size_t size, const towline_send_options* options);
towline_request* towline_endpoint_send_list(towline_endpoint* endpoint, uint64_t tag,
                                            const towline_buffer* buffers, size_t count,
                                            const towline_send_options* options);
towline_request* towline_endpoint_send_active_message(towline_endpoint* endpoint, uint32_t handler,
                                                      const void* header, size_t header_size,
                                                      const towline_buffer* segments, size_t count,
                                                      const towline_send_options* options);

towline_request* towline_endpoint_receive(towline_endpoint* endpoint, uint64_t tag, uint64_t mask,
                                          void* buffer, size_t size);
towline_request* towline_endpoint_receive_list(towline_endpoint* endpoint, uint64_t tag,
                                               uint64_t mask, const towline_buffer* buffers,
                                               size_t count,
                                               const towline_receive_options* options);
towline_code towline_endpoint_probe(towline_endpoint* endpoint, uint64_t tag, uint64_t mask,
                                    towline_envelope* envelope);
towline_request* towline_endpoint_claim(towline_endpoint* endpoint, uint64_t tag, uint64_t mask,
                                        towline_message* message);
uint64_t towline_endpoint_discard(towline_endpoint* endpoint, uint64_t tag, uint64_t mask);
uint64_t towline_endpoint_discard_all(towline_endpoint* endpoint);

towline_request* towline_endpoint_flush(towline_endpoint* endpoint);
towline_request* towline_endpoint_close_send(towline_endpoint* endpoint);
towline_request* towline_endpoint_close(towline_endpoint* endpoint);
void towline_endpoint_abort(towline_endpoint* endpoint);
towline_code towline_endpoint_on_end(towline_endpoint* endpoint,
                                     void (*handler)(void* context, towline_code code),
                                     void* context);
towline_code towline_endpoint_share(const towline_endpoint* endpoint, towline_endpoint** other);
void towline_endpoint_free(towline_endpoint* endpoint);

towline_code towline_endpoint_status(const towline_endpoint* endpoint);
uint64_t towline_endpoint_id(const towline_endpoint* endpoint);
uint64_t towline_endpoint_peer(const towline_endpoint* endpoint);
size_t towline_endpoint_peer_name(const towline_endpoint* endpoint, char* text, size_t capacity);
size_t towline_endpoint_transport(const towline_endpoint* endpoint, char* text, size_t capacity);
size_t towline_endpoint_transport_reason(const towline_endpoint* endpoint, char* text,
                                         size_t capacity);
towline_code towline_endpoint_counters(const towline_endpoint* endpoint,
                                       towline_counters* counters);
// Calls `visit` for each before it returns. A lane and its text last for that call.
towline_code towline_endpoint_lanes(const towline_endpoint* endpoint,
                                    void (*visit)(void* context, const towline_lane* lane),
                                    void* context);

// Messages. Their header and sizes last as long as they do.

// An empty one, for a claim.
towline_code towline_message_create(towline_message** message);
towline_code towline_message_envelope(const towline_message* message, towline_envelope* envelope);
const void* towline_message_header(const towline_message* message, size_t* size);
const uint64_t* towline_message_segment_sizes(const towline_message* message, size_t* count);
towline_request* towline_message_receive(towline_message* message, void* buffer, size_t size);
towline_request* towline_message_receive_list(towline_message* message,
                                              const towline_buffer* buffers, size_t count,
                                              const towline_receive_options* options);
// Empties it, and it must still be freed.
void towline_message_put_back(towline_message* message);
// Declines it, unless a receive has been started.
void towline_message_free(towline_message* message);

// One-sided operations

#define TOWLINE_RIGHT_GET UINT32_C(1)
#define TOWLINE_RIGHT_PUT UINT32_C(2)
#define TOWLINE_RIGHT_ATOMIC UINT32_C(4)

typedef enum towline_atomics_by TOWLINE_ANY_INT {
  TOWLINE_ATOMICS_BY_CPU,
  TOWLINE_ATOMICS_BY_NIC
} towline_atomics_by;

typedef struct towline_region_options {
  size_t struct_size;
  uint32_t rights;  // Only those named. NULL options have all three.
  towline_atomics_by atomics_by;
} towline_region_options;

typedef struct towline_access_options {
  size_t struct_size;
  uint64_t notify_tag;
  uint32_t immediate;
  bool notify;
  void* stream;
  towline_memory_kind memory;
  uint32_t reserved;
} towline_access_options;

typedef struct towline_piece {
  uint64_t offset;
  void* data;
  size_t size;
} towline_piece;

typedef enum towline_atomic_op TOWLINE_ANY_INT {
  TOWLINE_ATOMIC_ADD,
  TOWLINE_ATOMIC_SWAP,
  TOWLINE_ATOMIC_AND,
  TOWLINE_ATOMIC_OR,
  TOWLINE_ATOMIC_XOR
} towline_atomic_op;

towline_code towline_worker_register(towline_worker* worker, void* memory, size_t size,
                                     const towline_region_options* options,
                                     towline_region** region);
towline_code towline_worker_allocate(towline_worker* worker, size_t size,
                                     const towline_region_options* options,
                                     towline_region** region);
void* towline_region_bytes(const towline_region* region, size_t* size);
towline_code towline_region_key(const towline_region* region, towline_key** key);
towline_code towline_region_lease(const towline_region* region, size_t offset, size_t size,
                                  uint32_t rights, towline_region** lease);
void towline_region_revoke(towline_region* region);
void towline_region_free(towline_region* region);

// The key may be freed once these return.
towline_request* towline_endpoint_put(towline_endpoint* endpoint, const towline_key* key,
                                      uint64_t offset, const void* data, size_t size,
                                      const towline_access_options* options);
towline_request* towline_endpoint_put_batch(towline_endpoint* endpoint, const towline_key* key,
                                            const towline_piece* pieces, size_t count,
                                            const towline_access_options* options);
towline_request* towline_endpoint_get(towline_endpoint* endpoint, const towline_key* key,
                                      uint64_t offset, void* buffer, size_t size,
                                      const towline_access_options* options);
towline_request* towline_endpoint_get_batch(towline_endpoint* endpoint, const towline_key* key,
                                            const towline_piece* pieces, size_t count,
                                            const towline_access_options* options);
towline_request* towline_endpoint_atomic32(towline_endpoint* endpoint, const towline_key* key,
                                           uint64_t offset, towline_atomic_op op, uint32_t operand);
towline_request* towline_endpoint_atomic64(towline_endpoint* endpoint, const towline_key* key,
                                           uint64_t offset, towline_atomic_op op, uint64_t operand);
towline_request* towline_endpoint_compare_swap32(towline_endpoint* endpoint, const towline_key* key,
                                                 uint64_t offset, uint32_t expected,
                                                 uint32_t desired);
towline_request* towline_endpoint_compare_swap64(towline_endpoint* endpoint, const towline_key* key,
                                                 uint64_t offset, uint64_t expected,
                                                 uint64_t desired);
void towline_endpoint_fence(towline_endpoint* endpoint);

// The host. Its text lasts as long as it does.

typedef struct towline_device {
  size_t struct_size;
  const char* transport;
  const char* name;
  const char* address;
  const char* problem;
  const char* variant;
  // Of an RDMA port that is up. For any other device `rank` is 0.
  const char* link;
  const char* interface_name;
  double gigabits_per_second;
  uint64_t mtu;
  uint64_t largest_mtu;
  int rank;
  int numa_distance;
  int pci_bridges;
  int gid_index;
  int partition_key;
  bool link_local;
} towline_device;

typedef struct towline_setting {
  size_t struct_size;
  const char* variable;
  const char* value;
  const char* origin;
} towline_setting;

towline_code towline_host_inspect(const towline_options* options, towline_host** host);
// These three return false or NULL past the last.
bool towline_host_device(const towline_host* host, size_t index, towline_device* device);
bool towline_host_setting(const towline_host* host, size_t index, towline_setting* setting);
const char* towline_host_unknown_variable(const towline_host* host, size_t index);
// UINT64_MAX if there is no limit.
uint64_t towline_host_lockable_bytes(const towline_host* host);
void towline_host_free(towline_host* host);

const char* towline_version(void);
bool towline_supports_cuda(void);
towline_code towline_parse_size(const char* text, uint64_t* bytes);
size_t towline_format_size(uint64_t bytes, char* text, size_t capacity);
towline_code towline_parse_duration(const char* text, int64_t* duration);
size_t towline_format_duration(int64_t duration, char* text, size_t capacity);

// Jobs. These are in the library towline-job.

typedef struct towline_job_options {
  size_t struct_size;
  const char* root;
  size_t size;
  size_t rank;  // It counts only if `size` is set.
  int64_t timeout;
  const towline_options* worker;
} towline_job_options;

towline_code towline_job_join(const towline_job_options* options, towline_job** job);
size_t towline_job_rank(const towline_job* job);
size_t towline_job_size(const towline_job* job);
size_t towline_job_host(const towline_job* job, size_t rank, char* text, size_t capacity);
// SIZE_MAX if it is no rank's.
size_t towline_job_rank_of(const towline_job* job, uint64_t worker);
// It is the job's, and goes with it.
towline_worker* towline_job_worker(towline_job* job);
towline_code towline_job_connect(towline_job* job, size_t rank, towline_endpoint** endpoint);
// A timeout of 0 is the worker's close_timeout.
towline_code towline_job_leave(towline_job* job, int64_t timeout);
void towline_job_free(towline_job* job);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, *-deprecated-headers)

#endif  // TOWLINE_TOWLINE_C_H
