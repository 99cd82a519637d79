#include "provider/address_vector.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace towline::provider {
namespace {

Result<Address> ReadName(const void* names, std::size_t position = 0) {
  const auto* first = static_cast<const std::byte*>(names);
  return Address::FromBytes({first + (position * Address::kCompactBytes), Address::kCompactBytes});
}

const char* NameAsText(fid_av*, const void* name, char* buffer, std::size_t* size) noexcept {
  const Result<Address> address = ReadName(name);
  const std::string text = address.ok() ? address->ToString() : address.status().ToString();
  absl::SNPrintF(buffer, std::exchange(*size, text.size() + 1), "%s", text);
  return buffer;
}

}  // namespace

bool CopyName(const Address& address, void* name, std::size_t* size) {
  const std::size_t room = std::exchange(*size, address.bytes().size());
  std::copy_n(address.bytes().begin(), std::min(room, *size), static_cast<std::byte*>(name));
  return room >= *size;
}

AddressVector::AddressVector(Domain& domain, void* context)
    : Object(FI_CLASS_AV, context), domain_(domain) {
  static constinit fi_ops_av table = {.size = sizeof table,
                                      .insert = Entry<&AddressVector::Insert>::Call,
                                      .insertsvc = kUnsupported,
                                      .insertsym = kUnsupported,
                                      .remove = Entry<&AddressVector::Remove>::Call,
                                      .lookup = Entry<&AddressVector::LookUp>::Call,
                                      .straddr = NameAsText,
                                      .av_set = kUnsupported};
  ops = &table;
}

fi_addr_t AddressVector::IndexOf(WorkerId worker) const {
  const auto found = indices_.lower_bound({worker, 0});
  return found != indices_.end() && found->first == worker ? found->second : FI_ADDR_NOTAVAIL;
}

// A table's next address takes the lowest index that is free.
fi_addr_t AddressVector::Add(Address address) {
  if (vacant_.empty()) {
    slots_.emplace_back();
    vacant_.insert(slots_.size() - 1);
  }
  const fi_addr_t index = *vacant_.begin();
  indices_.emplace(address.worker(), index);
  slots_[index] = {address.worker(), std::move(address)};
  vacant_.erase(index);
  return index;
}

int AddressVector::Insert(const void* names, std::size_t count, fi_addr_t* indices,
                          std::uint64_t flags, void* context) {
  if ((flags & ~(FI_MORE | FI_SYNC_ERR)) != 0) return -FI_EBADFLAGS;
  int inserted = 0;
  for (std::size_t i = 0; i < count; ++i) {
    Result<Address> address = ReadName(names, i);
    const bool good = address.ok();
    const fi_addr_t index = good ? Add(*std::move(address)) : FI_ADDR_NOTAVAIL;
    if (indices != nullptr) indices[i] = index;
    if ((flags & FI_SYNC_ERR) != 0) static_cast<int*>(context)[i] = good ? 0 : FI_EINVAL;
    if (good) ++inserted;
  }
  return inserted;
}

// NOLINTNEXTLINE(*-non-const-parameter): as the table has it.
int AddressVector::Remove(fi_addr_t* indices, std::size_t count, std::uint64_t flags) {
  if (flags != 0) return -FI_EBADFLAGS;
  int result = 0;
  for (const fi_addr_t index : std::span(indices, count)) {
    if (Find(index) == nullptr) {
      result = -FI_EINVAL;
      continue;
    }
    vacant_.insert(index);
    const WorkerId worker = std::exchange(slots_[index], {}).worker;
    indices_.erase({worker, index});
    for (Watcher* watcher : watchers_) watcher->OnRemoved(worker);
  }
  return result;
}

// NOLINTNEXTLINE(*-function-const): Entry takes no const member.
int AddressVector::LookUp(fi_addr_t index, void* name, std::size_t* size) {
  const Slot* slot = Find(index);
  if (slot == nullptr) return -FI_EINVAL;
  CopyName(slot->address, name, size);
  return 0;
}

}  // namespace towline::provider
