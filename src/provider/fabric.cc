// The provider's entry point.
#include "provider/fabric.h"

#include <memory>

#include "provider/completion_queue.h"
#include "provider/counter.h"
#include "provider/domain.h"
#include "provider/event_queue.h"
#include "provider/info.h"

namespace towline::provider {
namespace {

int TryWaitOn(fid* object) {
  switch (object->fclass) {
    case FI_CLASS_CQ: return Entry<&CompletionQueue::TryWait>::Call(object);
    case FI_CLASS_CNTR: return Entry<&Counter::TryWait>::Call(object);
    case FI_CLASS_EQ: return Entry<&EventQueue::TryWait>::Call(object);
    default: return -FI_EINVAL;
  }
}

int TryWait(fid_fabric*, fid** objects, int count) {
  int error = 0;
  for (int i = 0; i < count && error == 0; ++i) error = TryWaitOn(objects[i]);
  return error;
}

int OpenFabric(fi_fabric_attr*, fid_fabric** fabric, void* context) noexcept {
  *fabric = new (std::nothrow) Fabric(context);
  return *fabric == nullptr ? -FI_ENOMEM : 0;
}

}  // namespace

Fabric::Fabric(void* context) : Object(FI_CLASS_FABRIC, context) {
  static constinit fi_ops_fabric table = {.size = sizeof table,
                                          .domain = Entry<&Fabric::OpenDomain>::Call,
                                          .passive_ep = kUnsupported,
                                          .eq_open = Entry<&Fabric::OpenEventQueue>::Call,
                                          .wait_open = kUnsupported,
                                          .trywait = TryWait};
  ops = &table;
}

int Fabric::OpenDomain(fi_info* info, fid_domain** domain, void* context) {
  if (info == nullptr || !CanOffer(*info)) return -FI_EINVAL;
  *domain = new Domain(*this, *info, context);
  return 0;
}

int Fabric::OpenEventQueue(fi_eq_attr* attributes, fid_eq** queue, void* context) {
  if (!WaitObject::Supports(attributes->wait_obj)) return -FI_ENOSYS;
  auto opened = std::make_unique<EventQueue>(*this, *attributes, context);
  if (const int error = opened->Open(); error != 0) return error;
  *queue = opened.release();
  return 0;
}

// libfabric hides a provider from programs that ask for a later API than it names, so this names
// the library's own. That is safe: what a later API adds must be asked for, by a hint, a flag or a
// slot past the end of our tables, and is refused then.
fi_provider& Provider() {
  static fi_provider provider = {.version = TOWLINE_FI_VERSION,
                                 .fi_version = fi_version(),
                                 .name = "towline",
                                 .getinfo = GetInfo,
                                 .fabric = OpenFabric};
  return provider;
}

}  // namespace towline::provider

// NOLINTNEXTLINE(*-identifier-naming): libfabric looks it up.
extern "C" [[gnu::visibility("default")]] fi_provider* fi_prov_ini() {
  return &towline::provider::Provider();
}
