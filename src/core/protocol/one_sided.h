#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <tuple>

#include "core/endpoint/channel.h"
#include "core/endpoint/key_format.h"
#include "core/protocol/access.h"
#include "core/protocol/device_rails.h"
#include "core/protocol/gpu_access.h"
#include "core/protocol/regions.h"
#include "core/protocol/requester.h"
#include "core/protocol/responder.h"
#include "core/protocol/sender.h"

namespace towline::core {

// An endpoint's one-sided operations, in both directions. An RDMA device executes them if the key
// is for it, our own CPU if the region can be mapped, and otherwise the peer's software.
class OneSided {
 public:
  OneSided(Context& context, Channel& channel, Sender& sender)
      : context_(context), channel_(channel), sender_(sender), responder_(context, channel) {}

  // `gpu` is null if the buffers are GpuBuffers::is_plain, and is otherwise moved from.
  Operation& StartBatch(const RegionKey& key, std::span<const PutPiece> pieces,
                        const AccessOptions& options, GpuBuffers* gpu);
  Operation& StartBatch(const RegionKey& key, std::span<const GetPiece> pieces,
                        const AccessOptions& options, GpuBuffers* gpu);
  // One put, get or atomic. `call` lacks what the key says. Returns null if it has succeeded
  // already, and has then set `fetched`.
  [[gnu::always_inline]] Operation* Start(const RemoteKey& remote, const Work& call,
                                          const AccessOptions& options, std::uint64_t& fetched) {
    const RegionKey key = RegionKey::Decode(remote.bytes());
    // Field by field: a copy of a whole struct would stall on the stores that have just filled it.
    const Work work{call.kind,
                    call.op,
                    call.yields,
                    false,
                    {key.token[0], key.token[1]},
                    {key.device.address, key.device.key, 0},
                    key.shared_at,
                    call.offset,
                    call.local,
                    call.size,
                    call.operand,
                    call.expected};
    auto executed = RemoteAccess::Executed::kNothing;
    // A mapping checks the work by itself. Whatever it turns down gets its reason as an operation.
    if (mapped_ != nullptr && !options.notify && work.op <= AtomicKind::kXor &&
        sender_.AdmitNow()) {
      executed = mapped_->ExecuteNow(work, fetched);
    }
    if (executed == RemoteAccess::Executed::kAll) return nullptr;
    return &MakeOperation(remote, work, options, executed == RemoteAccess::Executed::kCutShort);
  }

  // For a rendezvous.
  void StartRead(Access& access, std::uint8_t port);

  // The channel has opened, or has gained room.
  void OnSendable();
  // As Channel::Owner.
  void OnDeviceLost(const Path& path) {
    if (rails_ != nullptr) rails_->OnLost(path);
  }
  void OnChannelEnded();

  // For the peer's frames.
  Responder& responder() { return responder_; }
  Scatter OnResponse(const Control& response, std::size_t payload_size);
  void OnResponseEnd();

 private:
  class AccessOperation;
  class StreamWait;

  // For accesses that travel as frames.
  struct BySoftware {
    BySoftware(BlockPool& pool, Channel& channel) : requester(pool, channel) {}

    Requester requester;
    AccessQueue queue{requester, AccessQueue::Atomics::kAll};
  };

  Operation& MakeOperation(const RemoteKey& remote, const Work& work, const AccessOptions& options,
                           bool cut_short);
  template <typename Piece>
  Operation& StartBatch(const RegionKey& key, Work::Kind kind, std::span<const Piece> pieces,
                        const AccessOptions& options, GpuBuffers* gpu);
  Operation& Admit(AccessOperation& access);
  Operation& Refuse(const Status& why);
  void Route(AccessOperation& access);
  AccessQueue& ByLane();
  RemoteAccess& lane_access();
  BySoftware& by_software();
  void StartFromGpu(Access& access, RemoteAccess& backend, std::optional<std::uint8_t> port,
                    bool by_reference);
  void PumpReads();

  Context& context_;
  Channel& channel_;
  Sender& sender_;
  RemoteAccess* mapped_ = nullptr;  // The lane's, from its first use until the channel ends.
  IntrusiveList<Access, Access> unrouted_;  // Until the channel opens.
  IntrusiveList<Access, Access> awaiting_streams_;
  std::optional<AccessQueue> by_lane_;  // To its devices, or its mappings.
  std::unique_ptr<BySoftware> by_software_;
  std::unique_ptr<DeviceRails> rails_;
  // Of windows, by the peer's port. One queue would make all rails wait for the slowest.
  std::map<std::uint8_t, AccessQueue> reads_;
  // By the arguments of StartFromGpu.
  std::map<std::tuple<RemoteAccess*, std::optional<std::uint8_t>, bool>, GpuAccess> from_gpu_;
  Responder responder_;
  bool responses_first_ = false;
};

}  // namespace towline::core
