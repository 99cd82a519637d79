#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "towline/callback.h"
#include "towline/detail/handle.h"
#include "towline/message.h"
#include "towline/region.h"
#include "towline/request.h"
#include "towline/status.h"
#include "towline/types.h"

namespace towline {

// When a send succeeds.
enum class SendMode : std::uint8_t {
  kStandard,     // Once its bytes have left the library.
  kConfirmed,    // Once the peer's library holds every byte.
  kSynchronous,  // Once a receive has taken every byte.
};

struct SendOptions {
  std::uint32_t immediate = 0;  // Arrives in the Envelope.
  SendMode mode = SendMode::kStandard;
  MemoryKind memory = MemoryKind::kDetect;
  void* stream = nullptr;
};

// The relation with one other worker. Operations may be started at once; they queue until the
// connection is up. Every failure is reported by the returned Request.
//
// Destroying the last handle aborts the endpoint, unless a Close is pending or the peer has closed.
class Endpoint {
 public:
  Endpoint() = default;

  explicit operator bool() const { return core_ != nullptr; }

  // Another handle to the same endpoint.
  [[nodiscard]] Endpoint Share() const;

  // Sends a tagged message. In the standard mode, only a later Flush or Close confirms that it
  // arrived. A message above the eager limit waits for its receive. Lists of buffers are copied,
  // their bytes are not.
  Request Send(Tag tag, Bytes data = {}, const SendOptions& options = {});
  Request Send(Tag tag, std::span<const Bytes> data, const SendOptions& options = {});
  // For {} as the data, which fits both of the above.
  Request Send(Tag tag, std::nullptr_t, const SendOptions& options = {}) {
    return Send(tag, Bytes(), options);
  }

  // Sends an active message to the peer's handler (see Worker::OnActiveMessage), which sees
  // `header` and the segments' sizes before it places them. `header` is host memory, and is copied.
  // Completes like Send.
  Request SendActiveMessage(HandlerId handler, Bytes header, std::span<const Bytes> segments = {},
                            const SendOptions& options = {});

  // Like the Worker's methods, for messages from this peer alone. Once no match can arrive any
  // more, they fail with the reason: Code::kPeerClosed after a clean end.
  Request Receive(TagMatch match, MutableBytes buffer = {}, const ReceiveOptions& options = {});
  Request Receive(TagMatch match, std::span<const MutableBytes> buffers,
                  const ReceiveOptions& options = {});
  Request Receive(TagMatch match, std::nullptr_t, const ReceiveOptions& options = {}) {
    return Receive(match, MutableBytes(), options);
  }
  Result<Envelope> Probe(TagMatch match);
  Request Claim(TagMatch match, Message& message);
  std::uint64_t Discard(TagMatch match);
  // Discards all of this peer's waiting messages, active ones too. The endpoint carries on.
  std::uint64_t Discard();

  // One-sided operations on one of the peer's regions. Success means that a put's data is visible
  // there, or that a get has every byte. Without a Fence, pending ones take effect in any order.
  // Puts and gets need nothing of the peer over RC and DC, if its device could register the region,
  // or over shared memory, if it is allocated. Otherwise they need its Progress. A batch completes
  // as one, and its list is copied. Bounds and rights are checked before anything is touched.
  Request Put(const RemoteKey& key, std::uint64_t offset, Bytes data,
              const AccessOptions& options = {});
  Request Put(const RemoteKey& key, std::span<const PutPiece> pieces,
              const AccessOptions& options = {});
  Request Get(const RemoteKey& key, std::uint64_t offset, MutableBytes buffer,
              const AccessOptions& options = {});
  Request Get(const RemoteKey& key, std::span<const GetPiece> pieces,
              const AccessOptions& options = {});

  // Atomics on an aligned word, which report its old value in Completion::fetched. AtomicsBy says
  // who executes them.
  Request Atomic32(const RemoteKey& key, std::uint64_t offset, AtomicOp op, std::uint32_t operand);
  Request Atomic64(const RemoteKey& key, std::uint64_t offset, AtomicOp op, std::uint64_t operand);
  // These store `desired` if the word equals `expected`, and succeed also if it does not.
  Request CompareSwap32(const RemoteKey& key, std::uint64_t offset, std::uint32_t expected,
                        std::uint32_t desired);
  Request CompareSwap64(const RemoteKey& key, std::uint64_t offset, std::uint64_t expected,
                        std::uint64_t desired);

  // Whatever is started after this, messages included, takes effect only once the puts, gets and
  // atomics started before it have ended. It does not wait. It orders, and no more: if one of those
  // fails, the later ones still go.
  void Fence();

  // Succeeds when the peer's library holds everything sent so far, and every one-sided operation
  // started so far has completed. One that failed alone is left to its own Request to report. If
  // dropping that Request cut it short, this fails with Code::kCancelled. With nothing sent, it
  // waits for the connection.
  Request Flush();

  // Tells the peer that no more messages or one-sided operations follow, then flushes. Receiving
  // goes on.
  Request CloseSend();

  // Ends the endpoint in order. Succeeds only if a Flush would. Receives already posted still
  // match. Other messages whose sender waits for an answer are refused, claimed ones too. It has
  // the worker's close_timeout, unless it is given another. If that passes or this request is
  // cancelled, the endpoint is aborted and delivery is unconfirmed.
  Request Close();

  // Ends the endpoint now: its operations fail with Code::kAborted and its unreceived messages are
  // discarded.
  void Abort();

  // Progress calls `handler` once when the endpoint has ended, cleanly or not, after the callbacks
  // of its operations, with status(). It replaces an earlier one, and is dropped, uncalled, with
  // the last handle. If the handle is empty or its worker is gone, it runs at once.
  void OnEnd(Callback<const Status&> handler);

  // OK while connecting or open. Code::kClosed or Code::kPeerClosed once a clean end has begun.
  // Any other code is a failure, and final.
  Status status() const;

  // What a message from this peer has as its source.
  EndpointId id() const;
  // WorkerId::kNone until known.
  WorkerId peer() const;
  // Where the peer is, for people.
  std::string peer_name() const;
  // Both are empty until connected. The name is static text, and may change in a failover. The
  // reason is for people: why it began with no better transport.
  std::string_view transport() const;
  std::string transport_reason() const;
  Counters counters() const;
  // Its connections at this moment. None while it connects or fails over, or once it has ended.
  std::vector<LaneInfo> lanes() const;

 private:
  friend core::Handles;

  core::Handle<core::EndpointCore> core_;
};

}  // namespace towline
