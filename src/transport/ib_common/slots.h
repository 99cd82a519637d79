#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/base/intrusive_list.h"
#include "transport/ib_common/device.h"

namespace towline::ib {

// Equal buffers in one registration, for copies that the device reads or fills.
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
  struct Slot : core::ListLink<Slot> {
    MutableBytes bytes;
    // Of the packet in it.
    std::uint64_t work = 0;
    std::size_t used = 0;
  };

  Status Open(const Device& device, std::size_t count, std::size_t slot_bytes);

  bool exhausted() const { return free_.empty(); }

  // Null unless more are free than the taker holds. So queues to dead peers, which hold theirs
  // until they time out, leave some for the rest.
  Slot* Take(std::size_t held) {
    if (free_.size() <= held) return nullptr;
    Slot* slot = free_.back();
    free_.pop_back();
    return slot;
  }
  void Return(Slot& slot) { free_.push_back(&slot); }

  ibv_sge Describe(Bytes bytes) const { return array_.Describe(bytes); }

 private:
  SlotArray array_;
  std::vector<Slot> slots_;
  std::vector<Slot*> free_;  // The last one used is the likeliest to be in the cache.
};

// The slots of one send queue's packets that have not completed, oldest first.
class PostedSlots : public core::IntrusiveList<SlotPool::Slot, SlotPool::Slot> {
 public:
  explicit PostedSlots(SlotPool& pool) : pool_(pool) {}

  std::size_t size() const { return size_; }

  // As SlotPool::Take. The caller sets its `work`.
  SlotPool::Slot* Take() {
    SlotPool::Slot* slot = pool_.Take(size_);
    if (slot == nullptr) return nullptr;
    PushBack(*slot);
    ++size_;
    return slot;
  }
  void ReturnUpTo(std::uint64_t work) {
    for (; size_ != 0 && front()->work <= work; --size_) pool_.Return(*PopFront());
  }

 private:
  SlotPool& pool_;
  std::size_t size_ = 0;
};

}  // namespace towline::ib
