#include "transport/shm/life_sign.h"

#include <sys/syscall.h>
#include <unistd.h>

namespace towline::shm {

// It waits, so that a fork cannot catch the thread while it starts and holds locks.
void LifeSign::Begin() {
  if (!thread_.started() && thread_.Start("towline-life", [this] { Hold(); }).ok()) {
    Await(Stage::kHeld);
  }
}

void LifeSign::Hold() {
  entry_.next = &list_.list;
  list_.list.next = &entry_;
  list_.futex_offset =
      reinterpret_cast<std::intptr_t>(&word_) - reinterpret_cast<std::intptr_t>(&entry_);
  if (syscall(SYS_set_robust_list, &list_, sizeof list_) == 0) {
    word_ = static_cast<std::uint32_t>(gettid());
  }
  Advance(Stage::kHeld);
  Await(Stage::kEnding);
}

void LifeSign::Advance(Stage stage) {
  const std::lock_guard lock(mutex_);
  stage_ = stage;
  advanced_.notify_all();
}

void LifeSign::Await(Stage stage) {
  std::unique_lock lock(mutex_);
  advanced_.wait(lock, [&] { return stage_ == stage; });
}

}  // namespace towline::shm
