#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "provider/domain.h"
#include "provider/service_name.h"
#include "towline/address.h"

namespace towline::provider {

// An fi_addr_t is an index, which serves as both FI_AV_MAP and FI_AV_TABLE.
class AddressVector : public Object<AddressVector, fid_av> {
 public:
  class Watcher {
   public:
    virtual void OnRemoved(fi_addr_t index, WorkerId worker) = 0;

   protected:
    ~Watcher() = default;
  };

  struct Slot {
    bool is_vacant() const { return worker == WorkerId::kNone && !service; }

    // These two are empty until an endpoint has asked at `service`, if that is what was inserted.
    WorkerId worker = WorkerId::kNone;
    Address address;
    std::optional<ServiceName> service;
  };

  AddressVector(Domain& domain, void* context);

  Domain& domain() const { return *domain_; }
  Domain::Guard Lock() { return domain_->Lock(); }

  // Null if there is none.
  const Slot* Find(fi_addr_t index) const {
    return index < slots_.size() && !slots_[index].is_vacant() ? &slots_[index] : nullptr;
  }
  // For a slot that has only its service.
  void Resolve(fi_addr_t index, Address address);
  // FI_ADDR_NOTAVAIL if there is none.
  fi_addr_t IndexOf(WorkerId worker) const;
  // The same for a service at which nobody has asked yet.
  fi_addr_t IndexOfUnused(const std::string& host_port) const;

  std::vector<Watcher*>& watchers() { return watchers_; }

 private:
  void ForgetUnused(const std::string& host_port, fi_addr_t index);
  std::size_t name_size() const { return Name::SizeIn(domain_->address_format()); }
  // Returns 0 or an FI_E*, and changes nothing unless it succeeds.
  int Add(Bytes name, fi_addr_t& index);

  int Insert(const void* names, std::size_t count, fi_addr_t* indices, std::uint64_t flags,
             void* context);
  int InsertService(const char* node, const char* service, fi_addr_t* index, std::uint64_t flags,
                    void* context);
  int Remove(fi_addr_t* indices, std::size_t count, std::uint64_t flags);
  const char* Describe(const void* name, char* buffer, std::size_t* size) const noexcept;
  int LookUp(fi_addr_t index, void* name, std::size_t* size);

  Hold<Domain> domain_;
  std::vector<Slot> slots_;
  std::set<fi_addr_t> vacant_;
  std::set<std::pair<WorkerId, fi_addr_t>> indices_;  // An address may be inserted twice.
  std::multimap<std::string, fi_addr_t> unused_;
  std::vector<Watcher*> watchers_;
};

// As much as fits in `*size`, which becomes the whole size. Returns whether all of it did.
bool CopyName(Bytes whole, void* name, std::size_t* size);

}  // namespace towline::provider
