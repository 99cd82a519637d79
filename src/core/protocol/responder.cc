#include "core/protocol/responder.h"

namespace towline::core {
namespace {

AccessResult CheckRequest(const RegionCore* region, const Work& work) {
  if (region == nullptr) return AccessResult::kNoRegion;
  if (work.kind == Work::Kind::kFetchKey) return AccessResult::kDone;
  if (work.by_reference && region->gpu() == nullptr) return AccessResult::kNoReference;
  // Ours would not be atomic with the NIC's, and cannot touch a GPU's memory.
  if (work.kind == Work::Kind::kAtomic &&
      (region->key().atomics_by != AtomicsBy::kCpu || region->gpu() != nullptr)) {
    return AccessResult::kForbidden;
  }
  return CheckAccess(region->key(), work);
}

}  // namespace

Scatter Responder::OnRequest(const Work& work) {
  if (unanswered_ == kMaxOpenRequests) {
    channel_.Violation("too many requests at once");
    return {};
  }
  ++unanswered_;
  context_.regions.users.PushBack(*this);
  auto& response = context_.pool.New<Response>(*this);
  incoming_ = &response;
  const RegionCore* region = context_.regions.Find(work.region);
  response.result = CheckRequest(region, work);
  if (response.result != AccessResult::kDone) return {};
  if (work.kind == Work::Kind::kFetchKey) {
    AnswerWithKey(*region, work.operand, response);
    return {};
  }

  const MutableBytes place = region->bytes().subspan(work.offset, work.size);
  if (work.kind == Work::Kind::kAtomic) {
    response.fetched = ExecuteAtomic(work, place.data());
    return {};
  }
  response.region = region;
  const bool is_put = work.kind == Work::Kind::kPut;
  owes_ack_ |= is_put && place.size() > channel_.session().lane().max_inline_payload();
  if (region->gpu() != nullptr) return BeginOnGpu(work, response);
  if (is_put) return Scatter(place);
  response.data = place.data();
  response.size = static_cast<std::uint32_t>(place.size());
  return {};
}

Scatter Responder::BeginOnGpu(const Work& work, Response& response) {
  if (gpu_ == nullptr)
    gpu_ = std::make_unique<GpuResponder>(*context_.copy_engine, channel_, *this);
  response.on_gpu = std::make_unique<GpuResponder::Request>(*gpu_, work, *response.region);
  return response.on_gpu->destination();
}

// Of one that is on a GPU. Returns false if there is none yet.
bool Responder::TakeOutcome(Response& response) {
  const std::optional outcome = response.on_gpu->outcome();
  if (!outcome) return false;
  response.result = outcome->result;
  response.data = outcome->payload.data();
  response.size = static_cast<std::uint32_t>(outcome->payload.size());
  return true;
}

void Responder::AnswerWithKey(const RegionCore& region, std::uint64_t port, Response& response) {
  std::optional<std::uint32_t> key;
  for (const Path& path : channel_.session().paths()) {
    if (key || !path.has_device() || path.lane->link().id != port) continue;
    key = region.KeyOn(*path.lane->device().registrar);
  }
  response.fetched = key.value_or(0);
  if (!key) response.result = AccessResult::kForbidden;
}

void Responder::OnRequestEnd() {
  if (incoming_->on_gpu != nullptr) incoming_->on_gpu->OnArrived();
  Response& response = *std::exchange(incoming_, nullptr);
  if (response.size == 0 && response.on_gpu == nullptr) response.region = nullptr;
  Response* const last = unsent_.back();
  if (last == nullptr || !last->says_only_done() || !response.says_only_done()) {
    return unsent_.PushBack(response);
  }
  ++last->further;
  context_.pool.Delete(response);
}

void Responder::Pump() {
  if (std::exchange(owes_ack_, false)) channel_.session().AcknowledgeIfOwed();
  while (Response* response = unsent_.front()) {
    if (gpu_ != nullptr) gpu_->Pump();
    if (response->on_gpu != nullptr && !TakeOutcome(*response)) return;
    const Control header{.type = FrameType::kAccessResponse,
                         .detail = static_cast<std::uint32_t>(response->result),
                         .id = response->further,
                         .value = response->fetched};
    const Lane::SendResult result =
        channel_.SendData(header, Gather(Bytes(response->data, response->size)), *response,
                          Borrow::kUntilAcknowledged);
    if (result == Lane::SendResult::kBusy) return;
    unanswered_ -= 1U + response->further;
    if (result == Lane::SendResult::kDone) {
      Retire(*response);
    } else {
      in_lane_.PushBack(*response);
    }
  }
}

void Responder::OnRevoked(const RegionCore& region) {
  if (incoming_ != nullptr && incoming_->region == &region) {
    channel_.session().Redirect({});
    incoming_->result = AccessResult::kCutShort;
    incoming_->region = nullptr;
    incoming_->on_gpu.reset();
  }
  for (Response& response : unsent_) {
    if (response.region != &region) continue;
    const bool was_landing = response.on_gpu != nullptr && response.on_gpu->is_put();
    response.on_gpu.reset();
    response.result = was_landing ? AccessResult::kCutShort : AccessResult::kNoRegion;
    response.region = nullptr;
    response.size = 0;
  }
  for (Response& response : in_lane_) {
    if (response.region != &region) continue;
    channel_.session().Reclaim(response);
    Retire(response);
  }
  if (gpu_ != nullptr) gpu_->OnRevoked(region);
  UnlinkIfIdle();
}

void Responder::Retire(Response& response) {
  context_.pool.Delete(response);
  UnlinkIfIdle();
}

void Responder::UnlinkIfIdle() {
  if (gpu_ != nullptr && gpu_->has_references_out()) return;
  if (incoming_ == nullptr && unsent_.empty() && in_lane_.empty()) Unlink();
}

void Responder::Clear() {
  if (incoming_ != nullptr) unsent_.PushBack(*std::exchange(incoming_, nullptr));
  unsent_.Prepend(in_lane_);
  while (Response* response = unsent_.front()) Retire(*response);
  gpu_.reset();
  Unlink();
}

}  // namespace towline::core
