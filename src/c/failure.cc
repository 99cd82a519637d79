// The latest failure of each thread.
#include <string>

#include "c/bridge.h"

using namespace towline;     // NOLINT(*-using-namespace)
using namespace towline::c;  // NOLINT(*-using-namespace)

static_assert(TOWLINE_AUTHENTICATION == static_cast<int>(Code::kAuthentication) &&
              TOWLINE_DELIVERY_UNKNOWN == static_cast<int>(Delivery::kUnknown));

namespace {

struct LatestFailure {
  towline_code code = TOWLINE_OK;
  towline_delivery delivery = TOWLINE_DELIVERY_NOT_APPLICABLE;
  int system_error = 0;
  // It becomes text only if that is asked for, since a probe fails all the time.
  Status unformatted;
  std::string text;
};

LatestFailure& Latest() {
  thread_local LatestFailure failure;
  return failure;
}

}  // namespace

towline_code towline::c::Report(const Status& status) noexcept {
  if (status.ok()) return TOWLINE_OK;
  towline_fail(static_cast<towline_code>(status.code()), nullptr,
               static_cast<towline_delivery>(status.delivery()), status.system_error());
  Latest().unformatted = status;
  return Latest().code;
}

const char* towline_code_name(towline_code code) {
  return ToString(static_cast<Code>(code)).data();
}

towline_code towline_last_code() { return Latest().code; }

towline_delivery towline_last_delivery() { return Latest().delivery; }

int towline_last_errno() { return Latest().system_error; }

const char* towline_last_message() {
  LatestFailure& latest = Latest();
  try {
    if (!latest.unformatted.ok()) latest.text = std::exchange(latest.unformatted, {}).ToString();
  } catch (const std::bad_alloc&) {
    latest.text.clear();
  }
  return latest.text.empty() ? towline_code_name(latest.code) : latest.text.c_str();
}

towline_code towline_fail(towline_code code, const char* message, towline_delivery delivery,
                          int system_error) {
  LatestFailure& latest = Latest();
  latest.code = code;
  latest.delivery = delivery;
  latest.system_error = system_error;
  latest.unformatted = {};
  try {
    latest.text = message == nullptr ? "" : message;
  } catch (const std::bad_alloc&) {
    latest.text.clear();
  }
  return code;
}
