// How far a device is from the calling thread, and from a GPU.
#pragma once

#include <string>

namespace towline::ib {

struct Locality {
  static constexpr int kSameNode = 10;  // As in ACPI's table of distances.

  // From sysfs, where the device is at `path`: ROOT/class/infiniband/NAME. What that does not tell
  // counts as near.
  // `gpu` is a PCI address, or empty.
  static Locality Of(const std::string& path, const std::string& gpu);

  std::string path;

  int numa_distance = kSameNode;  // To the nearest CPU that the thread may run on.
  int pci_bridges = 0;            // Between the device and its root complex.
  int gpu_distance = 0;           // The steps from the GPU up the PCI tree to where the two meet.
};

}  // namespace towline::ib
