#pragma once

#include <array>
#include <cstdint>

#include "core/base/hash_table.h"
#include "core/protocol/requester.h"

namespace towline::core {

// The keys of a peer's regions on its ports other than the first. A RemoteKey has no room for them,
// and most are never needed, so we ask the peer's software for each. No work waits for the answer.
class PortKeys {
 public:
  // One region's.
  struct Known {
    bool Has(std::uint8_t port) const { return (ports >> port & 1) != 0; }

    std::array<std::uint32_t, kMaxPorts> keys{};
    std::uint32_t ports = 0;
  };

  PortKeys(BlockPool& pool, Requester& requester) : pool_(pool), requester_(requester) {}
  PortKeys(const PortKeys&) = delete;
  PortKeys& operator=(const PortKeys&) = delete;
  ~PortKeys();

  // For a put or get. Returns which of the ports in the mask `wanted` are due for a Fetch. Unless
  // it is `urgent` a region must first have carried enough, since a key costs its owner a
  // registration.
  std::uint32_t NoteUse(const Work& work, std::uint32_t wanted, bool urgent);
  void Fetch(const RegionToken& region, std::uint32_t ports);
  // Of the latest region to be noted.
  const Known& known() const { return latest_->known; }

 private:
  struct Region {
    Known known{};
    std::uint32_t asked = 0;  // With the ports that are known.
    std::uint64_t bytes = 0;
    std::uint64_t quiet_until = 0;  // As `bytes` counts. The peer has refused a key.
  };
  struct Question;

  void OnAnswer(Question& question, const Status& status, std::uint32_t key);

  BlockPool& pool_;
  Requester& requester_;
  NodeMap<RegionToken, Region> regions_;
  Region* latest_ = nullptr;
  IntrusiveList<ListLink<Question>, Question> questions_;
};

}  // namespace towline::core
