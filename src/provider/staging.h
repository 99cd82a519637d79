#pragma once

#include <vector>

#include "provider/errors.h"
#include "provider/pieces.h"
#include "provider/tags.h"
#include "towline/worker.h"

namespace towline::provider {

// Copies for the few bytes on a GPU that the provider itself must read or write: those of injects
// and atomics. Each is a message from the worker to itself, so it makes progress.
class Staging {
 public:
  Staging(Worker& worker, const Address& name) : worker_(worker), name_(name) {}

  [[gnu::noinline]] Status Copy(MutableBytes to, std::span<const Bytes> from) {
    if (!self_) {
      Result<Endpoint> self = worker_.Connect(name_);
      if (!self.ok()) return self.status();
      self_ = *std::move(self);
    }
    Request receive = self_.Receive(kStagingTag, to);
    if (receive.done()) return receive.Wait().status;
    Request send = self_.Send(kStagingTag, from);
    const Status sent = send.Wait().status;
    return sent.ok() ? receive.Wait().status : sent;
  }

  // Unless `pieces` are host memory, has them refer to a copy in `storage`. Returns 0 or a
  // negative FI_E*.
  int BringToHost(Pieces<Bytes>& pieces, std::vector<std::byte>& storage) {
    if (pieces.memory == MemoryKind::kHost) return 0;
    storage.resize(pieces.size);
    const Status status = Copy(storage, pieces.list);
    pieces.Clear();
    pieces.Add(storage);
    return -ErrorNumber(status);
  }

 private:
  Worker& worker_;
  const Address& name_;
  Endpoint self_;
};

}  // namespace towline::provider
