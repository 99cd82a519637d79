// The latest failure of each thread.
#include <array>
#include <string>

#include "c/bridge.h"

using namespace towline;     // NOLINT(*-using-namespace)
using namespace towline::c;  // NOLINT(*-using-namespace)

static_assert(TOWLINE_AUTHENTICATION == static_cast<int>(Code::kAuthentication) &&
              TOWLINE_DELIVERY_UNKNOWN == static_cast<int>(Delivery::kUnknown));
static_assert(TOWLINE_MAX_SEGMENTS == kMaxSegments && TOWLINE_MAX_PIECES == kMaxPieces &&
              TOWLINE_MAX_HEADER_BYTES == kMaxHeaderBytes &&
              TOWLINE_MAX_PRIVATE_DATA_BYTES == kMaxPrivateDataBytes &&
              TOWLINE_KEY_BYTES == RemoteKey::kBytes &&
              TOWLINE_COMPACT_ADDRESS_BYTES == Address::kCompactBytes);

namespace {

// It has no destructor, because other destructors call us as a thread or the process ends.
struct LatestFailure {
  towline_code code = TOWLINE_OK;
  towline_delivery delivery = TOWLINE_DELIVERY_NOT_APPLICABLE;
  int system_error = 0;
  std::array<char, 2048> text{};
};

LatestFailure& Latest() {
  thread_local LatestFailure failure;
  return failure;
}

}  // namespace

towline_code towline::c::Report(const Status& status) noexcept {
  if (status.ok()) return TOWLINE_OK;
  std::string text;
  try {
    if (status.code() != Code::kNoMessage) text = status.ToString();  // A probe fails all the time.
  } catch (const std::bad_alloc&) {  // NOLINT(*-empty-catch): the code's name then stands in.
  }
  return towline_fail(static_cast<towline_code>(status.code()), text.c_str(),
                      static_cast<towline_delivery>(status.delivery()), status.system_error());
}

const char* towline_code_name(towline_code code) {
  return code < TOWLINE_OK || code > TOWLINE_AUTHENTICATION
             ? "unknown code"
             : ToString(static_cast<Code>(code)).data();
}

towline_code towline_last_code() { return Latest().code; }
towline_delivery towline_last_delivery() { return Latest().delivery; }
int towline_last_errno() { return Latest().system_error; }

const char* towline_last_message() {
  const LatestFailure& latest = Latest();
  return latest.text[0] == '\0' ? towline_code_name(latest.code) : latest.text.data();
}

towline_code towline_fail(towline_code code, const char* message, towline_delivery delivery,
                          int system_error) {
  LatestFailure& latest = Latest();
  latest.code = code;
  latest.delivery = delivery;
  latest.system_error = system_error;
  const std::string_view text =
      std::string_view(message == nullptr ? "" : message).substr(0, latest.text.size() - 1);
  std::memmove(latest.text.data(), text.data(), text.size());  // It may be our own.
  latest.text[text.size()] = '\0';
  return code;
}
