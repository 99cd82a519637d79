#include "transport/ib_rc/read_server.h"

#include <algorithm>

#include "transport/ib_rc/rc_lane.h"

namespace towline::rc {

ReadServer::ReadServer(RcTransport& transport, RcLane& lane, Attachment attachment)
    : transport_(transport),
      lane_(lane),
      attachment_(std::move(attachment)),
      first_id_(kIdBit | (transport.last_rdma_work() + 1)) {
  transport_.last_rdma_work() += kMaxServedReads;
  for (Exchange& exchange : exchanges_) exchange.server = this;
  transport_.Map(attachment_.pair.number(), &lane_);
}

bool ReadServer::is_answering() const {
  return attachment_.pair.is_open() &&
         std::ranges::count(exchanges_, Exchange::Stage::kAnswering, &Exchange::stage) != 0;
}

// These entries are held while the lane idles, so they must never be the last ones.
void ReadServer::Replenish() {
  for (Exchange& exchange : exchanges_) {
    if (exchange.stage != Exchange::Stage::kIdle) continue;
    if (!attachment_.pair.is_open() || (entries_ != 0 && transport_.entries_are_scarce())) return;
    if (!transport_.HasEntryFor(kQueueDepth - 1)) {
      if (entries_ == 0) transport_.AwaitBuffers(lane_);
      return;
    }
    transport_.ReserveEntries(1);
    ++entries_;
    exchange.stage = Exchange::Stage::kReceiving;
    const std::size_t index = IndexOf(exchange);
    const ibv_sge buffer = attachment_.requests.Describe(attachment_.requests[index]);
    if (PostReceive(attachment_.pair.qp(), IdOf(index), buffer) != 0) Stop();
  }
}

void ReadServer::OnCompletion(const ibv_wc& completion) {
  const std::uint64_t index = completion.wr_id - first_id_;
  if (index >= exchanges_.size() || !attachment_.pair.is_open()) return;
  // Most likely the peer has replaced its end. If the link has failed, the lane will learn of it.
  if (completion.status != IBV_WC_SUCCESS) return Stop();
  lane_.NoteAnswer();
  Exchange& exchange = exchanges_[index];
  if (exchange.stage == Exchange::Stage::kReceiving) return Answer(exchange, completion.byte_len);
  exchange.ForgetSource();
  exchange.stage = Exchange::Stage::kIdle;
  --entries_;
  transport_.ReturnEntries(1);
  Replenish();
}

void ReadServer::Answer(Exchange& exchange, std::size_t request_size) {
  const std::size_t index = IndexOf(exchange);
  const ReadRequest request = ReadRequest::Decode(attachment_.requests[index].data());
  const ServedWindows::Source source =
      request_size == ReadRequest::kBytes
          ? transport_.served_windows().Resolve(request, exchange, *this)
          : ServedWindows::Source();
  exchange.stage = Exchange::Stage::kAnswering;
  exchange.source = source.bytes;
  lane_.NoteOutput();
  if (PostSend(attachment_.pair.qp(), IdOf(index), source.description) != 0) Stop();
}

// Afterwards the device has done with that answer's memory (G2).
void ReadServer::Finish(Exchange& exchange) {
  const auto is_its_own = [id = IdOf(IndexOf(exchange))](const ibv_wc& completion) {
    return completion.wr_id == id;
  };
  exchange.ForgetSource();
  // Destructors come here. A halt stops the device too.
  transport_.adapter().Attempt([&] {
    if (!transport_.queues().cq.Await(0, is_its_own)) Stop();
  });
}

void ReadServer::Release(Bytes memory) {
  for (Exchange& exchange : exchanges_) {
    if (Overlap(exchange.source, memory)) Finish(exchange);
  }
}

void ReadServer::Stop() {
  Destroy();
  lane_.OnServerStopped(attachment_.serial);
}

// Once the queue pair is destroyed, the device touches none of its work's memory.
void ReadServer::Destroy() {
  if (!attachment_.pair.is_open()) return;
  transport_.Map(attachment_.pair.number(), nullptr);
  attachment_.pair = {};
  for (Exchange& exchange : exchanges_) exchange.ForgetSource();
  // Some devices leave its completions in the queue, where they would outlast their entries.
  if (transport_.adapter().halted()) return;
  transport_.queues().cq.PollAll();
  transport_.ReturnEntries(std::exchange(entries_, 0));
}

}  // namespace towline::rc
