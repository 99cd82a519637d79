// Regions, and the names that processes pass each other.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "operations.h"

namespace towline::python {
namespace {

// The region goes first, and so is revoked before its memory is let go.
struct Memory {
  std::shared_ptr<Memory> parent;  // Of a lease.
  PinsPtr pins;                    // Of a registered one.
  Region region;
  bool is_allocated = false;
};

// The bits are those of towline.region.
Rights RightsOf(int bits) {
  return {.get = (bits & 1) != 0, .put = (bits & 2) != 0, .atomic = (bits & 4) != 0};
}

RegionOptions OptionsOf(int rights, bool atomics_by_nic) {
  return {.rights = RightsOf(rights),
          .atomics_by = atomics_by_nic ? AtomicsBy::kNic : AtomicsBy::kCpu};
}

Owned<Memory> Register(const WorkerHandle& self, nb::handle buffer, int rights,
                       bool atomics_by_nic) {
  const std::shared_ptr<Worker> worker = self.worker->Get();
  const RegionOptions options = OptionsOf(rights, atomics_by_nic);
  PinsPtr pins(new Pins);
  const MutableBytes bytes =
      pins->Add(buffer, options.rights.put || options.rights.atomic ? Use::kWrite : Use::kRead);
  Region region = Unwrap(Blocking([&] { return worker->Register(bytes, options); }));
  return {self.worker, std::make_shared<Memory>(nullptr, std::move(pins), std::move(region))};
}

Owned<Memory> Allocate(const WorkerHandle& self, nb::handle size, int rights, bool atomics_by_nic) {
  const std::shared_ptr<Worker> worker = self.worker->Get();
  const std::size_t bytes = Unsigned(size, "size");
  Region region =
      Unwrap(Blocking([&] { return worker->Allocate(bytes, OptionsOf(rights, atomics_by_nic)); }));
  return {self.worker, std::make_shared<Memory>(nullptr, nullptr, std::move(region), true)};
}

template <typename Name>
nb::class_<Name> BindName(nb::module_& module, const char* name) {
  return nb::class_<Name>(module, name)
      .def_static("parse", [](std::string_view text) { return Unwrap(Name::Parse(text)); })
      .def_static("from_bytes",
                  [](nb::handle bytes) {
                    return Unwrap(Name::FromBytes(Pins().Add(bytes, Use::kReadNow)));
                  })
      .def("to_bytes",
           [](const Name& self) { return nb::bytes(self.bytes().data(), self.bytes().size()); })
      .def("to_text", &Name::ToString)
      .def("worker", [](const Name& self) { return static_cast<std::uint64_t>(self.worker()); });
}

}  // namespace

void BindRegion(nb::module_& module) {
  BindName<Address>(module, "Address").def("compact", &Address::Compact);
  BindName<RemoteKey>(module, "RemoteKey").def("size", &RemoteKey::size);

  using Self = const Owned<Memory>&;
  nb::class_<Owned<Memory>>(module, "Region")
      .def_static("register", &Register, nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def_static("allocate", &Allocate)
      .def("lease",
           [](Self self, nb::handle offset, nb::handle size, int rights) {
             Region lease = Unwrap(self.get().region.Lease(
                 Unsigned(offset, "offset"), Unsigned(size, "size"), RightsOf(rights)));
             return Owned<Memory>{self.worker,
                                  std::make_shared<Memory>(self.value, nullptr, std::move(lease),
                                                           self.value->is_allocated)};
           })
      .def("key", [](Self self) { return self.get().region.key(); })
      .def("memory",
           [](Self self) {
             // A view of registered memory could outlast its pin.
             if (!self.value->is_allocated)
               Raise({Code::kInvalidArgument,
                      "a registered region's memory is the buffer that it was given"});
             return ViewOf(self.get().region.bytes(), self.value);
           })
      .def("revoke", [](Self self) {
        if (self.worker->inherited()) return;
        Blocking([&] { self.value->region.Revoke(); });
        Unpin(self.value->pins);
      });
}

}  // namespace towline::python
