#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "transport/ib_common/device.h"

namespace towline::ib {

// Bounce buffers of one size in one registration, which the device reads or fills.
class SlotArray {
 public:
  Status Open(const Device& device, std::size_t count, std::size_t slot_bytes);

  MutableBytes operator[](std::size_t index) const {
    return {memory_.get() + (index * slot_bytes_), slot_bytes_};
  }
  // `bytes` must lie within a slot.
  ibv_sge Describe(Bytes bytes) const {
    return {reinterpret_cast<std::uintptr_t>(bytes.data()),
            static_cast<std::uint32_t>(bytes.size()), registration_->lkey};
  }

 private:
  struct Unmapper {
    void operator()(std::byte* memory) const;
    std::size_t size;
  };

  std::unique_ptr<std::byte, Unmapper> memory_;
  MrPtr registration_;
  std::size_t slot_bytes_ = 0;
};

// A SlotArray that many send queues draw on.
class SlotPool {
 public:
  struct Slot {
    MutableBytes bytes;
    Slot* next = nullptr;  // Among the free ones, or in a PostedSlots.
    // The work request id and the size of the packet in it.
    std::uint64_t work = 0;
    std::size_t used = 0;
  };

  Status Open(const Device& device, std::size_t count, std::size_t slot_bytes);

  bool exhausted() const { return free_count_ == 0; }

  // Null unless more are free than the taker holds. So queues to dead peers, which hold theirs
  // until they time out, leave some for the rest.
  Slot* Take(std::size_t held) {
    if (free_count_ <= held) return nullptr;
    --free_count_;
    return std::exchange(free_, free_->next);
  }
  void Return(Slot& slot) {
    slot.next = std::exchange(free_, &slot);
    ++free_count_;
  }

  ibv_sge Describe(Bytes bytes) const { return array_.Describe(bytes); }

 private:
  SlotArray array_;
  std::vector<Slot> slots_;
  Slot* free_ = nullptr;  // A stack, since the last one used is the likeliest to be in the cache.
  std::size_t free_count_ = 0;
};

// The slots of one send queue's packets that have not completed, oldest first.
class PostedSlots {
 public:
  explicit PostedSlots(SlotPool& pool) : pool_(pool) {}

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const SlotPool::Slot& front() const { return *oldest_; }

  // As SlotPool::Take. The caller sets its `work`.
  SlotPool::Slot* Take() {
    SlotPool::Slot* slot = pool_.Take(size_);
    if (slot == nullptr) return nullptr;
    (size_++ == 0 ? oldest_ : newest_->next) = slot;
    return newest_ = slot;
  }
  void ReturnUpTo(std::uint64_t work) {
    for (; size_ != 0 && oldest_->work <= work; --size_) {
      pool_.Return(*std::exchange(oldest_, oldest_->next));
    }
  }

 private:
  SlotPool& pool_;
  SlotPool::Slot* oldest_ = nullptr;
  SlotPool::Slot* newest_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace towline::ib
