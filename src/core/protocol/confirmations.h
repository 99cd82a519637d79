#pragma once

#include <algorithm>
#include <cstdint>

#include "core/endpoint/channel.h"
#include "core/protocol/operation.h"

namespace towline::core {

// An endpoint's pending flushes and closes, and whether they may report success (G4). Each takes an
// id from the same counter as sends and one-sided operations, and confirms the lower ones.
class Confirmations {
 public:
  Confirmations(Context& context, Channel& channel) : context_(context), channel_(channel) {}

  Operation& AddFlush(std::uint64_t id);
  // Completes when the channel ends; interrupting it aborts the channel.
  Operation& AddClose(std::uint64_t id);

  bool has_unsent_flushes() const { return !unsent_flushes_.empty(); }
  bool has_close() const { return !closes_.empty(); }
  bool any_dropped() const { return first_drop_ != UINT64_MAX; }

  // An operation has begun to leave. Sends that made no operation show in the counters.
  void OnActivity() { any_activity_ = true; }
  // A closing peer has refused this send.
  void OnRefused(std::uint64_t id) { first_refusal_ = std::min(first_refusal_, id); }
  // This operation has failed with nobody to see it.
  void OnDropped(std::uint64_t id) { first_drop_ = std::min(first_drop_, id); }

  // Every operation with a lower id than this has completed.
  void SendFlushesBelow(std::uint64_t id);
  void OnFlushed(std::uint64_t id);
  void OnChannelEnded();

 private:
  class Flush;
  class Close;
  struct Pending;

  bool any_activity() const { return any_activity_ || channel_.counters().messages_sent != 0; }
  Status Outcome(std::uint64_t id, bool confirmed) const;
  Status FinalOutcome(std::uint64_t id) const;

  Context& context_;
  Channel& channel_;
  IntrusiveList<Pending, Confirmations> unsent_flushes_;
  IntrusiveList<Pending, Confirmations> sent_flushes_;
  IntrusiveList<Pending, Confirmations> closes_;
  // No flush or close after either of these may claim success.
  std::uint64_t first_refusal_ = UINT64_MAX;
  std::uint64_t first_drop_ = UINT64_MAX;
  bool any_activity_ = false;
};

}  // namespace towline::core
