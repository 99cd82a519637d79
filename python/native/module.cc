// towline._native: the library, with the least that Python's classes need on top.
#include "operations.h"

NB_MODULE(_native, module) {        // NOLINT
  using namespace towline::python;  // NOLINT(*-using-namespace)
  // A daemon thread keeps what it was waiting for past the end of the interpreter.
  nb::set_leak_warnings(false);
  ForkGeneration();  // From now on forks are counted.
  BindBuffers(module);
  BindOperations(module);
  BindWorker(module);
  BindEndpoint(module);
  BindListener(module);
  BindRegion(module);
  module.def("version", [] { return Text(towline::Version()); });
}
