// cuda_pages SIZE COUNT: prints the milliseconds of a put of COUNT scattered pieces of SIZE, as of
// a KV cache, between two workers of this process on one GPU. It is the median of five.

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <stdexcept>
#include <vector>

#include "cli/cuda_memory.h"
#include "towline/towline.h"

namespace {

namespace cuda = towline::cli::cuda;

void Check(const towline::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
T Must(towline::Result<T> result) {
  Check(result.status());
  return *std::move(result);
}

double MedianMilliseconds(std::size_t size, std::size_t count) {
  const std::size_t total = 2 * size * count;
  const cuda::Memory source = cuda::Allocate(total);
  const cuda::Memory target = cuda::Allocate(total);
  towline::Worker owner = Must(towline::Worker::Create({.progress_thread = true}));
  towline::Worker writer = Must(towline::Worker::Create());
  const towline::Region region = Must(owner.Register({target.get(), total}));
  towline::Endpoint peer = Must(writer.Connect(Must(owner.Advertise())));

  std::vector<towline::PutPiece> pieces;
  pieces.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    pieces.push_back({2 * size * i, {source.get() + (2 * size * (count - 1 - i)), size}});
  }
  std::array<std::chrono::duration<double, std::milli>, 5> times{};
  for (auto& time : times) {
    const auto start = std::chrono::steady_clock::now();
    Check(peer.Put(region.key(), pieces).Wait().status);
    time = std::chrono::steady_clock::now() - start;
  }
  Check(peer.Close().Wait().status);
  std::ranges::sort(times);
  return times[2].count();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: cuda_pages SIZE COUNT");
  Check(cuda::Start());
  std::printf("%.1f\n", MedianMilliseconds(Must(towline::ParseSize(argv[1])),
                                           Must(towline::ParseSize(argv[2]))));
} catch (const std::exception& error) {
  std::fprintf(stderr, "cuda_pages: %s\n", error.what());
  return 1;
}
