#pragma once

#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "core/base/runtime.h"
#include "core/base/task.h"
#include "core/endpoint/credits.h"
#include "core/endpoint/greeting.h"
#include "core/protocol/matching.h"
#include "core/protocol/regions.h"

namespace towline::core {

class Arrival;
class ReceiveOperation;

// What the endpoints of one worker share.
struct Context : Runtime {
  Context(Settings settings, Log log, std::shared_ptr<const Clock> clock, HostId host)
      : Runtime(std::move(settings), std::move(log), std::move(clock)), host(host) {}

  const HostId host;
  CreditBudget budget{.total = settings.unexpected_budget};
  PostedReceives posted;
  HeldMessages held;
  ReceiveOperation* spare_receives = nullptr;  // A stack.
  RegionTable regions;
  absl::flat_hash_map<HandlerId, SharedHandler<Arrival&>> message_handlers;
  TaskQueue unhandled_messages;  // Active messages whose id has no handler.
  TaskQueue tasks;
  std::uint64_t pending_operations = 0;
};

}  // namespace towline::core
