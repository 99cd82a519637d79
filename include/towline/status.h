// Errors as values.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

namespace towline {

// The values are fixed, so new codes come last.
enum class Code : std::uint8_t {
  kOk,
  // One operation failed. Its endpoint carries on.
  kCancelled,     // The caller cancelled or dropped it; for a flush or close, maybe one before it.
  kDeadline,      // Its time ran out.
  kTruncated,     // The message was longer than the receive buffer.
  kDeclined,      // The receiver turned the message down.
  kWithdrawn,     // The sender cancelled a message that this receive had matched.
  kNoMessage,     // Probe found nothing yet.
  kRemoteAccess,  // The key is wrong or revoked, or does not cover the access.
  kInterrupted,   // A NIC's atomic was in flight as its lane, or the work beside it, failed.
  // The endpoint ended, or never came up.
  kClosed,       // This side closed it, or shut down sending.
  kAborted,      // This side aborted it, or shut the worker down.
  kPeerClosed,   // The peer ended cleanly.
  kPeerAborted,  // The peer aborted, dropped its endpoint, or cut its close short.
  kPeerLost,     // The peer died or the link fell silent.
  kRefused,      // Nobody who could accept answered at that address.
  kRejected,     // The listener's application said no.
  kProtocol,     // The peer broke the protocol or speaks another version of it.
  kDevice,       // An RDMA device reported an error, or for one operation CUDA did.
  // The call itself could not be made.
  kInvalidArgument,
  kStaleHandle,  // The handle is empty, moved from or used up.
  kLimit,        // A documented limit was passed.
  kUnavailable,  // The system refused: a port in use, an unknown name, no descriptors.
  // The endpoint never came up.
  kAuthentication,  // The two sides do not share a secret, or the peer has not proved that.
};

// What a failed send, put, atomic, flush or close says about the peer's side.
enum class Delivery : std::uint8_t {
  kNotApplicable,
  kNotDelivered,  // It has had and will have no effect there: safe to try again.
  kUnknown,       // The peer may have it.
};

// In a few words: "peer lost". The text is static.
std::string_view ToString(Code code);

// Success, or the cause of a failure. Cheap to copy; any thread may use its own copy.
class [[nodiscard]] Status {
 public:
  Status() = default;
  explicit Status(Code code) : code_(code) {}
  Status(Code code, std::string message, int system_error = 0);

  bool ok() const { return code_ == Code::kOk; }
  Code code() const { return code_; }
  Delivery delivery() const { return delivery_; }
  // The errno behind the failure, or 0.
  int system_error() const;
  // These are empty where they do not apply, and live as long as this Status.
  std::string_view message() const;
  std::string_view peer_name() const;
  std::string_view transport() const;

  // All of the above on one line.
  std::string ToString() const;

  // Copies with those parts replaced, for layers that report failures of their own.
  Status WithDelivery(Delivery delivery) const;
  Status WithPeer(std::string_view peer, std::string_view transport) const;

 private:
  struct Detail;

  Code code_ = Code::kOk;
  Delivery delivery_ = Delivery::kNotApplicable;
  std::shared_ptr<const Detail> detail_;
};

std::ostream& operator<<(std::ostream& out, Code code);
std::ostream& operator<<(std::ostream& out, const Status& status);

// A value, or the reason why there is none. After a failure the value is a default-constructed T,
// so a missed check yields an empty handle and further errors, never undefined behaviour.
template <typename T>
class [[nodiscard]] Result {
 public:
  Result(T value) : value_(std::move(value)) {}           // NOLINT(*-explicit-*)
  Result(Status failure) : status_(std::move(failure)) {  // NOLINT(*-explicit-*)
    if (status_.ok()) status_ = Status(Code::kInvalidArgument, "a Result was given no value");
  }

  bool ok() const { return status_.ok(); }
  const Status& status() const { return status_; }

  T& operator*() & { return value_; }
  const T& operator*() const& { return value_; }
  T operator*() && { return std::move(value_); }
  T* operator->() & { return &value_; }
  const T* operator->() const& { return &value_; }
  // Name the Result first: a handle in a temporary one would end with the statement.
  void operator->() const&& = delete;

 private:
  Status status_;
  T value_{};
};

}  // namespace towline
