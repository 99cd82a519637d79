#include <algorithm>

#include "core/handles/handles.h"
#include "core/handles/hex_form.h"

namespace towline {
namespace {

using core::WorkerAddress;

constexpr core::HexForm kAddressForm{"worker address", "towline:"};

}  // namespace

Result<Address> Address::FromBytes(Bytes bytes) {
  if (const Result<WorkerAddress> contents = WorkerAddress::Decode(bytes); !contents.ok()) {
    return contents.status();
  }
  Address address;
  address.bytes_.assign(bytes.begin(), bytes.end());
  return address;
}

Result<Address> Address::Parse(std::string_view text) { return kAddressForm.Parse<Address>(text); }

std::string Address::ToString() const { return bytes_.empty() ? "" : kAddressForm.Format(bytes_); }

WorkerId Address::worker() const { return (*WorkerAddress::Decode(bytes_)).ticket.worker; }

Address Address::Compact() const {
  Result<WorkerAddress> contents = WorkerAddress::Decode(bytes_);
  if (!contents.ok()) return {};
  std::ranges::stable_partition(contents->contacts,
                                [](const core::Contact& contact) { return !contact.host_only; });
  contents->contacts.resize(1);
  return core::Handles::Wrap(*contents);
}

}  // namespace towline
