#include "gpu/cuda/copy_kernel.h"

#include <algorithm>
#include <array>
#include <utility>

namespace towline::cuda {
namespace {

// Each row of the grid copies one piece: 16 bytes at a time if both ends are aligned to that, and
// the rest byte by byte. It is PTX, so that building needs no compiler of CUDA's.
constexpr const char* kProgram = R"(
.version 6.0
.target sm_50
.address_size 64

.visible .entry copy_pieces(.param .align 8 .b8 pieces[4080]) {
  .reg .pred %test;
  .reg .b32 %a, %b, %c, %d;
  .reg .b64 %piece, %to, %from, %size, %thread, %threads, %aligned, %at, %address;

  mov.u32 %a, %ctaid.y;
  mov.u64 %piece, pieces;
  mad.wide.u32 %piece, %a, 24, %piece;
  ld.param.u64 %to, [%piece];
  ld.param.u64 %from, [%piece + 8];
  ld.param.u64 %size, [%piece + 16];

  mov.u32 %a, %ctaid.x;
  mov.u32 %b, %ntid.x;
  mov.u32 %c, %nctaid.x;
  cvt.u64.u32 %thread, %tid.x;
  mad.wide.u32 %thread, %a, %b, %thread;
  mul.wide.u32 %threads, %b, %c;

  or.b64 %address, %to, %from;
  and.b64 %address, %address, 15;
  setp.eq.u64 %test, %address, 0;
  and.b64 %aligned, %size, -16;
  selp.b64 %aligned, %aligned, 0, %test;

  shl.b64 %at, %thread, 4;
vectors:
  setp.ge.u64 %test, %at, %aligned;
  @%test bra rest;
  add.u64 %address, %from, %at;
  ld.global.v4.b32 {%a, %b, %c, %d}, [%address];
  add.u64 %address, %to, %at;
  st.global.v4.b32 [%address], {%a, %b, %c, %d};
  mad.lo.u64 %at, %threads, 16, %at;
  bra vectors;

rest:
  add.u64 %at, %aligned, %thread;
bytes:
  setp.ge.u64 %test, %at, %size;
  @%test ret;
  add.u64 %address, %from, %at;
  ld.global.u8 %a, [%address];
  add.u64 %address, %to, %at;
  st.global.u8 [%address], %a;
  add.u64 %at, %at, %threads;
  bra bytes;
}
)";
static_assert(sizeof(CopyKernel::Piece) * CopyKernel::kPiecesInLaunch == 4080);

constexpr unsigned kThreadsInBlock = 256;
constexpr std::size_t kBytesForBlock = std::size_t{16} << 10;

}  // namespace

CopyKernel::~CopyKernel() {
  if (!requested_) return;
  blocking_.Post([context = context_, loaded = loaded_] {
    if (loaded->module == nullptr) return;
    context.WithinOnceIdle([&] { return context.cuda.cuModuleUnload(loaded->module); });
  });
}

bool CopyKernel::IsReady() {
  if (std::exchange(requested_, true)) return loaded_->function != nullptr;
  blocking_.Post([context = context_, loaded = loaded_] {
    context.WithinOnceIdle([&] {
      CUfunction function = nullptr;
      CUresult result = context.cuda.cuModuleLoadData(&loaded->module, kProgram);
      if (result == CUDA_SUCCESS) {
        result = context.cuda.cuModuleGetFunction(&function, loaded->module, "copy_pieces");
      }
      loaded->function = function;
      return result;
    });
  });
  return false;
}

CUresult CopyKernel::Launch(const core::CopyList& copies, CUstream stream) const {
  const auto& [to, from, sizes] = copies;
  std::array<Piece, kPiecesInLaunch> pieces{};
  CUresult result = CUDA_SUCCESS;
  for (std::size_t next = 0; next < sizes.size() && result == CUDA_SUCCESS;) {
    unsigned count = 0;
    std::size_t longest = 1;
    for (; count < pieces.size() && next < sizes.size(); ++count, ++next) {
      pieces[count] = {AsDevicePointer(to[next]), AsDevicePointer(from[next]), sizes[next]};
      longest = std::max(longest, sizes[next]);
    }
    const auto blocks = static_cast<unsigned>((longest + kBytesForBlock - 1) / kBytesForBlock);
    void* parameter = pieces.data();
    result =
        context_.cuda.cuLaunchKernel(loaded_->function, blocks, count, 1, kThreadsInBlock, 1, 1,
                                     /*sharedMemBytes=*/0, stream, &parameter, nullptr);
  }
  return result;
}

}  // namespace towline::cuda
