#include "provider/address_vector.h"

#include <algorithm>
#include <cstdio>
#include <string>

namespace towline::provider {

bool CopyName(Bytes whole, void* name, std::size_t* size) {
  const std::size_t room = std::exchange(*size, whole.size());
  std::copy_n(whole.begin(), std::min(room, *size), static_cast<std::byte*>(name));
  return room >= *size;
}

AddressVector::AddressVector(Domain& domain, void* context)
    : Object(FI_CLASS_AV, context), domain_(domain) {
  static constinit fi_ops_av table = {
      .size = sizeof table,
      .insert = Entry<&AddressVector::Insert>::Call,
      .insertsvc = Entry<&AddressVector::InsertService>::Call,
      .insertsym = kUnsupported,
      .remove = Entry<&AddressVector::Remove>::Call,
      .lookup = Entry<&AddressVector::LookUp>::Call,
      .straddr = [](fid_av* vector, auto... rest) { return From(vector).Describe(rest...); },
      .av_set = kUnsupported};
  ops = &table;
}

fi_addr_t AddressVector::IndexOf(WorkerId worker) const {
  const auto found = indices_.lower_bound({worker, 0});
  return found != indices_.end() && found->first == worker ? found->second : FI_ADDR_NOTAVAIL;
}

fi_addr_t AddressVector::IndexOfUnused(const std::string& host_port) const {
  const auto found = unused_.lower_bound(host_port);
  return found != unused_.end() && found->first == host_port ? found->second : FI_ADDR_NOTAVAIL;
}

void AddressVector::ForgetUnused(const std::string& host_port, fi_addr_t index) {
  const auto [first, end] = unused_.equal_range(host_port);
  const auto entry =
      std::find_if(first, end, [index](const auto& each) { return each.second == index; });
  if (entry != end) unused_.erase(entry);
}

// A table's next address takes the lowest index that is free.
int AddressVector::Add(Bytes name, fi_addr_t& index) try {
  Slot slot{.service = ServiceName::Decode(name, domain_->address_format())};
  if (slot.service) {
    if (!slot.service->has_node() || slot.service->port() == 0) return FI_EINVAL;
  } else {
    Result<Address> address = Address::FromBytes(name);
    if (!address.ok()) return FI_EINVAL;
    slot = {address->worker(), *std::move(address)};
  }
  const fi_addr_t lowest = vacant_.empty() ? slots_.size() : *vacant_.begin();
  if (lowest == slots_.capacity()) slots_.reserve((2 * lowest) + 1);
  if (slot.service) {
    unused_.emplace(slot.service->HostPort(), lowest);
  } else {
    indices_.emplace(slot.worker, lowest);
  }
  if (vacant_.erase(lowest) == 0) slots_.emplace_back();
  slots_[lowest] = std::move(slot);
  index = lowest;
  return 0;
} catch (const std::bad_alloc&) {
  return FI_ENOMEM;
}

int AddressVector::Insert(const void* names, std::size_t count, fi_addr_t* indices,
                          std::uint64_t flags, void* context) {
  if ((flags & ~(FI_MORE | FI_SYNC_ERR)) != 0) return -FI_EBADFLAGS;
  int inserted = 0;
  for (std::size_t i = 0; i < count; ++i) {
    fi_addr_t index = FI_ADDR_NOTAVAIL;
    const int error =
        Add(BytesAt(names, count * name_size()).subspan(i * name_size(), name_size()), index);
    if (indices != nullptr) indices[i] = index;
    if ((flags & FI_SYNC_ERR) != 0) static_cast<int*>(context)[i] = error;
    if (error == 0) ++inserted;
  }
  return inserted;
}

int AddressVector::InsertService(const char* node, const char* service, fi_addr_t* index,
                                 std::uint64_t flags, void* context) {
  const std::uint32_t format = domain_->address_format();
  const std::optional<ServiceName> named = ServiceName::Resolve(node, service, 0, format);
  // If they name nothing, zeros are refused in their place.
  const Name name = named ? named->Encode(format) : Name();
  return Insert(name.storage.data(), 1, index, flags, context);
}

void AddressVector::Resolve(fi_addr_t index, Address address) {
  const WorkerId worker = address.worker();
  const std::string host_port = slots_[index].service->HostPort();
  indices_.emplace(worker, index);
  ForgetUnused(host_port, index);
  slots_[index].worker = worker;
  slots_[index].address = std::move(address);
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
    if (slots_[index].service) ForgetUnused(slots_[index].service->HostPort(), index);
    vacant_.insert(index);
    const WorkerId worker = std::exchange(slots_[index], {}).worker;
    indices_.erase({worker, index});
    for (Watcher* watcher : watchers_) watcher->OnRemoved(index, worker);
  }
  return result;
}

// NOLINTNEXTLINE(*-function-const): Entry takes no const member.
int AddressVector::LookUp(fi_addr_t index, void* name, std::size_t* size) {
  const Slot* slot = Find(index);
  if (slot == nullptr) return -FI_EINVAL;
  const Name service = slot->service ? slot->service->Encode(domain_->address_format()) : Name();
  CopyName(slot->service ? service.bytes() : slot->address.bytes(), name, size);
  return 0;
}

const char* AddressVector::Describe(const void* name, char* buffer,
                                    std::size_t* size) const noexcept {
  const auto print = [&](const char* text) {
    *size = static_cast<std::size_t>(std::snprintf(buffer, *size, "%s", text)) + 1;
  };
  try {
    const Bytes bytes = BytesAt(name, name_size());
    if (const auto service = ServiceName::Decode(bytes, domain_->address_format())) {
      print(service->HostPort().c_str());
    } else {
      const Result<Address> address = Address::FromBytes(bytes);
      print((address.ok() ? address->ToString() : address.status().ToString()).c_str());
    }
  } catch (const std::bad_alloc&) {
    print(fi_strerror(FI_ENOMEM));
  }
  return buffer;
}

}  // namespace towline::provider
