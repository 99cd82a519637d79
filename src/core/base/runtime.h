#pragma once

#include <cstdint>
#include <memory>

#include "core/base/block_pool.h"
#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/base/settings.h"
#include "core/base/timer.h"

namespace towline::core {

// Kept by transports that make their own reliability.
struct PacketCounters {
  std::uint64_t resent = 0;
  std::uint64_t dropped = 0;
};

// What every part of one worker shares, transports included. None of it does I/O.
struct Runtime {
  Runtime(Settings settings, Log log, std::shared_ptr<const Clock> clock)
      : settings(std::move(settings)), log(std::move(log)), clock(std::move(clock)) {}

  // After a pause, a handshake comes before the timer that reloads them.
  std::span<const Key> secrets() {
    keyring.Reload(clock->Now(), log);
    return keyring.keys();
  }

  const Settings settings;
  Log log;
  const std::shared_ptr<const Clock> clock;
  Keyring keyring = settings.keyring;
  TimerQueue timers{*clock};
  BlockPool pool;
  PacketCounters packets;
};

}  // namespace towline::core
