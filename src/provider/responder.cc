#include "provider/responder.h"

#include <algorithm>
#include <cstring>

#include "provider/atomics.h"

namespace towline::provider {
namespace {

// What a region must allow.
std::uint64_t RightsFor(const AccessHeader& header) {
  if (!header.replies_with_data()) return FI_REMOTE_WRITE;
  const bool only_reads = header.kind == AccessKind::kRead || header.op == FI_ATOMIC_READ;
  return only_reads ? FI_REMOTE_READ : FI_REMOTE_READ | FI_REMOTE_WRITE;
}

absl::InlinedVector<Bytes, 4> ForReading(std::span<const MutableBytes> pieces) {
  return {pieces.begin(), pieces.end()};
}

}  // namespace

bool Responder::Job::Parse() {
  envelope = message.envelope();
  Bytes rest = message.header();
  const auto take = [&rest](auto& value) {
    if (rest.size() < sizeof value) return false;
    std::memcpy(&value, rest.data(), sizeof value);
    rest = rest.subspan(sizeof value);
    return true;
  };
  if (!take(header) || header.kind > AccessKind::kCompare || header.range_count > kIovLimit ||
      header.reply_tag < kFirstReplyTag) {
    return false;
  }
  fi_atomic_attr element{.count = kMaxMessageSize, .size = 1};
  if (header.is_atomic() && QueryAtomic(fi_datatype(header.datatype), fi_op(header.op), &element,
                                        header.atomic_flags()) != 0) {
    return false;
  }
  ranges.resize(header.range_count);
  for (fi_rma_iov& range : ranges) {
    if (!take(range) || range.len % element.size != 0) return false;
    if (range.len > (element.count * element.size) - length) return false;
    length += range.len;
  }
  operands = rest;
  if (header.kind == AccessKind::kWrite) return SegmentsFitRanges();
  if (header.kind == AccessKind::kRead || header.op == FI_ATOMIC_READ) return operands.empty();
  return operands.size() == (header.kind == AccessKind::kCompare ? 2 * length : length);
}

bool Responder::Job::SegmentsFitRanges() const {
  auto range = ranges.begin();  // NOLINT(*-qualified-auto)
  std::size_t left = 0;
  for (const std::uint64_t size : message.segment_sizes()) {
    if (left == 0 && range != ranges.end()) left = (range++)->len;
    if (size == 0 || size > left) return false;
    left -= size;
  }
  return left == 0 && range == ranges.end();
}

Responder::Responder(Domain& domain, Worker& worker, Completions& completions, Staging& staging,
                     std::uint64_t capabilities)
    : domain_(domain),
      worker_(worker),
      completions_(completions),
      staging_(staging),
      capabilities_(capabilities) {
  worker.OnActiveMessage(kAccessHandler,
                         [this](Message message) { OnRequest(std::move(message)); });
}

void Responder::OnRequest(Message message) try {
  std::list<Job> fresh(1);
  const auto job = fresh.begin();
  job->message = std::move(message);
  if (!job->Parse()) {
    Tell({Code::kProtocol, "a peer sent a malformed read, write or atomic"});
    Result<Endpoint> peer = worker_.FindEndpoint(job->envelope.source);
    return peer->Abort();
  }
  if ((job->header.flags & AccessHeader::kInOrder) != 0) {
    std::list<Job>& waiting = lines_[job->envelope.source].waiting;
    waiting.splice(waiting.end(), fresh);
    return Advance(job->envelope.source);
  }
  running_.splice(running_.end(), fresh);
  Start(job);
} catch (const std::bad_alloc&) {
  std::ignore = FailForLackOfMemory(worker_);
}

void Responder::Advance(EndpointId peer) {
  Line& line = lines_.at(peer);
  while (!line.waiting.empty()) {
    const auto job = line.waiting.begin();
    const bool reads = job->header.kind == AccessKind::kRead;
    if (line.running != 0 && !(line.reading && reads)) return;
    // An atomic has taken effect when it has started, so it holds nothing up.
    const bool holds = job->holds_line = !job->header.is_atomic();
    running_.splice(running_.end(), line.waiting, job);
    if (Start(job) && holds) {
      ++line.running;
      line.reading = reads;
    }
  }
  if (line.running == 0) lines_.erase(peer);
}

bool Responder::Start(Handle job) {
  if (const Verdict verdict = Locate(*job); verdict != Verdict::kDone) {
    Reply(*job, verdict);
  } else if (job->header.kind == AccessKind::kWrite) {
    job->transfer = ReceiveData(*job);
  } else if (job->header.kind == AccessKind::kRead) {
    job->transfer = Reply(*job, ForReading(job->target.list), {.memory = job->target.memory});
  } else if (const Status status = Execute(*job); !status.ok()) {
    Conclude(*job, status);
  } else {
    ReportDone(*job);
    job->regions.clear();
    job->transfer = Reply(*job, std::array{Bytes(job->fetched)}, {.memory = MemoryKind::kHost});
  }
  if (job->transfer && !job->transfer.done()) {
    job->transfer.OnComplete([this, job](const Completion& done) { OnTransferred(job, done); });
    return true;
  }
  if (job->transfer && !job->header.is_atomic()) Conclude(*job, job->transfer.Wait().status);
  running_.erase(job);
  return false;
}

Verdict Responder::Locate(Job& job) {
  const std::uint64_t rights = RightsFor(job.header);
  if ((capabilities_ & rights) != rights) return Verdict::kNotAllowed;
  for (const fi_rma_iov& range : job.ranges) {
    const auto found = domain_.regions().find(range.key);
    if (found == domain_.regions().end()) return Verdict::kNoSuchKey;
    MemoryRegion& region = *found->second;
    const std::optional<MutableBytes> bytes = region.Locate(range, rights);
    if (!bytes) return Verdict::kNotAllowed;
    job.regions.push_back(&region);
    job.target.Add(*bytes);
    if (region.on_device()) job.target.memory = MemoryKind::kDetect;
  }
  return Verdict::kDone;
}

Request Responder::ReceiveData(Job& job) {
  const ReceiveOptions options{.memory = job.target.memory};
  if (job.target.list.size() == 1) return job.message.Receive(job.target.list[0], options);
  std::vector<MutableBytes> buffers;
  auto range = job.target.list.begin();  // NOLINT(*-qualified-auto)
  MutableBytes left;
  for (const std::uint64_t size : job.message.segment_sizes()) {
    if (left.empty()) left = *range++;
    buffers.push_back(left.first(size));
    left = left.subspan(size);
  }
  return job.message.Receive(buffers, options);
}

Status Responder::Execute(Job& job) {
  const AccessHeader& header = job.header;
  if (header.replies_with_data()) job.fetched.resize(job.length);
  AtomicArguments arguments{
      .operands = job.operands.empty() ? nullptr : job.operands.data(),
      .compares = job.operands.size() > job.length ? &job.operands[job.length] : nullptr,
      .results = job.fetched.empty() ? nullptr : job.fetched.data()};
  const auto apply = [&](MutableBytes target) {
    ApplyAtomic(fi_datatype(header.datatype), fi_op(header.op), target, arguments);
  };
  for (const MutableBytes target : job.target.list) {
    if (job.target.memory == MemoryKind::kHost) {
      apply(target);
      continue;
    }
    // We are in a callback, where a wait runs no other, so no atomic comes between these copies.
    std::vector<std::byte> copy(target.size());
    Status status = staging_.Copy(copy, std::array{Bytes(target)});
    if (status.ok()) apply(copy);
    if (status.ok() && header.op != FI_ATOMIC_READ) {
      status = staging_.Copy(target, std::array{Bytes(copy)});
    }
    if (!status.ok()) return status;
  }
  return {};
}

void Responder::OnTransferred(Handle job, const Completion& done) try {
  const EndpointId peer = job->envelope.source;
  const bool held_line = job->holds_line;
  if (!job->header.is_atomic()) Conclude(*job, done.status);
  running_.erase(job);
  if (const auto line = lines_.find(peer); held_line && line != lines_.end()) {
    --line->second.running;
    Advance(peer);
  }
} catch (const std::bad_alloc&) {
  std::ignore = FailForLackOfMemory(worker_);
}

// The data of a read is itself the reply.
void Responder::Conclude(Job& job, const Status& status) {
  if (status.ok()) {
    ReportDone(job);
    if (!job.header.replies_with_data()) Reply(job, Verdict::kDone);
  } else if (!job.withdrawn) {
    Reply(job, job.revoked ? Verdict::kRevoked : Verdict::kFailed);
  }
}

void Responder::ReportDone(const Job& job) {
  const AccessHeader& header = job.header;
  if ((RightsFor(header) & FI_REMOTE_WRITE) != 0) {
    // Once for each region, however many of the ranges it has.
    for (const auto* region = job.regions.begin(); region != job.regions.end(); ++region) {
      if (std::find(job.regions.begin(), region, *region) != region) continue;
      std::size_t bytes = 0;
      for (std::size_t i = 0; i < job.regions.size(); ++i) {
        if (job.regions[i] == *region) bytes += job.ranges[i].len;
      }
      (*region)->OnWritten(bytes);
    }
  }
  completions_.ReportRemote(
      (header.is_atomic() ? FI_ATOMIC : FI_RMA) |
          (header.replies_with_data() ? FI_REMOTE_READ : FI_REMOTE_WRITE) |
          ((header.flags & AccessHeader::kHasData) != 0 ? FI_REMOTE_CQ_DATA : 0),
      job.length, job.envelope);
}

Request Responder::Reply(const Job& job, std::span<const Bytes> data, const SendOptions& options) {
  Result<Endpoint> peer = worker_.FindEndpoint(job.envelope.source);
  const Tag tag = job.header.reply_tag;
  return data.size() == 1 ? peer->Send(tag, data[0], options) : peer->Send(tag, data, options);
}

void Responder::Reply(const Job& job, Verdict verdict) {
  Detach(Reply(job, std::array{Bytes()},
               {.immediate = static_cast<std::uint32_t>(verdict), .memory = MemoryKind::kHost}));
}

void Responder::OnRevoked(const MemoryRegion& region) {
  for (Job& job : running_) {
    if (std::ranges::find(job.regions, &region) == job.regions.end()) continue;
    job.regions.clear();
    job.revoked = true;
    if (job.transfer.done() || job.transfer.TryCancel()) continue;
    job.withdrawn = job.header.kind == AccessKind::kRead;
    job.transfer.Cancel();
  }
}

void Responder::Abandon() {
  worker_.OnActiveMessage(kAccessHandler, [](Message message) { message.Decline(); });
  lines_.clear();
  for (Job& job : running_) {
    if (job.regions.empty()) continue;  // The reply to an atomic has its own bytes, and may leave.
    job.regions.clear();
    job.transfer.Cancel();
  }
}

}  // namespace towline::provider
