#include "buffers.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "towline/host.h"

namespace towline::python {
namespace {

struct Block {
  MutableBytes bytes;
  std::shared_ptr<void> owner;
};

int ExportBlock(PyObject* self, Py_buffer* view, int flags) {
  const MutableBytes bytes = nb::inst_ptr<Block>(self)->bytes;
  static constinit std::byte nothing{};
  return PyBuffer_FillInfo(view, self, bytes.empty() ? &nothing : bytes.data(),
                           static_cast<Py_ssize_t>(bytes.size()), /*readonly=*/0, flags);
}

[[noreturn]] void Refuse(nb::handle object, const char* why) {
  Raise({Code::kInvalidArgument, std::string("this ") + nb::inst_name(object).c_str() + ' ' + why});
}

constexpr const char* kStrided =
    "is not contiguous in C's order; pass a copy that is, or a list of its parts";
constexpr const char* kReadOnly = "is read-only, and the operation would write to it";

// In a format of the struct module, where names stand between colons.
bool HoldsObjects(std::string_view format) {
  bool in_name = false;
  return std::ranges::any_of(format, [&in_name](char letter) {
    in_name ^= letter == ':';
    return letter == 'O' && !in_name;
  });
}

MutableBytes BytesOf(nb::handle object, const Py_buffer& view, Use use) {
  if (PyBuffer_IsContiguous(&view, 'C') == 0) Refuse(object, kStrided);
  if (use == Use::kWrite && view.readonly != 0) Refuse(object, kReadOnly);
  if (view.format != nullptr && HoldsObjects(view.format))
    Refuse(object, "holds pointers to Python objects");
  return {static_cast<std::byte*>(view.buf), static_cast<std::size_t>(view.len)};
}

// torch exports such tensors without complaint, though their memory is not what they say.
void CheckTorchTensor(nb::handle tensor) {
  if (nb::cast<bool>(tensor.attr("is_conj")()) || nb::cast<bool>(tensor.attr("is_neg")())) {
    Refuse(tensor, "is a conjugate or negative view; call resolve_conj() and resolve_neg() first");
  }
  const auto number = [tensor](const char* method) {
    return nb::cast<std::uint64_t>(tensor.attr(method)());
  };
  const std::uint64_t address = number("data_ptr");
  if (number("numel") != 0 &&
      (address == 0 || address == number("storage_offset") * number("element_size"))) {
    Refuse(tensor, "has no memory of its own");
  }
}

void PrepareDevice(nb::handle tensor, int device, Use use) {
  if (device == nb::device::cuda_host::value) return;
  if (device != nb::device::cuda::value && device != nb::device::cuda_managed::value) {
    Refuse(tensor, "is neither in the CPU's memory nor in CUDA's");
  }
  if (!SupportsCuda()) Refuse(tensor, "is on a GPU, and Towline was built without cuda.h");
  if (use == Use::kReadNow)
    Refuse(tensor, "is on a GPU, and this argument must be in the CPU's memory");
  // Its library now has the default stream, which operations wait for, wait for its current one.
  constexpr int kDefaultStream = 1;
  tensor.attr("__dlpack__")(nb::arg("stream") = kDefaultStream);
}

}  // namespace

Pins::~Pins() {
  for (const auto& buffer : buffers_) PyBuffer_Release(buffer.get());
}

MutableBytes Pins::Add(nb::handle object, Use use) {
  // CuPy and JAX have the buffer protocol too. On a GPU it fails, or for managed memory ignores
  // their streams.
  static PyObject* const kOnGpu = PyUnicode_InternFromString("__cuda_array_interface__");
  if (PyObject_CheckBuffer(object.ptr()) != 0 && !nb::hasattr(object, kOnGpu)) {
    Py_buffer& view = *buffers_.emplace_back(std::make_unique<Py_buffer>());
    if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_FULL_RO) == 0)
      return BytesOf(object, view, use);
    const nb::python_error refusal;
    if (!nb::hasattr(object, "__dlpack__")) throw nb::python_error(refusal);
  }
  if (nb::hasattr(object, "__dlpack__")) return AddTensor(object, use);
  PyErr_Format(PyExc_TypeError,
               "a buffer must have the buffer protocol or DLPack, and %S has neither",
               nb::inst_name(object).ptr());
  throw nb::python_error();
}

MutableBytes Pins::AddTensor(nb::handle object, Use use) {
  if (nb::hasattr(object, "is_conj")) CheckTorchTensor(object);
  nb::ndarray<nb::ro> tensor;
  if (nb::ndarray<> writable; nb::try_cast(object, writable, /*convert=*/false)) {
    tensor = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(object, tensor, /*convert=*/false)) {
    object.attr("__dlpack__")();  // Its own exception knows the cause.
    Refuse(object, "cannot be exported by DLPack");
  } else if (use == Use::kWrite) {
    Refuse(object, kReadOnly);
  }
  if (tensor.device_type() != nb::device::cpu::value)
    PrepareDevice(object, tensor.device_type(), use);
  std::size_t elements = 1;
  for (std::size_t axis = tensor.ndim(); axis-- != 0 && tensor.size() != 0;
       elements *= tensor.shape(axis)) {
    if (tensor.shape(axis) != 1 && tensor.stride(axis) != static_cast<std::int64_t>(elements))
      Refuse(object, kStrided);
  }
  const MutableBytes bytes(static_cast<std::byte*>(const_cast<void*>(tensor.data())),
                           tensor.nbytes());
  tensors_.push_back(std::move(tensor));
  return bytes;
}

Result<std::shared_ptr<std::byte>> AllocateMessage(std::uint64_t length) {
  void* memory = ::operator new(length, std::nothrow);
  if (memory == nullptr) {
    return Status(Code::kUnavailable,
                  "no memory for a message of " + std::to_string(length) + " bytes", ENOMEM);
  }
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(memory),
                                    [](void* block) { ::operator delete(block); });
}

nb::object ViewOf(MutableBytes bytes, std::shared_ptr<void> owner) {
  PyObject* view = PyMemoryView_FromObject(nb::cast(Block{bytes, std::move(owner)}).ptr());
  if (view == nullptr) throw nb::python_error();
  return nb::steal(view);
}

void BindBuffers(nb::module_& module) {
  static const std::array<PyType_Slot, 2> kSlots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(ExportBlock)}, {0, nullptr}}};
  const nb::class_<Block> block(module, "Block", nb::type_slots(kSlots.data()));
  module.def("allocate", [](std::size_t size) {
    const std::shared_ptr<std::byte> memory = Unwrap(AllocateMessage(size));
    return ViewOf({memory.get(), size}, memory);
  });
  module.def("view_at", [](std::uintptr_t address, std::size_t size, nb::object owner) {
    // NOLINTNEXTLINE(*-int-to-ptr): torch gives an address much sooner than a DLPack capsule.
    return ViewOf({reinterpret_cast<std::byte*>(address), size},
                  std::make_shared<nb::object>(std::move(owner)));
  });
}

}  // namespace towline::python
