// Replays each fuzzer's corpus, which has one input a line, in hexadecimal.
#include <fstream>

#include "absl/strings/escaping.h"
#include "fuzz/targets.h"

namespace towline::test {
namespace {

using Corpus = testing::TestWithParam<std::size_t>;
INSTANTIATE_TEST_SUITE_P(, Corpus, testing::Range<std::size_t>(0, kFuzzTargets.size()),
                         [](const auto& run) { return std::string(kFuzzTargets[run.param].name); });

TEST_P(Corpus, IsHandled) {
  const FuzzTarget& target = kFuzzTargets[GetParam()];
  std::ifstream corpus(TOWLINE_CORPUS_DIR "/" + std::string(target.name) + ".hex");
  int inputs = 0;
  for (std::string line; std::getline(corpus, line); ++inputs) {
    SCOPED_TRACE(line);
    target.run(BytesOf(absl::HexStringToBytes(line)));
  }
  EXPECT_GE(inputs, 10);
}

}  // namespace
}  // namespace towline::test
