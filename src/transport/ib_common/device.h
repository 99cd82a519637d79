#pragma once

#include <algorithm>
#include <memory>
#include <optional>

#include "transport/ib_common/port.h"

namespace towline::ib {

// One open port, and the protection domain of all that a worker does on it. Any thread may use it.
class Device {
 public:
  // An asynchronous event, already acknowledged.
  struct Event {
    enum class Kind : std::uint8_t {
      kPortDown,
      kPortUp,
      kFatal,         // The device is gone, or a queue that everything shares has failed.
      kQueueFailed,   // Queue pair `qp` is in error, for a cause that no completion tells.
      kQueueDrained,  // Queue pair `qp` is in error, and will take no more of the shared receives.
    };

    Kind kind;
    const char* description;
    std::uint32_t qp = 0;
  };

  // The best port that the settings allow.
  static Result<std::unique_ptr<Device>> Open(const core::Settings& settings);

  const Port& port() const { return port_; }
  const ibv_device_attr& limits() const { return limits_; }
  ibv_context* context() const { return context_.get(); }
  ibv_pd* domain() const { return domain_.get(); }
  // The setting, from which all timeouts on this port derive.
  Duration peer_timeout() const { return peer_timeout_; }
  // The reads and atomics that a queue pair of ours has outstanding at most, and that it answers.
  std::uint8_t initiator_depth() const { return Depth(limits_.max_qp_init_rd_atom); }
  std::uint8_t responder_depth() const { return Depth(limits_.max_qp_rd_atom); }

  // Soft-RoCE never reports kQueueDrained.
  bool reports_drained_queues() const { return !is_soft_roce(); }
  // Soft-RoCE keeps an RC queue pair's first IP route, even through a reset.
  bool reconnects_to_other_ports() const { return !is_soft_roce(); }
  // Soft-RoCE also goes on expecting the rest of a read, and fails on the next acknowledgement.
  bool reconnects_after_interruption() const { return !is_soft_roce(); }
  // Soft-RoCE takes a repeated acknowledgement of an earlier send or write for the end of the read
  // that it is receiving. It then reports that read as successful with part of its data, and stops
  // the queue pair. RdmaQueue deals with that.
  bool cuts_reads_short() const { return is_soft_roce(); }
  // Soft-RoCE moves packets in kernel threads.
  bool runs_on_our_cpus() const { return is_soft_roce(); }

  // Readable while NextEvent has one.
  int event_fd() const { return context_->async_fd; }
  std::optional<Event> NextEvent() const;

 private:
  static std::uint8_t Depth(int limit) {
    return static_cast<std::uint8_t>(std::clamp(limit, 1, 16));
  }
  bool is_soft_roce() const { return limits_.vendor_id == 0xffffff; }

  Port port_;
  Duration peer_timeout_{};
  ibv_device_attr limits_{};
  ContextPtr context_;
  DomainPtr domain_;
};

}  // namespace towline::ib
