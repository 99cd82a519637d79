#include "transport/ib_common/completion_queue.h"

#include <algorithm>
#include <cerrno>

namespace towline::ib {

Result<std::unique_ptr<CompletionQueue>> CompletionQueue::Create(const Device& device, int size) {
  auto queue = std::make_unique<CompletionQueue>();
  queue->channel_.reset(ibv_create_comp_channel(device.context()));
  if (queue->channel_ == nullptr) return VerbsFailure("make a completion channel", errno);
  MakeNonBlocking(queue->fd());
  queue->cq_.reset(ibv_create_cq(device.context(), std::min(size, device.limits().max_cqe), nullptr,
                                 queue->channel_.get(), 0));
  if (queue->cq_ == nullptr) return VerbsFailure("make a completion queue", errno);
  return queue;
}

bool CompletionQueue::Arm() {
  if (!std::exchange(armed_, true)) ibv_req_notify_cq(cq_.get(), 0);
  Gather();  // The request does not cover what came before it.
  return backlog().empty();
}

void CompletionQueue::TakeEvents() {
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  // Each request for an event yields at most one.
  if (ibv_get_cq_event(channel_.get(), &cq, &context) != 0) return;
  ibv_ack_cq_events(cq, 1);
  armed_ = false;
}

}  // namespace towline::ib
