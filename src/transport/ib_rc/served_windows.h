#pragma once

#include <array>
#include <cstdint>

#include "core/base/hash_table.h"
#include "transport/ib_common/memory.h"
#include "transport/ib_rc/served_reads.h"

namespace towline::rc {

// The served windows that one port has open. As with a device's keys, whoever knows one may read it
// by any lane.
class ServedWindows final : public core::Registrar {
 public:
  // Work of our device that reads a window.
  class Reader : public core::ListLink<Reader> {
   public:
    // Afterwards it does so no more, and is unlinked.
    virtual void Finish() = 0;

   protected:
    ~Reader() = default;
  };

  ServedWindows(ib::Memory& memory, core::BlockPool& pool) : memory_(memory), pool_(pool) {}

  core::TransportId id() const override { return core::TransportId::kNone; }
  // Only for reading, and for one operation.
  Result<core::Registration> Register(MutableBytes memory, Rights rights, Lifetime lifetime,
                                      core::Gpu* gpu) override;

  // The bytes that the request names, for `reader` to send. Empty if it names none, or their region
  // has gone. `user` is as for ib::Memory::Find.
  struct Source {
    Bytes bytes;
    ibv_sge description{};
  };
  Source Resolve(const ReadRequest& request, Reader& reader, ib::Memory::User& user);

 private:
  // The high half of its address, and its key. It is random, since it is all that guards a window.
  using Name = std::uint64_t;

  struct Window {
    Window(Name name, Bytes memory) : name(name), memory(memory) {}

    const Name name;
    const Bytes memory;
    bool lapsed = false;
    core::IntrusiveList<Reader, Reader> readers;
  };

  bool HasLapsed(void* handle) const override { return static_cast<Window*>(handle)->lapsed; }
  void Revoke(void* handle) override;
  Name DrawName();

  ib::Memory& memory_;
  core::BlockPool& pool_;
  core::FlatMap<Name, Window*> open_;
  std::array<Name, 32> drawn_{};  // The most that one system call gives.
  std::size_t unused_ = 0;
};

}  // namespace towline::rc
