// A failed address exchange must not pass as success: a job gets the whole table, or by its
// deadline an error that names the missing ranks.
#include "absl/strings/str_format.h"
#include "support/ranks.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

constexpr std::size_t kJobSize = 16;

TEST(AddressExchange, SurvivesConnectionsThatAreClosedWithoutAByte) {
  const Ranks ranks;
  std::vector<std::future<Status>> outcomes;
  {
    const core::UniqueFd impostor = ranks.Bind();
    ASSERT_EQ(listen(impostor.get(), 1), 0);
    outcomes.push_back(ranks.Start(7, kJobSize));
    // More often than a connect would try by itself.
    for (int i = 0; i < 12; ++i) {
      ASSERT_TRUE(core::UniqueFd(accept(impostor.get(), nullptr, nullptr)).valid());
    }
  }
  for (std::size_t rank = kJobSize; rank-- > 0;) {
    if (rank != 7) outcomes.push_back(ranks.Start(rank, kJobSize));
  }
  for (auto& outcome : outcomes) EXPECT_OK(outcome.get());
}

TEST(AddressExchange, EveryRankIsToldWhichOneNeverCame) {
  for (const std::size_t absent : {0U, 11U}) {
    const Ranks ranks;
    std::vector<std::future<Status>> outcomes;
    for (std::size_t rank = 0; rank < kJobSize; ++rank) {
      if (rank != absent) outcomes.push_back(ranks.Start(rank, kJobSize, absent == 0 ? 1s : 6s));
    }
    for (auto& outcome : outcomes) {
      const Status status = outcome.get();
      EXPECT_FAILS(status, Code::kDeadline);
      EXPECT_TRUE(status.message().starts_with("rank " + std::to_string(absent) +
                                               " did not join the job of 16"))
          << status;
    }
  }
}

TEST(AddressExchange, ADamagedAddressGetsNoSeatAndNoEndpoint) {
  const Ranks ranks;
  auto root = ranks.Start(0, 2);
  Worker worker = Must(Worker::Create({.transports = "tcp", .devices = "lo"}));
  const auto expect_refused = [&](const Buffer& damaged) {
    const Result<Address> address = Address::FromBytes(damaged);
    EXPECT_FAILS(address, Code::kInvalidArgument);
    EXPECT_FAILS(worker.Connect(*address), Code::kInvalidArgument);

    std::string application = "towline-job-1 1 2 60000000000 host ";
    for (const std::byte byte : damaged) absl::StrAppendFormat(&application, "%02x", byte);
    Status answer(Code::kRefused);
    while (answer.code() == Code::kRefused) {  // Until rank 0 listens.
      Endpoint call = Must(worker.Connect(ranks.root(), {.private_data = BytesOf(application)}));
      answer = call.Flush().Wait().status;
    }
    EXPECT_FAILS(answer, Code::kRejected);
    EXPECT_CONTAINS(answer.message(), "address");
  };
  const Address good = Must(worker.Advertise());
  const Buffer bytes(good.bytes().begin(), good.bytes().end());
  for (auto end = bytes.begin(); end != bytes.end(); ++end) expect_refused({bytes.begin(), end});
  for (std::size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
    Buffer flipped = bytes;
    flipped[bit / 8] ^= std::byte{1} << (bit % 8);
    expect_refused(flipped);
  }
  EXPECT_OK(ranks.Start(1, 2).get());
  EXPECT_OK(root.get());
}

}  // namespace
}  // namespace towline::test
