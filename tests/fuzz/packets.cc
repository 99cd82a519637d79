// Two live workers converse on the model, and the fuzzer edits their packets on the way. What
// arrives may then be wrong, but nothing may crash, leak or outlast its deadline.
#include "core/base/wire.h"
#include "fuzz/bed.h"
#include "fuzz/targets.h"

namespace towline::test {
namespace {

class Editor {
 public:
  explicit Editor(Choices choices) : choices_(choices), untouched_(choices_.Byte() % 64) {}

  void operator()(Buffer& packet) {
    seen_.push_back(packet);
    while (untouched_-- == 0 && !choices_.empty()) {
      Edit(packet);
      untouched_ = choices_.Byte() % 32;
    }
  }

 private:
  void Edit(Buffer& packet) {
    const std::size_t at = choices_.Byte();
    const auto word = [&] { return at + 4 <= packet.size() ? &packet[at] : nullptr; };
    switch (choices_.Byte() % 5) {
      case 0:
        if (at < packet.size()) packet[at] ^= std::byte{choices_.Byte()};
        return;
      case 1:
        if (word()) core::Store(word(), static_cast<std::uint32_t>(choices_.Number()));
        return;
      case 2:
        if (word()) {
          core::Store(word(), core::Load<std::uint32_t>(word()) + choices_.Byte() - 128);
        }
        return;
      case 3: return packet.resize(at);
      default: packet = seen_[at % seen_.size()];
    }
  }

  Choices choices_;
  int untouched_;
  std::vector<Buffer> seen_;
};

void Converse(std::string_view transport, Choices choices) {
  FuzzBed bed(transport);
  Worker& alice = bed.Add({.eager_limit = 4 * kKiB, .dc_initiators = 1});
  Worker& bob = bed.Add({.dc_initiators = 1});
  const Region region = Must(bob.Allocate(4 * kKiB));
  const Buffer data(choices.OneOf({100 * kKiB, 6 * kKiB, 3 * kKiB}));
  std::array<Buffer, 3> rooms{data, data, Buffer(2 * kKiB)};
  Endpoint to_alice = choices.Flag() ? Must(bob.Connect(Must(alice.Advertise()))) : Endpoint();
  bed.fabric().faults().tamper = Editor(choices);

  Endpoint to_bob = Must(alice.Connect(Must(bob.Advertise())));
  const std::array requests{
      to_bob.Send(1),
      to_bob.Send(2, data),
      bob.Receive(2, rooms[0]).WithTimeout(3s),
      to_alice.Send(3, data, {.mode = SendMode::kSynchronous}).WithTimeout(3s),
      alice.Receive(3, rooms[1]).WithTimeout(to_alice ? 3s : 0s),
      to_bob.Get(region.key(), 0, rooms[2]),
      to_bob.Close()};
  const auto done = [&requests] { return std::ranges::all_of(requests, &Request::done); };
  bed.RunFor(10s, done);
  EXPECT_TRUE(done());
  bed.ExpectNothingLeft();
}

}  // namespace

void FuzzUd(Bytes bytes) { Converse("ud_model", Choices(bytes)); }

// Set-up, attaches, credit updates and packet headers.
void FuzzControl(Bytes bytes) {
  Choices choices(bytes);
  const char* transport = choices.OneOf({"dc_model", "dc_mlx5_model", "rc_model"});
  Converse(transport, choices);
}

}  // namespace towline::test
