// cuda_copy SIZE COUNT: prints the MiB/s of plain copies between two buffers on one GPU.

#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "cli/cuda_memory.h"

int main(int argc, char** argv) {  // NOLINT(*-exception-escape)
  namespace cuda = towline::cli::cuda;
  const towline::Result<std::uint64_t> size = towline::ParseSize(argc == 3 ? argv[1] : "");
  const towline::Status status = size.ok() ? cuda::Start() : size.status();
  if (!status.ok()) {
    std::fprintf(stderr, "usage: cuda_copy SIZE COUNT: %s\n", status.ToString().c_str());
    return 2;
  }
  const cuda::Memory from = cuda::Allocate(*size);
  const cuda::Memory to = cuda::Allocate(*size);
  const std::uint64_t count = std::strtoull(argv[2], nullptr, 10);
  const auto time = [&](std::uint64_t copies) {
    const auto start = std::chrono::steady_clock::now();
    for (; copies != 0; --copies) cuda::StartCopy({to.get(), *size}, {from.get(), *size});
    cuda::Synchronize();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  time(1 + (count / 10));
  std::printf("%.1f\n", static_cast<double>(count * *size) / (1 << 20) / time(count));
}
