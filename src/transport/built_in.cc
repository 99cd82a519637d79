// The one file that names the concrete transports.
#include "core/lane/transport.h"
#include "transport/shm/shm_transport.h"
#include "transport/tcp/tcp_transport.h"

#ifdef TOWLINE_WITH_RDMA
#include "transport/ib_dc/dc_transport.h"
#include "transport/ib_rc/rc_transport.h"
#include "transport/ib_ud/ud_transport.h"
#endif

namespace towline::core {

std::vector<TransportDriver> BuiltInTransports() {
  std::vector<TransportDriver> drivers;
  drivers.push_back(shm::Driver());
#ifdef TOWLINE_WITH_RDMA
  const auto adapters = std::make_shared<ib::AdapterSource>();
  drivers.push_back(rc::Driver(adapters));
  drivers.push_back(dc::Driver(adapters));
  drivers.push_back(ud::Driver(adapters));
#endif
  drivers.push_back(tcp::Driver());
  return drivers;
}

}  // namespace towline::core
