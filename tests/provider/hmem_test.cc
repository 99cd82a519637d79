// FI_HMEM, by fi_mr(3), on the model of CUDA.
#include "provider/fabric_test.h"
#include "support/cuda.h"

namespace towline::test {
namespace {

class Hmem : public FabricTest {
 protected:
  struct OnGpu {
    Buffer Contents() const {
      Buffer copy(size);
      cuda::Copy(copy.data(), memory.get(), size);
      return copy;
    }
    void* descriptor() const { return fi_mr_desc(region.get()); }

    std::size_t size = 0;
    cuda::Memory memory;
    Owned<fid_mr> region;
  };

  static Info HmemHints() {
    Info hints = Hints(kAllCaps | FI_HMEM);
    hints->domain_attr->mr_mode = FI_MR_HMEM;
    return hints;
  }
  Hmem() : FabricTest(HmemHints()) {}

  OnGpu Place(Bytes contents, std::uint64_t key) {
    OnGpu placed{contents.size(), cuda::Allocate(contents.size())};
    cuda::Copy(placed.memory.get(), contents.data(), contents.size());
    const iovec whole{placed.memory.get(), contents.size()};
    const fi_mr_attr attributes{.mr_iov = &whole,
                                .iov_count = 1,
                                .access = FI_SEND | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE,
                                .requested_key = key,
                                .iface = FI_HMEM_CUDA};
    fid_mr* region = nullptr;
    RequireZero(fi_mr_regattr(domain.get(), &attributes, 0, &region));
    placed.region.reset(region);
    return placed;
  }
};
TOWLINE_RUN_ON(Named("tcp", "shm"), Hmem);

TEST_P(Hmem, MessagesReadsAndWritesTakeAGpusMemory) {
  for (const std::size_t size : {kEagerSize, kRendezvousSize}) {
    const Buffer data = Pattern(size);
    const OnGpu from = Place(data, 1);
    const std::array to{Place(Buffer(size), 2), Place(Buffer(size), 3), Place(Buffer(size), 4)};
    RequireZero(fi_recv(b, to[0].memory.get(), size, to[0].descriptor(), FI_ADDR_UNSPEC, nullptr));
    RequireZero(fi_send(a, from.memory.get(), size, from.descriptor(), bob.address, nullptr));
    RequireZero(
        fi_write(a, from.memory.get(), size, from.descriptor(), bob.address, 0, 3, nullptr));
    RequireZero(
        fi_read(a, to[2].memory.get(), size, to[2].descriptor(), bob.address, 0, 1, nullptr));
    for (const Side* side : {&bob, &alice, &alice, &alice}) EXPECT_EQ(Next(*side).err, 0);
    for (const OnGpu& each : to) EXPECT_TRUE(SameBytes(each.Contents(), data));
  }
}

TEST_P(Hmem, SoDoInjectsAndAtomics) {
  const OnGpu operand = Place(Buffer(8, std::byte{1}), 1);
  const OnGpu target = Place(Buffer(8, std::byte{2}), 2);
  const OnGpu result = Place(Buffer(8), 3);
  RequireZero(fi_fetch_atomic(a, operand.memory.get(), 8, operand.descriptor(), result.memory.get(),
                              result.descriptor(), bob.address, 0, 2, FI_UINT8, FI_SUM, nullptr));
  EXPECT_EQ(Next(alice).err, 0);
  EXPECT_TRUE(SameBytes(target.Contents(), Buffer(8, std::byte{3})));
  EXPECT_TRUE(SameBytes(result.Contents(), Buffer(8, std::byte{2})));

  const iovec piece{operand.memory.get(), 8};
  void* descriptor = operand.descriptor();
  const fi_msg message{&piece, &descriptor, 1, bob.address};
  RequireZero(Insist([&] { return fi_sendmsg(a, &message, FI_INJECT); }));
  cuda::Fill({operand.memory.get(), 8}, std::byte{9});
  Buffer got(8);
  RequireZero(fi_recv(b, got.data(), 8, nullptr, FI_ADDR_UNSPEC, nullptr));
  EXPECT_EQ(Next(bob).err, 0);
  EXPECT_TRUE(SameBytes(got, Buffer(8, std::byte{1})));
}

}  // namespace
}  // namespace towline::test
