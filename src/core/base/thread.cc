#include "core/base/thread.h"

#include <csignal>
#include <utility>

namespace towline::core {

Status Thread::Start(const char* name, absl::AnyInvocable<void()> body, std::optional<int> cpu) {
  body_ = std::move(body);
  const auto main = [](void* self) -> void* {
    std::exchange(static_cast<Thread*>(self)->body_, nullptr)();
    return nullptr;
  };
  sigset_t all{};
  sigfillset(&all);
  pthread_attr_t attributes{};
  pthread_attr_init(&attributes);
  pthread_t thread{};
  int error = pthread_attr_setsigmask_np(&attributes, &all);
  if (error == 0 && cpu) {
    cpu_set_t only{};
    CPU_SET(static_cast<std::size_t>(*cpu), &only);
    error = pthread_attr_setaffinity_np(&attributes, sizeof only, &only);
  }
  if (error == 0) error = pthread_create(&thread, &attributes, main, this);
  pthread_attr_destroy(&attributes);
  if (error != 0) {
    body_ = nullptr;
    return {Code::kUnavailable, "cannot start a thread", error};
  }
  thread_ = thread;
  pthread_setname_np(thread, name);
  return {};
}

void Thread::Join() {
  if (started()) pthread_join(*std::exchange(thread_, std::nullopt), nullptr);
}

void Thread::Detach() { pthread_detach(*std::exchange(thread_, std::nullopt)); }

}  // namespace towline::core
