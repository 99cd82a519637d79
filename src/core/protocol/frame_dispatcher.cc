#include "core/protocol/frame_dispatcher.h"

#include <algorithm>
#include <utility>

#include "core/base/text.h"
#include "core/protocol/endpoint_core.h"

namespace towline::core {
namespace {

// One turn reads this much, so that one busy peer starves nobody. A frame counts for its payload
// plus one of the fixed costs below. So a turn can empty a deep queue of posted receives, after
// which the next ones take their messages straight from the lane.
constexpr std::size_t kBytesPerTurn = std::size_t{256} << 10;
constexpr std::size_t kPlainMessageBytes = 512;
constexpr std::size_t kOtherFrameBytes = 4096;

}  // namespace

[[gnu::always_inline]] inline void FrameDispatcher::OnMessage(const MessageHeader& header,
                                                              const Frame& frame) {
  Channel& channel = endpoint_.channel();
  // After its kEnd the peer has no credit, so this refuses late messages too.
  if (!header.out_of_turn() && !channel.OnCreditSpent(CreditCost(frame.payload_size)))
      [[unlikely]] {
    return channel.Violation("a message without credit");
  }
  endpoint_.receiver().OnMessage(header, frame);
}

void FrameDispatcher::OnReadable() {
  for (std::size_t spent = 0; spent < kBytesPerTurn;) {
    const Frame frame = endpoint_.channel().session().Peek();
    if (!frame) break;
    spent += frame.data.size();
    // All three take the same steps. In the first two, the compiler knows the flags.
    if (MessageHeader::IsPlain(frame.header)) [[likely]] {
      spent += kPlainMessageBytes;
      OnMessage(MessageHeader::DecodePlain(frame.header, frame.payload_size), frame);
    } else if (MessageHeader::IsPlainActive(frame.header)) {
      spent += kOtherFrameBytes;
      endpoint_.receiver().OnPlainActive(frame);
    } else {
      spent += kOtherFrameBytes;
      Dispatch(frame);
    }
    if (endpoint_.context().ShouldStopReading()) break;
  }
  SendResponses();
}

inline void FrameDispatcher::SendResponses() {
  if (!has_responses_) [[likely]] {
    return;
  }
  has_responses_ = false;
  endpoint_.one_sided().responder().Pump();
}

[[gnu::noinline]] void FrameDispatcher::Dispatch(const Frame& frame) {
  Channel& channel = endpoint_.channel();
  if (SessionFrame::Is(frame.header)) return channel.session().ConsumeOwn(frame);
  const auto type = Load<FrameType>(frame.header.data());
  if (type == FrameType::kMessage) {
    const std::optional header = MessageHeader::Decode(frame.header, frame.payload_size);
    return header ? OnMessage(*header, frame) : channel.Violation("a malformed message header");
  }
  const std::optional<Scatter> destination = Route(type, frame);
  if (!destination) {
    return channel.Violation(
        Formatted("a malformed or untimely frame of type %d", static_cast<std::uint8_t>(type)));
  }
  if (channel.open() && channel.session().Consume(frame, *destination)) EndFrame();
}

std::optional<Scatter> FrameDispatcher::Route(FrameType type, const Frame& frame) {
  const std::size_t size = frame.payload_size;
  if (type == FrameType::kAccessRequest) {
    const std::optional request = AccessRequest::Decode(frame.header, size);
    if (!request) return std::nullopt;
    recipient_ = Recipient::kResponder;
    return endpoint_.one_sided().responder().OnRequest(request->work);
  }
  if (type == FrameType::kReadWindow) {
    const std::optional window = ReadWindow::Decode(frame.header);
    // A session may have lost its device while the frame was on its way.
    const Session& session = endpoint_.channel().session();
    const bool can_read = session.lane().device().access != nullptr || session.resumable();
    if (!window || size != 0 || !can_read) return std::nullopt;
    endpoint_.receiver().OnReadWindow(*window);
    return Scatter();
  }
  const std::optional control = Control::Decode(frame.header);
  if (!control) return std::nullopt;
  switch (type) {
    case FrameType::kChunk: return endpoint_.receiver().OnChunk(control->id, control->value, size);
    case FrameType::kReference:
      // The lanes that carry these show a small frame whole.
      if (frame.data.size() != IpcReference::kBytes || !frame.whole()) return std::nullopt;
      endpoint_.receiver().OnReference(
          *control, IpcReference::Decode(frame.data.first<IpcReference::kBytes>()));
      return Scatter();
    case FrameType::kAccessResponse:
      recipient_ = Recipient::kRequester;
      return endpoint_.one_sided().OnResponse(*control, size);
    case FrameType::kAbort:
      recipient_ = Recipient::kAbort;
      payload_.resize(std::min(size, Channel::kMaxAbortReason));
      return Scatter(payload_);
    case FrameType::kContacts:
      if (endpoint_.channel().paths() == nullptr) return std::nullopt;
      recipient_ = Recipient::kPaths;
      payload_.resize(std::min(size, PathManager::kMaxContactBytes));
      return Scatter(payload_);
    default: return size == 0 && OnControl(*control) ? std::optional(Scatter()) : std::nullopt;
  }
}

bool FrameDispatcher::OnControl(const Control& control) {
  switch (control.type) {
    case FrameType::kWithdraw:
    case FrameType::kFlush:
    case FrameType::kPaused:
    case FrameType::kNoMatch:
    case FrameType::kInTurn:
    case FrameType::kForgotten: return endpoint_.receiver().OnControl(control);
    case FrameType::kClearToSend:
    case FrameType::kDecline:
    case FrameType::kReceived:
    case FrameType::kFlushed:
    case FrameType::kCreditDenied:
    case FrameType::kReadDone:
    case FrameType::kPause:
    case FrameType::kQuery:
    case FrameType::kHandler:
    case FrameType::kPermit:
    case FrameType::kRecall:
    case FrameType::kForget: endpoint_.sender().OnControl(control); return true;
    case FrameType::kCreditGrant:
    case FrameType::kCreditRequest:
    case FrameType::kCreditReturn:
    case FrameType::kRetire:
    case FrameType::kRetired:
    case FrameType::kEndAck:
    case FrameType::kFin: return endpoint_.channel().OnControl(control);
    case FrameType::kEnd:
      if (!endpoint_.channel().OnControl(control)) return false;
      endpoint_.receiver().OnLastMessage();
      return true;
    case FrameType::kHello:
    case FrameType::kChallenge:
    case FrameType::kWelcome:
    case FrameType::kRefusal:
    case FrameType::kMessage:
    case FrameType::kChunk:
    case FrameType::kReference:
    case FrameType::kAbort:
    case FrameType::kContacts:
    case FrameType::kReadWindow:
    case FrameType::kAccessRequest:
    case FrameType::kAccessResponse: break;
  }
  return false;
}

void FrameDispatcher::OnPayloadEnd() {
  EndFrame();
  SendResponses();
}

void FrameDispatcher::EndFrame() {
  switch (std::exchange(recipient_, Recipient::kReceiver)) {
    case Recipient::kReceiver: return endpoint_.receiver().OnPayloadEnd();
    case Recipient::kResponder:
      has_responses_ = true;
      return endpoint_.one_sided().responder().OnRequestEnd();
    case Recipient::kRequester: return endpoint_.one_sided().OnResponseEnd();
    case Recipient::kAbort: return OnAborted();
    case Recipient::kPaths:
      return endpoint_.channel().paths()->OnContacts(std::exchange(payload_, {}));
  }
}

void FrameDispatcher::OnAborted() {
  OnLaneFailed({Code::kPeerAborted,
                payload_.empty()
                    ? "it aborted, dropped the endpoint, or gave up its close"
                    : "it reports " + Quote(AsText(payload_), Channel::kMaxAbortReason)});
}

void FrameDispatcher::OnWritable() { endpoint_.channel().OnWritable(); }
void FrameDispatcher::OnLaneFailed(const Status& cause) { endpoint_.channel().OnLaneFailed(cause); }

}  // namespace towline::core
