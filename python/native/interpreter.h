// What it takes to live in a Python process whose threads, forks and exit are not ours.
//
// No callback of the library's ever takes the interpreter's lock. So a thread may hold that lock as
// it calls the library, and the interpreter may end while workers run.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <utility>

#include "towline/status.h"
#include "towline/types.h"

namespace towline::python {

namespace nb = nanobind;

// Releases the interpreter's lock for a scope.
class WithoutGil {
 public:
  explicit WithoutGil(bool release = true) : state_(release ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* const state_;
};

template <typename Call>
auto Blocking(Call&& call) {
  const WithoutGil unlocked;
  return std::forward<Call>(call)();
}

// From the thread that ends the interpreter. After this, no other returns from a WithoutGil.
void BeginExit();

// It grows by one in a forked child.
std::uint64_t ForkGeneration();

// Something whose destructor needs the interpreter's lock, and that any thread may let go of.
class NeedsGil {
 public:
  struct DeleteLater {
    void operator()(NeedsGil* object) const;
  };
  static void DeletePending();

  NeedsGil() = default;
  NeedsGil(const NeedsGil&) = delete;
  NeedsGil& operator=(const NeedsGil&) = delete;
  virtual ~NeedsGil() = default;

 private:
  NeedsGil* next_ = nullptr;
};

// From any thread.
void WarnLater(const Status& unseen) noexcept;

// Raises the exception of towline.errors for it.
[[noreturn]] void Raise(const Status& status);
inline void Check(const Status& status) {
  if (!status.ok()) Raise(status);
}
template <typename T>
T Unwrap(Result<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Names and messages may have any bytes of a peer's.
nb::str Text(std::string_view text);

std::uint64_t Unsigned(nb::handle value, const char* name, std::uint64_t max = UINT64_MAX);
// Of seconds. None is for ever.
Timeout TimeoutOf(nb::handle seconds);

}  // namespace towline::python
