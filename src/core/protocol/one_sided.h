#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "core/endpoint/channel.h"
#include "core/endpoint/key_format.h"
#include "core/protocol/access.h"
#include "core/protocol/requester.h"
#include "core/protocol/responder.h"
#include "core/protocol/sender.h"

namespace towline::core {

// An endpoint's one-sided operations, in both directions. The lane's device executes them if the
// key is for it, and otherwise the peer's software does.
class OneSided {
 public:
  OneSided(Context& context, Channel& channel, Sender& sender)
      : context_(context), channel_(channel), sender_(sender), responder_(context, channel) {}

  Operation& Put(const RegionKey& key, std::span<const PutPiece> pieces,
                 const AccessOptions& options);
  Operation& Get(const RegionKey& key, std::span<const GetPiece> pieces,
                 const AccessOptions& options);
  Operation& Atomic(const RegionKey& key, const Work& work);

  // For a rendezvous. The lane must have a device.
  void StartRead(Access& access) { ByDevice().Start(access); }

  // The channel has opened, or has gained room.
  void OnSendable();
  void OnChannelEnded();

  // For the peer's frames.
  Responder& responder() { return responder_; }
  Scatter OnResponse(const Control& response, std::size_t payload_size);
  void OnResponseEnd();

 private:
  class AccessOperation;

  // Not needed where the device does everything.
  struct BySoftware {
    BySoftware(BlockPool& pool, Channel& channel) : requester(pool, channel) {}

    Requester requester;
    AccessQueue queue{requester, AccessQueue::Atomics::kAll};
  };

  template <typename Piece>
  Operation& StartBatch(const RegionKey& key, Work::Kind kind, std::span<const Piece> pieces,
                        const AccessOptions& options);
  Operation& Start(AccessOperation& access);
  Operation& Refuse(const Status& why);
  void Route(AccessOperation& access);
  AccessQueue& ByDevice();
  BySoftware& by_software();

  Context& context_;
  Channel& channel_;
  Sender& sender_;
  IntrusiveList<Access, Access> unrouted_;  // Calls made before the channel opened.
  std::optional<AccessQueue> by_lane_;      // Its device or its mappings; no lane has both.
  std::unique_ptr<BySoftware> by_software_;
  Responder responder_;
  bool responses_first_ = false;
};

}  // namespace towline::core
