#include <cstdlib>

#include "floor.h"

int main(int argc, char** argv) {
  using namespace floor_bench;  // NOLINT(*-using-namespace)
  const std::vector<std::string_view> words(argv + 1, argv + argc);
  double microseconds = 0;
  if (words.size() == 4 || words.size() == 6) {
    const Place server = words.size() == 6 ? Place{argv[5], argv[6]} : Place();
    const Plan plan{words[1] == "latency", std::strtoull(argv[3], nullptr, 10),
                    std::strtoull(argv[4], nullptr, 10)};
    const std::string_view way = plan.size == 0 || plan.count == 0 ? "" : words[0];
    if (way == "tcp" || way == "reno") {
      microseconds = TimeSockets(plan, way == "tcp" ? "" : way, server);
    }
    if (way == "line" && plan.echo && plan.size <= 56) microseconds = TimeCacheLine(plan);
    if (way == "ring") microseconds = TimeRing(plan);
    if (way == "readv") microseconds = TimeReadv(plan);
  }
  if (microseconds == 0) {
    std::fputs(
        "usage: floor tcp|reno|line|ring|readv latency|bandwidth SIZE ITERATIONS [NAMESPACE "
        "ADDRESS]\n",
        stderr);
    return 2;
  }
  std::printf("%.5f\n", microseconds);
}
