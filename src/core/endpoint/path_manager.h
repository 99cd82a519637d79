#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/base/runtime.h"
#include "core/endpoint/frames.h"
#include "core/endpoint/hello.h"
#include "core/endpoint/transport_selector.h"
#include "core/session/session.h"

namespace towline::core {

class Channel;
class PathDialer;

// Decides which paths a resumable session has, and what each is for.
//
// Each side tells the other its contacts, and then either may dial: a PathDialer does, when there
// is a need. A path that fails is dropped, and so is one that stalls if another is sound. The peer
// may not have noticed, so kRetire tells it. That is also the fence: the peer closes its end before
// it reads any later frame, and from then on no write that we had posted there can land (G2).
class PathManager final : public Session::Owner {
 public:
  static constexpr std::size_t kMaxPaths = 128;
  static constexpr std::size_t kMaxContactBytes = 1 + (kMaxContacts * (2 + Contact::kMaxBytes));

  // `dialled` is how we reached the peer, unless it was the peer that dialled.
  PathManager(Runtime& runtime, LocalNetwork& network, Channel& channel, HostId peer_host,
              const Key& key, std::string_view home, std::optional<Route> dialled);
  ~PathManager();

  // Once the session is open.
  void Start();
  // The channel has ended.
  void Stop();

  // What either side must prove to join the session (G9).
  const Key& key() const { return key_; }
  // Whether it has lost a path so lately that what we write may go to one that the peer has left.
  bool is_unsteady() const;

  // For work that only the peer's first RDMA port can do, while no path leads there. Returns
  // whether one is worth waiting for. If so, the session resumes when it has come, or when that
  // wait is over.
  bool SeekFirstPort();

  // The peer's frames. The second returns false if one breaks the protocol.
  void OnContacts(Bytes encoded);
  [[nodiscard]] bool OnControl(const Control& control);

  // Whether the session has a use for this lane.
  bool Suits(Lane& lane) const;
  // For a lane that the peer offers only as a rail: whether those two ends are joined already.
  bool IsRedundant(const Lane& lane) const;
  // The welcome to a join, or the start of our own.
  Hello Introduce(FrameType type) const;
  // Once the handshake of a join is complete. The channel may end.
  void Adopt(LanePtr lane, PathId id, const Hello& peer);

 private:
  friend PathDialer;
  struct Recovery;

  void OnPathFailed(Path& path, const Status& cause) override;
  void OnPathChanged() override;
  void OnBulk() override;

  Recovery& recovery();
  PathDialer& dialer();
  std::vector<Contact> PeersContacts() const;
  std::vector<Route> Routes(std::span<Transport* const> other_ports) const;
  bool SendContacts(std::span<const Contact> contacts);
  bool IsHome(const Lane& lane) const { return lane.transport() == home_; }
  bool has_other_ways() const { return contact_count_ > 1 || network_.HasOtherPorts(home_); }
  void WatchIfWorthIt(const Path& path) const;
  bool IsFinal(Path& path, const Status& cause);
  void Drop(Path& path, const Status& cause, bool peer_knows);
  void DropStalledIfAnyIsSound();
  void OnRetire(PathId id);
  void CountFailover();
  void Arrange();
  void AssignRails(const Path& primary);
  void OnChanged();

  Runtime& runtime_;
  LocalNetwork& network_;
  Channel& channel_;
  const std::string_view home_;  // The first lane's transport. Any other is only a fallback.
  const Key key_;
  const HostId peer_host_;
  const std::optional<Route> dialled_;
  std::vector<std::byte>
      contacts_;  // The peer's, encoded, which is smaller. Empty until they come.
  std::uint32_t contact_count_ = 0;
  std::uint64_t last_retire_ = 0;
  Status failover_cause_;               // Until the peer has shown that it has gone on too.
  std::unique_ptr<Recovery> recovery_;  // Only once it has had bulk data or trouble.
};

}  // namespace towline::core
