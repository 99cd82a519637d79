#include "support/checks.h"

namespace towline::test {

testing::AssertionResult Is(const Outcome& outcome, Code code, std::optional<Delivery> delivery) {
  const Status& status = outcome.status;
  if (status.code() == code && status.delivery() == delivery.value_or(status.delivery())) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "got '" << status << "', not '"
         << Status(code).WithDelivery(delivery.value_or(Delivery::kNotApplicable)) << "'";
}

testing::AssertionResult Contains(std::string_view text, std::string_view part) {
  if (text.find(part) != std::string_view::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << text << "' lacks '" << part << "'";
}

}  // namespace towline::test
