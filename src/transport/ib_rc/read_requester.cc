#include "transport/ib_rc/read_requester.h"

#include <algorithm>

namespace towline::rc {

int ReadRequester::Post(ibv_qp& qp, const ibv_send_wr& read) {
  const std::size_t index = posted_++ % kMaxServedReads;
  reads_[index] = {.id = read.wr_id, .size = read.sg_list->length};
  ReadRequest{read.wr.rdma.remote_addr, read.wr.rdma.rkey, read.sg_list->length}.EncodeTo(
      requests_[index].data());
  if (const int error = PostReceive(qp, read.wr_id, *read.sg_list)) return error;
  return PostSend(qp, read.wr_id | kIdBit, requests_.Describe(requests_[index]));
}

std::optional<ibv_wc> ReadRequester::OnCompletion(ibv_wc completion) {
  const std::uint64_t oldest = std::min(asked_, answered_);
  const Read& read = reads_[oldest % kMaxServedReads];
  if (completion.status == IBV_WC_SUCCESS) {
    if ((completion.wr_id & kIdBit) != 0) {
      ++asked_;
    } else {
      Read& answered = reads_[answered_++ % kMaxServedReads];
      answered.refused = completion.byte_len != answered.size;
    }
    if (std::min(asked_, answered_) == oldest) return std::nullopt;
    if (read.refused) completion.status = IBV_WC_REM_ACCESS_ERR;
  } else if (completion.status == IBV_WC_WR_FLUSH_ERR) {
    // A receive may be flushed ahead of the request whose silence has caused that.
    completion.status = IBV_WC_RETRY_EXC_ERR;
  }
  completion.wr_id = read.id;
  return completion;
}

}  // namespace towline::rc
