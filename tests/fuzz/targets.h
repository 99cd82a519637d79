// Each target takes any bytes, and fails the test or crashes if the library mishandles them.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "support/buffers.h"

namespace towline::test {

// Parsers, in parsers.cc.
void FuzzFrames(Bytes bytes);
void FuzzRing(Bytes bytes);
void FuzzProofs(Bytes bytes);   // In proofs.cc.
void FuzzRecords(Bytes bytes);  // In records.cc.
// Against live workers.
void FuzzNames(Bytes bytes);
void FuzzHandshake(Bytes bytes);
void FuzzPeer(Bytes bytes);
// In the middle of two, in packets.cc.
void FuzzUd(Bytes bytes);
void FuzzControl(Bytes bytes);

struct FuzzTarget {
  std::string_view name;
  void (*run)(Bytes);
};

inline constexpr std::array<FuzzTarget, 9> kFuzzTargets{{{"frames", FuzzFrames},
                                                         {"ring", FuzzRing},
                                                         {"proofs", FuzzProofs},
                                                         {"records", FuzzRecords},
                                                         {"names", FuzzNames},
                                                         {"handshake", FuzzHandshake},
                                                         {"peer", FuzzPeer},
                                                         {"ud", FuzzUd},
                                                         {"control", FuzzControl}}};

// Reads a fuzzer's bytes as choices. Past their end all are 0.
class Choices {
 public:
  explicit Choices(Bytes bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  Bytes rest() const { return rest_; }

  Bytes Take(std::size_t size) {
    const Bytes taken = rest_.first(std::min(size, rest_.size()));
    rest_ = rest_.subspan(taken.size());
    return taken;
  }
  std::uint8_t Byte() { return empty() ? 0 : static_cast<std::uint8_t>(Take(1)[0]); }
  bool Flag() { return Byte() % 2 == 1; }
  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Byte() % choices.size()];
  }
  // Small, or beside a power of two.
  std::uint64_t Number() {
    const std::uint8_t byte = Byte();
    if (byte < 128) return byte % 16;
    return (std::uint64_t{2} << (byte % 64)) + (byte < 192 ? 0 : Byte() % 4) - (byte < 192 ? 0 : 2);
  }

  // Cuts `valid` short, flips its bits and adds to it, so that zeros leave it as it is.
  Buffer Damage(Buffer valid) {
    valid.resize(valid.size() - std::min<std::size_t>(Byte(), valid.size()));
    valid.resize(std::max(valid.size(), rest_.size()));
    for (std::byte& byte : valid) byte ^= std::byte{Byte()};
    return valid;
  }

 private:
  Bytes rest_;
};

}  // namespace towline::test
