#pragma once

#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

namespace towline::ib {

// A queue from one thread to another, which costs its taker one load while it is empty.
template <typename Item>
class Handoff {
 public:
  std::size_t size() const { return size_.load(std::memory_order_acquire); }
  bool empty() const { return size() == 0; }

  void Push(Item item) {
    const std::lock_guard lock(mutex_);
    items_.push_back(std::move(item));
    size_ = items_.size();
  }
  std::vector<Item> TakeAll() {
    const std::lock_guard lock(mutex_);
    size_ = 0;
    return std::exchange(items_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<Item> items_;
  std::atomic<std::size_t> size_ = 0;
};

}  // namespace towline::ib
