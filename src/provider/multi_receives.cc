#include "provider/multi_receives.h"

#include <algorithm>

#include "provider/tags.h"

namespace towline::provider {

void MultiReceives::Post(const Endpoint* from, Pieces<MutableBytes> pieces, const Ticket& ticket) {
  std::list<Buffer> fresh;
  Buffer& buffer =
      fresh.emplace_back(ticket, std::move(pieces), minimum_, *completions_.QueueFor(FI_RECV));
  if (from != nullptr) buffer.source = from->id();
  decltype(index_) in_index{{ticket.context, fresh.begin()}};
  const auto [entry, added] = sources_.try_emplace(buffer.source);
  buffer.in_index = index_.insert(in_index.extract(in_index.begin()));
  posted_.splice(posted_.end(), fresh);
  Source& source = entry->second;
  ++source.buffers;
  if (!added) return;
  if (from != nullptr) source.endpoint = from->Share();
  Watch(source);
}

void MultiReceives::Watch(Source& source) {
  source.claim = On(source, [&](auto& from) { return from.Claim(kAnyUntagged, source.claimed); });
  source.claim.OnComplete([this](const Completion& done) { DealOut(!done.ok()); });
}

void MultiReceives::Unwatch(Source& source) {
  source.claim.OnComplete({});
  source.claim.Cancel();
  source.claimed.PutBack();
}

void MultiReceives::DealOut(bool after_failure) try {
  for (auto& [id, source] : sources_) Unwatch(source);
  for (auto next = posted_.begin(); next != posted_.end();) {
    const auto buffer = next++;
    const bool takes_any = buffer->source == EndpointId::kNone;
    // If that one is left waiting, so are all behind it, unless their peer has failed.
    if (Fill(buffer) && takes_any && !after_failure) break;
  }
  std::erase_if(sources_, [](const auto& entry) { return entry.second.buffers == 0; });
  for (auto& [id, source] : sources_) Watch(source);
} catch (const std::bad_alloc&) {
  const Status cause = FailForLackOfMemory(worker_);
  while (!posted_.empty()) Retire(posted_.begin(), cause);
  sources_.clear();
}

bool MultiReceives::Fill(Handle buffer) {
  Source& source = sources_.at(buffer->source);
  while (true) {
    const Result<Envelope> next = On(source, [](auto& from) { return from.Probe(kAnyUntagged); });
    if (next.status().code() == Code::kNoMessage) return true;
    const std::size_t left = buffer->pieces.size - buffer->used;
    // A message that does not fit what is left may fit the next buffer.
    if (!next.ok() || (buffer->used != 0 && next->length > left)) {
      Retire(buffer, next.status());
      return false;
    }
    const std::size_t length = std::min<std::size_t>(next->length, left);
    Take(buffer, source, length);
    if (!buffer->takes_many() || left - length < std::max<std::size_t>(buffer->minimum, 1)) {
      Retire(buffer, Status());
      return false;
    }
  }
}

void MultiReceives::Take(Handle buffer, Source& source, std::size_t length) {
  completions_.Prepare(FI_RECV);
  Ticket ticket = buffer->ticket;
  ticket.flags &= ~FI_MULTI_RECV;
  const auto receive = [&](const auto& into) {
    return On(source, [&](auto& from) {
      return from.Receive(kAnyUntagged, into, {.memory = buffer->pieces.memory});
    });
  };
  Request request;
  if (buffer->takes_many()) {
    const MutableBytes part = buffer->pieces.list[0].subspan(buffer->used, length);
    ticket.buffer = part.data();
    ticket.length = length;
    request = receive(part);
  } else {
    request = buffer->pieces.Use(receive);
  }
  buffer->used += length;
  ++buffer->receives_pending;
  const auto operation = completions_.Add(std::move(request), ticket);
  operation->request.OnComplete(
      [this, buffer, operation](const Completion& done) { OnReceived(buffer, operation, done); });
}

void MultiReceives::OnReceived(Handle buffer, Operations::Handle operation,
                               const Completion& done) {
  const bool last = --buffer->receives_pending == 0 && buffer->end;
  if (!last || !buffer->end->ok()) {
    completions_.Finish(operation, done);
    if (last) Release(buffer);
    return;
  }
  if (buffer->takes_many()) operation->ticket.flags |= FI_MULTI_RECV | FI_COMPLETION;
  completions_.Finish(operation, done);
  retired_.erase(buffer);
}

void MultiReceives::Retire(Handle buffer, Status cause) {
  --sources_.at(buffer->source).buffers;
  index_.erase(buffer->in_index);
  buffer->end = std::move(cause);
  retired_.splice(retired_.end(), posted_, buffer);
  if (buffer->receives_pending == 0) Release(buffer);
}

// By an entry of its own, since no message's is left to say so.
void MultiReceives::Release(Handle buffer) {
  Ticket ticket = buffer->ticket;
  if (buffer->end->ok()) ticket.flags = FI_MULTI_RECV | FI_COMPLETION;
  completions_.Report(ticket, {*buffer->end});
  retired_.erase(buffer);
}

bool MultiReceives::TryCancel(void* context) {
  const auto found = index_.lower_bound(context);
  if (context == nullptr || found == index_.end() || found->first != context) return false;
  const Handle buffer = found->second;
  const auto entry = sources_.find(buffer->source);
  Retire(buffer, Status(Code::kCancelled));
  if (entry->second.buffers == 0) {
    Unwatch(entry->second);
    sources_.erase(entry);
  }
  return true;
}

void MultiReceives::Abandon() {
  for (auto& [id, source] : sources_) Unwatch(source);
  sources_.clear();
}

}  // namespace towline::provider
