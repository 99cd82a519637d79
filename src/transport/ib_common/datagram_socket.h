#pragma once

#include <cstdint>
#include <future>
#include <map>
#include <memory>

#include "absl/functional/function_ref.h"
#include "transport/ib_common/completion_queue.h"
#include "transport/ib_common/slots.h"

namespace towline::ib {

// A UD queue pair somewhere.
struct DatagramAddress {
  bool operator==(const DatagramAddress&) const = default;

  PortAddress port;
  std::uint32_t qp = 0;
};

// A small UD queue pair, for control packets. It loses them freely, and may block for a moment, so
// it belongs on a sideline.
class DatagramSocket {
 public:
  static constexpr std::size_t kMaxPacket = 256;  // The smallest MTU.

  static Result<std::unique_ptr<DatagramSocket>> Create(const Device& device, std::launch launch);
  DatagramSocket(const Device& device, std::launch launch) : device_(device), launch_(launch) {}

  DatagramAddress address() const { return {device_.port().address, qp_->qp_num}; }

  // Whether packets to `port` can leave yet. Fails if they never will.
  Result<bool> Resolve(const PortAddress& port);
  // Dropped unless Resolve has just said yes.
  void Send(const DatagramAddress& to, Bytes packet);

  // Hands over what has arrived, with its sender's queue pair. Afterwards fd() becomes readable
  // when there is more.
  void Receive(absl::FunctionRef<void(Bytes, std::uint32_t)> handler);
  int fd() const { return cq_->fd(); }

 private:
  struct Path {
    std::future<Result<AddressHandlePtr>> pending;
    AddressHandlePtr handle;
  };

  Status Start();
  void PostReceive(std::size_t slot);
  void ForgetPaths();

  const Device& device_;
  const std::launch launch_;
  std::map<PortAddress, Path> paths_;
  std::size_t pending_paths_ = 0;
  SlotArray receive_slots_;
  SlotArray send_slots_;
  std::unique_ptr<CompletionQueue> cq_;
  QpPtr qp_;
  std::uint32_t epoch_ = 0;  // Counts the restarts after an error.
  std::uint64_t sent_ = 0;
  std::uint64_t sends_done_ = 0;
};

}  // namespace towline::ib
