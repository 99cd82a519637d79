// How the library's callbacks reach Python: they leave things here, and Python comes to take them.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "towline/status.h"

namespace towline::python {

// The number by which an event loop knows a request that it watches. Never 0.
using Token = std::uint64_t;

// Those of a worker's watched requests that may be done.
class ReadyTokens {
 public:
  void Add(Token token) {
    const std::lock_guard lock(mutex_);
    tokens_.push_back(token);
  }
  bool empty() {
    const std::lock_guard lock(mutex_);
    return tokens_.empty();
  }
  std::vector<Token> Take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(tokens_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<Token> tokens_;
};

template <typename Item>
class Inbox {
 public:
  explicit Inbox(std::shared_ptr<ReadyTokens> ready) : ready_(std::move(ready)) {}

  std::size_t size() {
    const std::lock_guard lock(mutex_);
    return items_.size();
  }
  void Add(Item item, bool as_oldest = false) {
    const std::lock_guard lock(mutex_);
    if (!end_.ok() || latched_) return;
    items_.insert(as_oldest ? items_.begin() : items_.end(), std::move(item));
    WakeOne();
  }
  // From now on there is always an item: a default one.
  void Latch() {
    const std::lock_guard lock(mutex_);
    latched_ = true;
    while (!watchers_.empty()) WakeOne();
  }
  // Returns what was left, whose destructors call the library.
  std::deque<Item> Close(const Status& why) {
    const std::lock_guard lock(mutex_);
    if (end_.ok()) end_ = why;
    while (!watchers_.empty()) WakeOne();
    return std::exchange(items_, {});
  }

  // Nothing if it is empty, and then `watcher`, unless that is 0, hears of a change.
  std::optional<Result<Item>> Take(Token watcher) {
    const std::lock_guard lock(mutex_);
    if (latched_) return Item();
    if (items_.empty() && end_.ok()) {
      if (watcher != 0) watchers_.insert(watcher);
      return std::nullopt;
    }
    watchers_.erase(watcher);
    if (items_.empty()) return end_;
    Item item = std::move(items_.front());
    items_.pop_front();
    return item;
  }
  // It may have been woken for an item, which another must then get.
  void Unwatch(Token watcher) {
    const std::lock_guard lock(mutex_);
    if (watchers_.erase(watcher) == 0 && !items_.empty()) WakeOne();
  }

 private:
  void WakeOne() {
    if (!watchers_.empty()) ready_->Add(watchers_.extract(watchers_.begin()).value());
  }

  const std::shared_ptr<ReadyTokens> ready_;
  std::mutex mutex_;
  std::deque<Item> items_;
  std::set<Token> watchers_;  // Oldest first.
  Status end_;
  bool latched_ = false;
};

}  // namespace towline::python
