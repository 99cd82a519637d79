#pragma once

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "support/testbed.h"

namespace towline::test {

// Workers on two modelled hosts, "a" and "b", with several ports each. Port i of both is in a
// subnet of its own, but any two reach each other.
class TwoHosts : public Testbed {
 public:
  // There is a port for each speed. The memory transport stands for TCP.
  TwoHosts(std::string_view transport, const std::vector<int>& gigabits,
           std::uint64_t random_stream = 0)
      : Testbed(transport, random_stream, Ports(gigabits)), ports_(gigabits.size()) {
    Quieten();
  }

  static std::string Port(char host, std::size_t index) {
    return absl::StrCat(std::string(1, host), index);
  }

  void Open(WorkerOptions options = {}, bool with_fallback = false,
            std::size_t bobs_first_port = 0) {
    options.transports = absl::StrCat(std::string(transport()), with_fallback ? ",memory" : "");
    const auto add = [&](char host) {
      const std::size_t first = host == 'b' ? bobs_first_port : 0;
      options.devices = Port(host, first);
      for (std::size_t i = 1; i < ports_; ++i)
        absl::StrAppend(&*options.devices, ",", Port(host, (first + i) % ports_));
      return &AddWorker(options);
    };
    alice = add('a');
    bob = add('b');
    link = {.client = Must(alice->Connect(Must(bob->Advertise()))), .server = Endpoint()};
    EXPECT_OK(Await(link.client.Flush()));
    link.server = Must(bob->Connect(Must(alice->Advertise())));
    EXPECT_OK(Await(link.server.Flush()));
  }

  Worker* alice = nullptr;
  Worker* bob = nullptr;
  Link link;

 private:
  static std::vector<model::DeviceSpec> Ports(const std::vector<int>& gigabits) {
    std::vector<model::DeviceSpec> ports;
    for (const char host : {'a', 'b'}) {
      for (std::size_t i = 0; i < gigabits.size(); ++i) {
        ports.push_back({.name = Port(host, i),
                         .gids = {{absl::StrCat("10.", i, ".0.", host == 'a' ? 1 : 2)}},
                         .gigabits_per_second = gigabits[i],
                         .first_key = static_cast<std::uint32_t>((1 + ports.size()) << 20)});
      }
    }
    return ports;
  }

  const std::size_t ports_;
};

}  // namespace towline::test
