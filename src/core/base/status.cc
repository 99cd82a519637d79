#include "towline/status.h"

#include <cerrno>
#include <new>
#include <ostream>
#include <system_error>

#include "absl/strings/str_cat.h"

namespace towline {

struct Status::Detail {
  std::string message;
  int system_error = 0;
  std::string peer;
  std::string transport;
};

std::string_view ToString(Code code) {
  switch (code) {
    case Code::kOk: return "ok";
    case Code::kCancelled: return "cancelled";
    case Code::kDeadline: return "deadline passed";
    case Code::kTruncated: return "truncated";
    case Code::kDeclined: return "declined";
    case Code::kWithdrawn: return "withdrawn";
    case Code::kNoMessage: return "no message";
    case Code::kRemoteAccess: return "remote access error";
    case Code::kInterrupted: return "interrupted";
    case Code::kClosed: return "closed";
    case Code::kAborted: return "aborted";
    case Code::kPeerClosed: return "peer closed";
    case Code::kPeerAborted: return "peer aborted";
    case Code::kPeerLost: return "peer lost";
    case Code::kRefused: return "refused";
    case Code::kRejected: return "rejected";
    case Code::kProtocol: return "protocol error";
    case Code::kDevice: return "device error";
    case Code::kInvalidArgument: return "invalid argument";
    case Code::kStaleHandle: return "stale handle";
    case Code::kLimit: return "over a limit";
    case Code::kUnavailable: return "unavailable";
    case Code::kAuthentication: return "authentication failed";
  }
  return "unknown code";
}

Status::Status(Code code, std::string message, int system_error) : code_(code) {
  // Failing is how the library copes with a lack of memory, so it must not need any.
  try {
    detail_ = std::make_shared<Detail>(Detail{std::move(message), system_error, {}, {}});
  } catch (const std::bad_alloc&) {
    static const Detail kOutOfMemory{"out of memory", ENOMEM, {}, {}};  // Too short to allocate.
    if (system_error == ENOMEM) detail_ = {std::shared_ptr<void>(), &kOutOfMemory};
  }
}

int Status::system_error() const { return detail_ ? detail_->system_error : 0; }
std::string_view Status::message() const { return detail_ ? detail_->message : std::string_view(); }
std::string_view Status::peer_name() const { return detail_ ? detail_->peer : std::string_view(); }
std::string_view Status::transport() const {
  return detail_ ? detail_->transport : std::string_view();
}

std::string Status::ToString() const {
  std::string text(towline::ToString(code_));
  if (detail_) {
    const auto& [message, system_error, peer, transport] = *detail_;
    if (!message.empty()) absl::StrAppend(&text, ": ", message);
    if (system_error != 0) {
      absl::StrAppend(&text, ": ", std::generic_category().message(system_error));
    }
    if (!peer.empty()) {
      absl::StrAppend(&text, " (peer ", peer, transport.empty() ? "" : " over ", transport, ")");
    }
  }
  if (delivery_ == Delivery::kNotDelivered) text += "; not delivered";
  if (delivery_ == Delivery::kUnknown) text += "; delivery unconfirmed";
  return text;
}

Status Status::WithDelivery(Delivery delivery) const {
  Status copy = *this;
  copy.delivery_ = delivery;
  return copy;
}

Status Status::WithPeer(std::string_view peer, std::string_view transport) const {
  try {
    Status copy = *this;
    copy.detail_ = std::make_shared<Detail>(
        Detail{std::string(message()), system_error(), std::string(peer), std::string(transport)});
    return copy;
  } catch (const std::bad_alloc&) {
    return *this;
  }
}

std::ostream& operator<<(std::ostream& out, Code code) { return out << ToString(code); }
std::ostream& operator<<(std::ostream& out, const Status& status) {
  return out << status.ToString();
}

}  // namespace towline
