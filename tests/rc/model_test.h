#pragma once

#include "support/testbed.h"

namespace towline::test {

// For what only the model can show. It runs with the other suites of "rc_model".
class ModelTest : public testing::TestWithParam<std::string_view> {
 protected:
  static Testbed Bed(std::vector<model::DeviceSpec> devices = {{"model0"}, {"model1"}}) {
    return Testbed("rc_model", 0, std::move(devices));
  }
};

}  // namespace towline::test

#define TOWLINE_RUN_ON_MODEL(Suite) TOWLINE_RUN_ON(Named("rc_model"), Suite)
