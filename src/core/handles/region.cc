#include "core/handles/handles.h"
#include "core/handles/hex_form.h"

namespace towline {
namespace {

constexpr core::HexForm kKeyForm{"remote key", "towline-key:"};

}  // namespace

Result<RemoteKey> RemoteKey::FromBytes(Bytes bytes) {
  if (Status status = core::RegionKey::Check(bytes); !status.ok()) return status;
  RemoteKey key;
  std::ranges::copy(bytes, key.bytes_.begin());
  return key;
}

Result<RemoteKey> RemoteKey::Parse(std::string_view text) {
  return kKeyForm.Parse<RemoteKey>(text);
}

std::string RemoteKey::ToString() const { return kKeyForm.Format(bytes_); }
WorkerId RemoteKey::worker() const { return core::RegionKey::Decode(bytes_).worker; }
std::uint64_t RemoteKey::size() const { return core::RegionKey::Decode(bytes_).size; }

MutableBytes Region::bytes() const { return core_ ? core_->bytes() : MutableBytes(); }
RemoteKey Region::key() const {
  if (!core_) return {};
  return core::Inspect(core_->context(), [this] { return core::Handles::Wrap(core_->key()); });
}

Result<Region> Region::Lease(std::size_t offset, std::size_t size, Rights rights) const {
  if (!core_) return core::EmptyHandle("Region");
  return core::Locked(core_->context(), [&]() -> Result<Region> {
    Result<std::unique_ptr<core::RegionCore>> lease = core_->Lease(offset, size, rights);
    if (!lease.ok()) return lease.status();
    return core::Handles::Wrap(*std::move(lease));
  });
}

void Region::Revoke() {
  if (core_) core::Locked(core_->context(), [this] { core_->Revoke(); });
}

}  // namespace towline
