// What links and calls cost, once a Fabric keeps time. UCX's figures are those with which it
// chooses among its protocols.
#pragma once

#include <chrono>
#include <cstddef>

#include "verbs_model/objects.h"

namespace towline::model {

struct Costs {
  using Nanoseconds = std::chrono::nanoseconds;

  // UCX, src/uct/ib/base/ib_md.c. Deregistering is taken to be part of it.
  static constexpr Duration Registration(std::size_t bytes) {
    return Nanoseconds(16'000 + (bytes * 6 / 100));
  }
  // UCX's 7,000 MiB/s, in src/ucp/core. Each packet is copied once on either side. A send
  // that is longer than the library's buffers for packets can only be of the application's memory.
  static constexpr Duration Copy(std::size_t bytes) {
    constexpr std::size_t kLongestPacket = 8192;
    return Nanoseconds(bytes > kLongestPacket ? 0 : bytes * 136 / 1000);
  }
  // UCX, src/uct/ib/base/ib_iface.c, one way.
  static constexpr Duration Latency(bool infiniband) { return Nanoseconds(infiniband ? 600 : 800); }
  // Making a queue pair, by rdma-core's cmtime, in Doug Ledford's patch "IB/cma: use cached gids".
  // Each other firmware command is assumed to cost as much.
  static constexpr Duration kCommand = Nanoseconds(402'000);

  // The rest is assumed. On RoCE an address handle takes a system call and a look at a route.
  static constexpr Duration kRoceAddressHandle = Nanoseconds(50'000);
  static constexpr Duration kBind = Nanoseconds(2000);  // Until its completion.
  // Generous for the library's own instructions.
  static constexpr Duration kPost = Nanoseconds(200);
  static constexpr Duration kCompletion = Nanoseconds(300);
};

// Of the calling thread. These do nothing unless the fabric keeps time.
void Spend(Duration time);
// A firmware command on a queue pair, before whose end it starts no work.
void SpendCommand(Qp& qp);
// Reserves the links for work that has just been posted, and sets when it is done.
void ScheduleWork(Qp& qp, Qp::Work& work, Nic* peer);

}  // namespace towline::model
