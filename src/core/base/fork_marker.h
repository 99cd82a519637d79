#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <memory>

#include "towline/status.h"

namespace towline::core {

// Tells a forked child from its parent with one load: a flag on a page that fork wipes.
class ForkMarker {
 public:
  static Result<ForkMarker> Create() {
    void* page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) return Status(Code::kUnavailable, "cannot map a page", errno);
    // Sandboxes that lack this lose only the protection from a child's destructors.
    madvise(page, 1, MADV_WIPEONFORK);
    ForkMarker marker;
    marker.in_parent_.reset(static_cast<bool*>(page));
    *marker.in_parent_ = true;
    return marker;
  }

  bool forked() const { return !*in_parent_; }

 private:
  struct Unmap {
    void operator()(bool* page) const { munmap(page, 1); }
  };

  std::unique_ptr<bool, Unmap> in_parent_;
};

}  // namespace towline::core
