#include "core/protocol/active_messages.h"

#include <algorithm>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "core/protocol/unexpected_message.h"

namespace towline::core {

ActiveMessages::Handler ActiveMessages::SetHandler(HandlerId id, Handler handler) {
  Deselect();
  auto old = handlers_.extract(id);
  if (handler != nullptr) {
    handlers_[id] = std::move(handler);
    if (auto waiting = unhandled_.extract(id)) {
      ready_.Prepend(waiting.mapped());
      // They are older than any message that is queued already.
      tasks_.PushFront(*this);
    }
  }
  return old ? std::move(old.mapped()) : nullptr;
}

ActiveMessages::Handlers ActiveMessages::TakeHandlers() {
  Deselect();
  return std::exchange(handlers_, {});
}

void ActiveMessages::Run() {
  std::vector<UnexpectedMessage*> messages;
  for (Task& message : ready_) messages.push_back(static_cast<UnexpectedMessage*>(&message));
  std::ranges::sort(messages, {}, &UnexpectedMessage::age);
  for (UnexpectedMessage* message : messages) ready_.PushBack(*message);
  tasks_.Prepend(ready_);
}

bool ActiveMessages::Dispatch(UnexpectedMessage& message) {
  if (message.tag != selected_id_ && !Select(message)) return false;
  message.place = UnexpectedMessage::Place::kClaimed;
  running_ = true;
  const absl::Cleanup leave = [this] {
    running_ = false;
    if (selected_id_ == kNoId) Deselect();
  };
  (*selected_)(message);
  return true;
}

[[gnu::noinline]] bool ActiveMessages::Select(UnexpectedMessage& message) {
  const auto id = static_cast<HandlerId>(message.tag);
  const auto found = handlers_.find(id);
  if (found == handlers_.end()) {
    unhandled_[id].PushBack(message);
    message.place = UnexpectedMessage::Place::kUnhandled;
    return false;
  }
  selected_id_ = id;
  selected_ = found->second;
  return true;
}

[[gnu::noinline]] void ActiveMessages::Deselect() {
  selected_id_ = kNoId;
  if (!running_) selected_.reset();
}

void ActiveMessages::Remove(UnexpectedMessage& message) {
  TaskQueue::Remove(message);
  const auto waiting = unhandled_.find(static_cast<HandlerId>(message.tag));
  if (waiting != unhandled_.end() && waiting->second.empty()) unhandled_.erase(waiting);
}

std::vector<UnexpectedMessage*> ActiveMessages::Unhandled() const {
  std::vector<UnexpectedMessage*> oldest;
  oldest.reserve(unhandled_.size());
  for (const auto& [id, waiting] : unhandled_) {
    oldest.push_back(static_cast<UnexpectedMessage*>(waiting.front()));
  }
  return oldest;
}

void ActiveMessages::DiscardUnhandled() {
  for (auto& [id, waiting] : std::exchange(unhandled_, {})) {
    while (Task* message = waiting.PopFront()) message->Discard();
  }
}

}  // namespace towline::core
