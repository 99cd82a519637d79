#include "transport/ib_dc/rc/attacher.h"
#include "transport/ib_dc/rc/targets.h"

namespace towline::dc {
namespace {

class RcBackEnd final : public BackEnd {
 public:
  explicit RcBackEnd(DcTransport& transport)
      : thread_(transport.connector().thread()), attacher_(transport), targets_(transport) {}

  Status Open() {
    const Status status = attacher_.Open();
    if (status.ok()) max_inline_ = attacher_.pair(0).max_inline();
    return status.ok() ? targets_.Open() : status;
  }

 private:
  void FillTerms(ib::Terms& terms) const override { terms.back_end = DcBackEnd::kRc; }
  std::uint32_t max_inline() const override { return max_inline_; }
  bool shares_target() const override { return false; }
  void Attach(ib::ConnectionId id, const ib::Peer& peer, Duration grace) override {
    thread_.Command([=, this] { attacher_.Attach(id, peer, grace); });
  }
  void Detach(ib::ConnectionId id) override {
    thread_.Command([=, this] { attacher_.Detach(id); });
  }
  void ShutOut(ib::ConnectionId id) override { targets_.ShutOut(id); }
  void ShutOutAll() override { targets_.ShutOutAll(); }
  int Post(std::size_t initiator, ib::WorkChain& chain, const ib::Peer&, std::uint32_t) override {
    return chain.Post(attacher_.pair(initiator).qp());
  }
  void Reset(std::size_t initiator) override {
    ib::ModifyQueuePair(attacher_.pair(initiator).qp(), {}, {{IBV_QPS_RESET}});
  }

  ib::SetupChannel::Answer OnRequest(ib::Connection& connection, ib::RequestType type,
                                     const ib::SetupChannel::Request& request) override {
    if (type == ib::RequestType::kAttach) return targets_.OnAttach(connection, request);
    const auto serial = core::WireReader(request.body).Get<std::uint64_t>();
    if (type == ib::RequestType::kDetach) targets_.OnDetach(connection.id, serial);
    if (type == ib::RequestType::kRecall && !attacher_.OnRecall(connection.id, serial)) {
      return ib::SetupChannel::Unknown();
    }
    return ib::SetupChannel::Body();
  }
  void OnForget(ib::ConnectionId id) override { targets_.OnForget(id); }
  core::Instant OnStep() override {
    const core::Instant due = attacher_.Step();
    return std::min(due, targets_.Step());
  }

  ib::ControlThread& thread_;
  std::uint32_t max_inline_ = 0;
  Attacher attacher_;
  Targets targets_;
};

}  // namespace

Result<std::unique_ptr<BackEnd>> OpenRcPools(DcTransport& transport) {
  auto back_end = std::make_unique<RcBackEnd>(transport);
  if (Status status = back_end->Open(); !status.ok()) return status;
  return std::unique_ptr<BackEnd>(std::move(back_end));
}

}  // namespace towline::dc
