// Memory that crosses between Python and the library, in both directions and with no copy.
#pragma once

#include <nanobind/ndarray.h>

#include <memory>
#include <vector>

#include "interpreter.h"

namespace towline::python {

// With the last, the library reads it within the call, and so it cannot be on a GPU.
enum class Use : std::uint8_t { kRead, kWrite, kReadNow };

// Keeps the memory of Python objects in place.
class Pins final : public NeedsGil {
 public:
  Pins() = default;
  ~Pins() override;

  // By the buffer protocol, or else by DLPack. Raises an exception that says why it cannot be used.
  MutableBytes Add(nb::handle object, Use use);

 private:
  MutableBytes AddTensor(nb::handle object, Use use);

  std::vector<std::unique_ptr<Py_buffer>> buffers_;  // An exporter may point into one.
  std::vector<nb::ndarray<nb::ro>> tensors_;
};

using PinsPtr = std::unique_ptr<Pins, NeedsGil::DeleteLater>;

// With the interpreter's lock. After this, a bytearray can be resized again.
inline void Unpin(PinsPtr& pins) { delete pins.release(); }

// Memory that is not cleared, so that a length which a peer claims costs nothing until it is
// filled.
Result<std::shared_ptr<std::byte>> AllocateMessage(std::uint64_t length);

// A writable memoryview of `bytes`, which keeps `owner` alive.
nb::object ViewOf(MutableBytes bytes, std::shared_ptr<void> owner);

void BindBuffers(nb::module_& module);

}  // namespace towline::python
