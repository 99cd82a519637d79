#pragma once

#include <memory>
#include <string_view>

namespace towline::core {

struct CloseLibrary {
  void operator()(void* handle) const;
};
using LibraryHandle = std::unique_ptr<void, CloseLibrary>;

// The shared library whose file name starts so, if this process has loaded it. It loads none.
LibraryHandle FindLoadedLibrary(std::string_view name);

// For a thread that may still run this code after the application has called dlclose.
void KeepThisLibraryLoaded();

// Tells with one load whether this process has loaded a shared library since the last look.
//
// The dynamic linker adds each to the end of its list, so this watches the last entry's link to
// the next. It holds a reference to that library, whose entry dlclose would free.
class LibraryWatch {
 public:
  // It points to null until there is news, and is valid until the next Renew.
  using Signal = const void* const*;
  static constexpr const void* kAlways = "news";

  Signal signal() const { return signal_; }
  static bool HasNews(Signal signal) {
    return __atomic_load_n(signal, __ATOMIC_RELAXED) != nullptr;
  }
  // Look for a library after this, so that none is missed.
  void Renew();

 private:
  LibraryHandle last_;
  Signal signal_ = &kAlways;
};

}  // namespace towline::core
