#pragma once

#include <deque>

#include "support/process.h"
#include "support/testbed.h"

namespace towline::test {

// Workers with one initiator each, on the model. Unplugging kDoomedDevice kills those that use it.
class DcTest : public testing::TestWithParam<std::string_view>, public Testbed {
 protected:
  static constexpr const char* kDoomedDevice = "doomed";

  DcTest() : Testbed(GetParam(), 0, {{"model0"}, {"model1"}, {kDoomedDevice}}) {
    AllowManyDescriptors();
  }

  Worker& Add(const char* device = "model1", int initiators = 1) {
    return AddWorker({.devices = device, .log = LogLevel::kOff, .dc_initiators = initiators});
  }

  // Synchronous messages of varied sizes, all under one tag, so that only their order tells them
  // apart.
  class Burst {
   public:
    Burst(Endpoint& from, Endpoint& to, std::size_t count) {
      for (std::size_t i = 0; i < count; ++i) {
        const Buffer& data = sent_.emplace_back(Pattern(1 + (i * i * 97 % 20'000), i));
        requests_.push_back(to.Receive(1, received_.emplace_back(data.size())));
        requests_.push_back(from.Send(1, data, {.mode = SendMode::kSynchronous}));
      }
    }

    void ExpectIntact(Testbed& bed) {
      for (Request& request : requests_) ASSERT_OK(bed.Await(request));
      EXPECT_TRUE(sent_ == received_);
    }

   private:
    std::deque<Buffer> sent_;
    std::deque<Buffer> received_;
    std::vector<Request> requests_;
  };

  Duration TimeOf(const std::function<void()>& action) const {
    const Duration start = now();
    action();
    return now() - start;
  }

  Worker& alice = Add("model0");
  Worker& bob = Add();
  Link link = Connect(alice, bob);
  Endpoint& to_bob = link.client;
  Endpoint& to_alice = link.server;
};

}  // namespace towline::test
