#pragma once

#include <cstddef>

#include "core/base/cursor.h"

namespace towline::stream {

// The rest of a payload whose frame was consumed before all of it had arrived.
class PartialPayload {
 public:
  // Until Redirect, what arrives is discarded.
  void Begin(std::size_t size, std::size_t missing) {
    size_ = size;
    missing_ = missing;
    destination_ = {};
  }

  std::size_t missing() const { return missing_; }
  // Of the missing bytes, or of the first of them.
  const core::Scatter& destination() const { return destination_; }

  // These take at most missing() bytes. The second is for those that are in place already.
  void Append(Bytes part) {
    missing_ -= part.size();
    core::Fill(destination_, part);
  }
  void MarkArrived(std::size_t bytes) {
    missing_ -= bytes;
    destination_.Skip(bytes);
  }

  // As Lane::Redirect.
  std::size_t Redirect(core::Scatter destination) {
    const std::size_t arrived = size_ - missing_;
    destination_ = destination.First(size_);
    destination_.Skip(arrived);
    return arrived;
  }

 private:
  std::size_t missing_ = 0;
  std::size_t size_ = 0;
  core::Scatter destination_;
};

}  // namespace towline::stream
