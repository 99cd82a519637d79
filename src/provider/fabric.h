#pragma once

#include <rdma/fi_eq.h>

#include <variant>

#include "provider/object.h"

namespace towline::provider {

class Fabric : public Object<Fabric, fid_fabric> {
 public:
  explicit Fabric(void* context);

  // It has no state to guard.
  static std::monostate Lock() { return {}; }

 private:
  int OpenDomain(fi_info* info, fid_domain** domain, void* context);
  int OpenEventQueue(fi_eq_attr* attributes, fid_eq** queue, void* context);
};

}  // namespace towline::provider
