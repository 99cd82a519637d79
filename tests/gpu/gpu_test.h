// What is particular to GPU memory. The conformance suite runs on it too.
#pragma once

#include "support/cuda.h"
#include "support/testbed.h"

// For a test that counts the model's calls, or has them fail.
#define TOWLINE_NEEDS_CUDA_MODEL() \
  if (cuda::IsReal()) GTEST_SKIP() << "It needs the model of CUDA, and not a real GPU."

namespace towline::test::placed {

class GpuTest : public TransportTest {
 protected:
  GpuTest() { Quieten(); }

  static Buffer Filled(std::size_t size, unsigned char value) {
    Buffer buffer(size);
    Fill(buffer, std::byte{value});
    return buffer;
  }

  Worker& alice = AddWorker({.name = "alice", .log = LogLevel::kInfo});
  Worker& bob = AddWorker({.name = "bob", .log = LogLevel::kInfo});
  Link link = Connect(alice, bob);
  Endpoint& to_bob = link.client;
  Endpoint& to_alice = link.server;
};

inline std::vector<std::string_view> GpuTransports() {
  return Named("shm_cuda", "tcp_cuda", "ud_model_cuda", "rc_model_cuda", "rc_model_peermem_cuda",
               "dc_mlx5_model_dmabuf_cuda");
}

}  // namespace towline::test::placed
