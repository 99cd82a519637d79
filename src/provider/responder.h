#pragma once

#include <list>
#include <unordered_map>
#include <vector>

#include "provider/access_format.h"
#include "provider/completions.h"
#include "provider/staging.h"

namespace towline::provider {

// Executes the reads, writes and atomics of an endpoint's peers on its domain's regions.
class Responder {
 public:
  Responder(Domain& domain, Worker& worker, Completions& completions, Staging& staging,
            std::uint64_t capabilities);

  // Ends the transfers that use it.
  void OnRevoked(const MemoryRegion& region);
  // Ends all of them, and takes no more.
  void Abandon();

 private:
  struct Job {
    // Returns false if the message is malformed.
    bool Parse();
    bool SegmentsFitRanges() const;

    Message message;
    Envelope envelope;
    AccessHeader header;
    absl::InlinedVector<fi_rma_iov, 1> ranges;
    std::size_t length = 0;
    Bytes operands;                                 // And then the compares.
    absl::InlinedVector<MemoryRegion*, 1> regions;  // Of each range.
    Pieces<MutableBytes> target;
    std::vector<std::byte> fetched;
    Request transfer;
    bool holds_line = false;
    bool revoked = false;
    bool withdrawn = false;  // The peer has learnt of the revocation from the transfer itself.
  };
  using Handle = std::list<Job>::iterator;

  // One peer's jobs that must keep their order. Only reads run side by side.
  struct Line {
    std::list<Job> waiting;
    std::size_t running = 0;
    bool reading = false;
  };

  void OnRequest(Message message);
  void Advance(EndpointId peer);
  // Returns whether it is still running, and so will call OnTransferred.
  bool Start(Handle job);
  Verdict Locate(Job& job);
  static Request ReceiveData(Job& job);
  Status Execute(Job& job);
  void OnTransferred(Handle job, const Completion& done);
  void Conclude(Job& job, const Status& status);
  void ReportDone(const Job& job);
  Request Reply(const Job& job, std::span<const Bytes> data, const SendOptions& options);
  void Reply(const Job& job, Verdict verdict);

  Domain& domain_;
  Worker& worker_;
  Completions& completions_;
  Staging& staging_;
  const std::uint64_t capabilities_;
  std::list<Job> running_;
  std::unordered_map<EndpointId, Line> lines_;
};

}  // namespace towline::provider
