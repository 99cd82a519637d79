#pragma once

#include <cstdint>
#include <map>
#include <new>

#include "core/base/runtime.h"
#include "core/base/task.h"
#include "core/endpoint/credits.h"
#include "core/endpoint/hello.h"
#include "core/endpoint/path_manager.h"
#include "core/memory/copy_engine.h"
#include "core/protocol/active_messages.h"
#include "core/protocol/matching.h"
#include "core/protocol/regions.h"

namespace towline {
class Message;
}

namespace towline::core {

class Lookahead;
class Receiver;
class UnexpectedMessage;

// What the endpoints of one worker share.
struct Context : Runtime, LocalNetwork {
  Context(Settings settings, Log log, std::shared_ptr<const Clock> clock, HostId host)
      : Runtime(std::move(settings), std::move(log), std::move(clock)), host(host) {}

  // An allocation has failed, perhaps in the middle of a change, so the worker fails as a whole
  // (G8). Only for where no other library code is on the stack.
  virtual void OnOutOfMemory() noexcept = 0;

  // A std::bad_alloc from a callback is the application's own, so Progress lets it through.
  template <typename Call>
  void CallApplication(Call call) {
    try {
      call();
    } catch (const std::bad_alloc&) {
      callback_threw = true;
      throw;
    }
  }

  // Whether to leave the next frames in their lanes, because a wait is about to return and no
  // receive is posted. The application's next one can then take its message straight from the lane.
  bool ShouldStopReading() const {
    return awaited_done != nullptr && *awaited_done && posted.oldest() == nullptr;
  }

  std::uint64_t pending_operations() const { return started_operations - completed_operations; }
  HostId here() const final { return host; }

  const HostId host;
  const bool* awaited_done = nullptr;  // During a spinning wait: whether it has what it wants.
  CreditBudget budget{.total = settings.unexpected_budget};
  PostedQueue posted;
  UnexpectedQueue unexpected;
  std::uint64_t next_message_age = 0;
  // The handles' function that makes a Message the owner of one that has been claimed.
  void (*hand_over)(UnexpectedMessage& message, Message& handle) = nullptr;
  std::multimap<EndpointId, Lookahead*> lookaheads;  // By the source of their messages.
  // Ended endpoints that may hold messages that were never confirmed, oldest first.
  IntrusiveList<Receiver, Context> unconfirmed_leftovers;
  std::unique_ptr<CopyEngine> copy_engine;  // Once the process has loaded a GPU's driver.
  RegionTable regions;
  TaskQueue tasks;
  ActiveMessages active_messages{tasks};
  IntrusiveList<Task, Task> pending;  // Operations, oldest first.
  std::uint64_t started_operations = 0;
  std::uint64_t completed_operations = 0;
  bool callback_threw = false;  // See CallApplication.
  Counters ended_traffic;       // Of the endpoints that have ended.

 protected:
  ~Context() = default;
};

}  // namespace towline::core
