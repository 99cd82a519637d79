// A decoder fetches thousands of scattered blocks from another worker's pool, as one request. Then
// it abandons a write, and the owner revokes the key before it trusts the pool again.
#include <towline/towline.h>

#include <algorithm>
#include <array>
#include <future>
#include <iostream>
#include <vector>

namespace {

using towline::Code;
using towline::Endpoint;
using towline::RemoteKey;
using towline::Status;
using towline::Worker;

constexpr std::size_t kBlockBytes = 4096;
constexpr std::size_t kPoolBlocks = 16384;
constexpr std::size_t kWantedBlocks = 4096;
enum : towline::Tag { kKey, kFetched, kAbandoned, kRevoked };

template <typename Span>
Span Block(Span memory, std::size_t index) {
  return memory.subspan(index * kBlockBytes, kBlockBytes);
}
std::size_t PlaceInPool(std::size_t wanted) { return wanted * 7919 % kPoolBlocks; }
std::byte ContentOf(std::size_t place) { return static_cast<std::byte>(place % 251); }

Status Hear(Endpoint& peer, towline::Tag tag) {
  return peer.Receive(tag).WithTimeout(std::chrono::minutes(1)).Wait().status;
}

Status Own(Worker worker, const towline::Address& peer) {
  towline::Result<Endpoint> connected = worker.Connect(peer);
  if (!connected.ok()) return connected.status();
  Endpoint& decoder = *connected;

  std::vector<std::byte> pool(kPoolBlocks * kBlockBytes);
  for (std::size_t i = 0; i < kPoolBlocks; ++i)
    std::ranges::fill(Block(std::span(pool), i), ContentOf(i));
  towline::Result<towline::Region> region = worker.Register(pool);
  if (!region.ok()) return region.status();

  const RemoteKey key = region->key();
  Status status = decoder.Send(kKey, key.bytes()).Wait().status;
  if (status.ok()) status = Hear(decoder, kFetched);  // Those blocks are free now.
  if (status.ok()) status = Hear(decoder, kAbandoned);
  // A write that was cancelled, or whose author has gone silent, may still be on its way. After
  // this it cannot land. Registering the pool again would give the next decoder a new key.
  region->Revoke();
  if (status.ok()) status = decoder.Send(kRevoked).Wait().status;
  // Its Progress answers the decoder until that closes, which ends this receive.
  if (status.ok()) status = Hear(decoder, kAbandoned);
  return status.code() == Code::kPeerClosed ? decoder.Close().Wait().status : status;
}

Status Decode(Worker worker, const towline::Address& peer) {
  towline::Result<Endpoint> connected = worker.Connect(peer);
  if (!connected.ok()) return connected.status();
  Endpoint& owner = *connected;

  std::array<std::byte, RemoteKey::kBytes> encoded{};
  if (const auto got = owner.Receive(kKey, encoded).Wait(); !got.ok()) return got.status;
  const towline::Result<RemoteKey> key = RemoteKey::FromBytes(encoded);
  if (!key.ok()) return key.status();
  // Over RDMA, a destination within a region needs no copy and no further registration.
  const towline::Result<towline::Region> cache = worker.Allocate(kWantedBlocks * kBlockBytes);
  if (!cache.ok()) return cache.status();

  std::vector<towline::GetPiece> batch(kWantedBlocks);
  for (std::size_t i = 0; i < kWantedBlocks; ++i)
    batch[i] = {PlaceInPool(i) * kBlockBytes, Block(cache->bytes(), i)};
  if (const auto got = owner.Get(*key, batch, {.notify = kFetched}).Wait(); !got.ok())
    return got.status;
  const auto intact = [](const towline::GetPiece& piece) {
    return std::ranges::count(piece.buffer, ContentOf(piece.offset / kBlockBytes)) == kBlockBytes;
  };
  if (!std::ranges::all_of(batch, intact))
    return {Code::kProtocol, "a block is not what it should be"};
  std::cout << "fetched " << batch.size() << " blocks intact\n";

  towline::Request write = owner.Put(*key, 0, cache->bytes());
  write.Cancel();  // The buffer is ours again at once.
  std::cout << "the abandoned write: " << write.Wait().status << '\n';
  Status status = owner.Send(kAbandoned).Wait().status;
  if (status.ok()) status = Hear(owner, kRevoked);
  if (!status.ok()) return status;
  std::cout << "a write with the old key: "
            << owner.Put(*key, 0, Block(cache->bytes(), 0)).Wait().status << '\n';
  return owner.Close().Wait().status;
}

Status Run() {
  towline::Result<Worker> owner = Worker::Create();
  towline::Result<Worker> decoder = Worker::Create();
  if (!owner.ok() || !decoder.ok()) return owner.ok() ? decoder.status() : owner.status();
  const auto owners = owner->Advertise();
  const auto decoders = decoder->Advertise();
  if (!owners.ok() || !decoders.ok()) return owners.ok() ? decoders.status() : owners.status();

  // Both connect, and get the two ends of one connection.
  auto owning = std::async(std::launch::async, Own, *std::move(owner), *decoders);
  const Status decoded = Decode(*std::move(decoder), *owners);
  const Status owned = owning.get();
  if (!owned.ok() && !decoded.ok()) std::cerr << "kv_cache: the owner: " << owned << '\n';
  return decoded.ok() ? owned : decoded;
}

}  // namespace

int main() {
  const Status status = Run();
  if (!status.ok()) std::cerr << "kv_cache: " << status << '\n';
  return status.ok() ? 0 : 1;
}
