// A damaged hello to a live worker, or a damaged answer to its own.
#include "core/endpoint/address_format.h"
#include "fuzz/bed.h"
#include "fuzz/targets.h"
#include "support/fixed_gatekeeper.h"
#include "support/framed.h"

namespace towline::test {

void FuzzHandshake(Bytes bytes) {
  using core::FrameType;
  Choices choices(bytes);
  FuzzBed bed("memory");
  Worker& worker = bed.Add();
  const auto ours = Must(core::WorkerAddress::Decode(Encoded(Must(worker.Advertise()))));
  std::vector<Endpoint> endpoints;
  const Listener listener = Must(worker.Listen("memory:7", [&](ConnectionRequest request) {
    EXPECT_LE(request.private_data().size(), kMaxPrivateDataBytes);
    endpoints.push_back(request.Accept());
  }));

  constexpr WorkerId kThem{99};
  const core::Contact their_contact{core::TransportId::kTest, false, {std::byte{9}, std::byte{0}}};
  const core::WorkerAddress theirs{.ticket = {kThem}, .contacts = {their_contact}};
  bed.network().Listen(9);
  core::Hello greeting{
      .type = choices.OneOf({FrameType::kHello, FrameType::kWelcome, FrameType::kRefusal}),
      .worker = kThem,
      .incarnation = 1,
      .credit = 4096};
  const bool by_address = choices.Flag();
  // A hello may cross one of its own.
  if (greeting.type != FrameType::kHello || choices.Flag()) {
    endpoints.push_back(Must(by_address ? worker.Connect(Must(Address::FromBytes(theirs.Encode())))
                                        : worker.Connect("memory:9")));
    bed.Settle();
  }
  if (greeting.type == FrameType::kHello) {
    greeting.transports = {core::TransportId::kTest};
    const auto pipe = bed.network().Dial(
        by_address ? core::Load<std::uint16_t>(ours.contacts[0].bytes.data()) : listener.port());
    core::Handshake dialer(
        by_address ? core::Credentials{{worker.id()}, ours.ticket.key()} : core::Credentials(), {});
    pipe->to_server.bytes = choices.Damage(Framed(dialer.Send(greeting)));
    bed.Settle();
    if (const auto hello = Feed(dialer, pipe->to_client.bytes).send) {
      std::ranges::copy(choices.Damage(Framed(*hello)), std::back_inserter(pipe->to_server.bytes));
    }
  } else {
    greeting.refusal = core::Refusal::kMove;
    greeting.contacts = {their_contact};
    const auto pipe = bed.network().Accept();
    FixedGatekeeper gatekeeper;
    core::Handshake acceptor(gatekeeper, {});
    const auto say = [&](const core::Handshake::Outgoing& frame) {
      std::ranges::copy(choices.Damage(Framed(frame)), std::back_inserter(pipe->to_client.bytes));
      bed.Settle();
    };
    if (const auto challenge = Feed(acceptor, pipe->to_server.bytes).send) say(*challenge);
    say(acceptor.Send(greeting));
  }
  bed.Settle();

  std::vector<Request> closes;
  closes.reserve(endpoints.size());
  for (Endpoint& endpoint : endpoints) closes.push_back(endpoint.Close());
  const auto done = [&closes] { return std::ranges::all_of(closes, &Request::done); };
  bed.RunFor(10s, done);
  EXPECT_TRUE(done());
  bed.ExpectNothingLeft();
}

}  // namespace towline::test
