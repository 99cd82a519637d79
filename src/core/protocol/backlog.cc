#include "core/protocol/backlog.h"

#include <utility>

namespace towline::core {

BacklogEntry& Backlog::NewEntry(SendOperation& send) {
  auto& entry = pool_.New<BacklogEntry>(send);
  entry.tag = send.header.tag;
  entry.age = send.header.id;
  send.backlog_entry = &entry;
  return entry;
}

void Backlog::Add(SendOperation& send) { unindexed_.PushBack(NewEntry(send)); }

// The peer recalls an RTS only just before it forgets its queries, so none is checked here.
void Backlog::Restore(SendOperation& send) { tagged_.Restore(NewEntry(send)); }

void Backlog::Remove(SendOperation& send) {
  BacklogEntry* entry = std::exchange(send.backlog_entry, nullptr);
  if (entry == nullptr) return;
  if (send.header.active()) {
    active_.erase(entry->age);
  } else {
    tagged_.Remove(*entry);
  }
  pool_.Delete(*entry);
}

bool Backlog::OnControl(const Control& control) {
  if (control.type == FrameType::kPermit) {
    permit_ = true;
  } else if (control.type == FrameType::kHandler) {
    SetHandled(static_cast<HandlerId>(control.id), control.detail != 0);
  } else {
    auto& query = pool_.New<Query>();
    query.filter.match = {control.id, control.value};
    query.number = control.detail;
    new_queries_.PushBack(query);
    ++open_queries_;
  }
  return open_queries_ + handlers_.size() <= kMaxQueries;
}

void Backlog::SetHandled(HandlerId id, bool handled) {
  if (!handled) return static_cast<void>(handlers_.erase(id));
  handlers_.insert(id);
  if (auto waiting = unhandled_.extract(id)) {
    while (BacklogEntry* entry = waiting.mapped().PopFront()) active_.emplace(entry->age, entry);
  }
}

void Backlog::Forget() {
  for (Query& query : new_queries_) Close(query);
  while (PostedEntry* query = standing_queries_.oldest()) Close(static_cast<Query&>(*query));
  handlers_.clear();
  permit_ = false;
}

void Backlog::Close(Query& query) {
  standing_queries_.Remove(query);
  --open_queries_;
  pool_.Delete(query);
}

void Backlog::Serve(Announce announce) {
  if (!IndexNewSends(announce)) return;
  AnswerNewQueries(announce);
  UsePermit(announce);
}

// Returns false if it had to stop for the lane.
bool Backlog::IndexNewSends(Announce announce) {
  while (BacklogEntry* entry = unindexed_.front()) {
    if (entry->send.header.active()) {
      active_.emplace(entry->age, unindexed_.PopFront());
    } else if (PostedEntry* match = standing_queries_.Find(entry->tag, entry->source)) {
      auto& query = static_cast<Query&>(*match);
      if (!announce(entry->send, query.number)) return false;
      Close(query);
    } else {
      tagged_.Add(*unindexed_.PopFront());
    }
  }
  return true;
}

void Backlog::AnswerNewQueries(Announce announce) {
  for (Query& query : new_queries_) {
    if (channel_.congested()) return;
    if (UnexpectedEntry* match = tagged_.Find(query.filter)) {
      if (!announce(static_cast<BacklogEntry*>(match)->send, query.number)) return;
      Close(query);
    } else {
      new_queries_.Remove(query);
      standing_queries_.Add(query);
      channel_.SendControl({.type = FrameType::kNoMatch, .detail = query.number});
    }
  }
}

void Backlog::UsePermit(Announce announce) {
  while (permit_ && !active_.empty()) {
    BacklogEntry& first = *active_.begin()->second;
    const auto handler = static_cast<HandlerId>(first.tag);
    if (handlers_.contains(handler)) {
      permit_ = !announce(first.send, 0);
      return;
    }
    active_.erase(active_.begin());
    unhandled_[handler].PushBack(first);
  }
}

}  // namespace towline::core
