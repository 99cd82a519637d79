#include "core/base/library_watch.h"

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <climits>

#include "core/base/descriptors.h"

namespace towline::core {

void CloseLibrary::operator()(void* handle) const { dlclose(handle); }

// Of several, the one that was loaded last.
LibraryHandle FindLoadedLibrary(std::string_view name) {
  struct Search {
    std::string_view name;
    std::array<char, PATH_MAX> path;  // A copy, since another thread may unload the library.
  } search{name, {}};
  const auto visit = [](dl_phdr_info* library, std::size_t, void* argument) {
    auto& [wanted, found] = *static_cast<Search*>(argument);
    const std::string_view path = library->dlpi_name;
    if (path.substr(path.rfind('/') + 1).starts_with(wanted)) {
      found[path.copy(found.data(), found.size() - 1)] = '\0';
    }
    return 0;
  };
  const ForkLock lock;
  dl_iterate_phdr(visit, &search);
  if (search.path.front() == '\0') return nullptr;
  return LibraryHandle(dlopen(search.path.data(), RTLD_LAZY | RTLD_NOLOAD));
}

void KeepThisLibraryLoaded() {
  const ForkLock lock;
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(&KeepThisLibraryLoaded), &library) == 0) return;
  dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

void LibraryWatch::Renew() {
  last_ = FindLoadedLibrary("");
  link_map* entry = nullptr;
  const bool found =
      last_ != nullptr && dlinfo(last_.get(), RTLD_DI_LINKMAP, static_cast<void*>(&entry)) == 0;
  signal_ = found ? reinterpret_cast<Signal>(&entry->l_next) : &kAlways;
}

}  // namespace towline::core
