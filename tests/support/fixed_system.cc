#include "support/fixed_system.h"

#include <span>

namespace towline::test {
namespace {

FixedSystem* current_system = nullptr;  // NOLINT(*-non-const-global-variables)

}  // namespace

FixedSystem::FixedSystem(std::uint64_t stream) : entropy(stream) { current_system = this; }
FixedSystem::~FixedSystem() { current_system = nullptr; }

// The linker puts these in the place of std::chrono::steady_clock::now and getentropy.
// NOLINTBEGIN(*-reserved-identifier, *-internal-linkage)
extern "C" {

std::chrono::nanoseconds::rep __real__ZNSt6chrono3_V212steady_clock3nowEv();
std::chrono::nanoseconds::rep __wrap__ZNSt6chrono3_V212steady_clock3nowEv() {
  if (current_system == nullptr) return __real__ZNSt6chrono3_V212steady_clock3nowEv();
  return (current_system->time += std::chrono::microseconds(100)).time_since_epoch().count();
}

int __real_getentropy(void* buffer, std::size_t size);
int __wrap_getentropy(void* buffer, std::size_t size) {
  if (current_system == nullptr) return __real_getentropy(buffer, size);
  for (std::byte& byte : std::span(static_cast<std::byte*>(buffer), size)) {
    byte = static_cast<std::byte>(current_system->entropy.Between(0, 255));
  }
  return 0;
}
}
// NOLINTEND(*-reserved-identifier, *-internal-linkage)

}  // namespace towline::test
