// Each allocation of a conversation through libfabric fails in turn.

#include "exhaustion/shortage.h"
#include "provider/fabric_test.h"

namespace towline::test {
namespace {

// Two endpoints on one queue. It allocates nothing itself, and stops at the first call that fails.
class Conversation {
 public:
  explicit Conversation(fi_info& info) : info_(info) {}

  bool Run() { return Open() && Talk(); }

  // Whether each operation that was accepted completed once, or could be cancelled.
  bool Settle() {
    const auto end = std::chrono::steady_clock::now() + 2min;
    while (completed_ < accepted_ && std::chrono::steady_clock::now() < end) {
      for (const auto& endpoint : endpoints_) fi_cancel(&endpoint->fid, this);
      Poll();
    }
    return completed_ == accepted_;
  }

 private:
  template <typename T>
  static bool Make(Owned<T>& owner, auto open, auto... arguments) {
    T* object = nullptr;
    if (open(arguments..., &object, nullptr) != 0) return false;
    owner.reset(object);
    return true;
  }

  bool Open() {
    fi_av_attr table{.type = FI_AV_TABLE};
    fi_cq_attr queue{.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_UNSPEC};
    return Make(fabric_, fi_fabric, info_.fabric_attr) &&
           Make(domain_, fi_domain, fabric_.get(), &info_) &&
           Make(addresses_, fi_av_open, domain_.get(), &table) &&
           Make(queue_, fi_cq_open, domain_.get(), &queue) && Join(endpoints_[0]) &&
           Join(endpoints_[1]);
  }

  bool Join(Owned<fid_ep>& endpoint) {
    std::array<char, FI_NAME_MAX> name{};
    std::size_t size = name.size();
    std::array<char, 16> text{};
    std::size_t text_size = text.size();
    return Make(endpoint, fi_endpoint, domain_.get(), &info_) &&
           fi_ep_bind(endpoint.get(), &addresses_->fid, 0) == 0 &&
           fi_ep_bind(endpoint.get(), &queue_->fid, FI_TRANSMIT | FI_RECV) == 0 &&
           fi_enable(endpoint.get()) == 0 && fi_getname(&endpoint->fid, name.data(), &size) == 0 &&
           fi_av_straddr(addresses_.get(), name.data(), text.data(), &text_size) != nullptr &&
           fi_av_insert(addresses_.get(), name.data(), 1, nullptr, 0, nullptr) == 1;
  }

  bool Talk() {
    return Receive(1, 0) && Send(1, kRendezvousSize, 0) && Drain() &&
           Send(2, 100, FI_INJECT | FI_TRANSMIT_COMPLETE) && Drain() &&
           Receive(2, FI_PEEK | FI_CLAIM) && Receive(2, FI_CLAIM) && Receive(3, 0) &&
           fi_cancel(&endpoints_[1]->fid, this) == 0 && Drain() && Access() && FillOneBuffer();
  }

  bool Access() {
    fid_ep* from = endpoints_[0].get();
    return Make(region_, fi_mr_reg, domain_.get(), in_.data(), in_.size(),
                FI_REMOTE_READ | FI_REMOTE_WRITE, 0U, 1U, 0U) &&
           Accepted(fi_write(from, out_.data(), out_.size(), nullptr, 1, 0, 1, this)) && Drain() &&
           Accepted(fi_read(from, out_.data(), 100, nullptr, 1, 0, 1, this)) && Drain() &&
           Accepted(fi_fetch_atomic(from, out_.data(), 1, nullptr, &out_[8], nullptr, 1, 0, 1,
                                    FI_UINT64, FI_SUM, this)) &&
           Drain();
  }

  // The message fills it, and so one entry tells of both.
  bool FillOneBuffer() {
    const iovec piece{in_.data(), 100};
    const fi_msg message{&piece, nullptr, 1, FI_ADDR_UNSPEC, this, 0};
    return Accepted(fi_recvmsg(endpoints_[1].get(), &message, FI_MULTI_RECV)) &&
           Accepted(fi_send(endpoints_[0].get(), out_.data(), 100, nullptr, 1, this)) && Drain();
  }

  bool Send(std::uint64_t tag, std::size_t size, std::uint64_t flags) {
    const iovec piece{out_.data(), size};
    const fi_msg_tagged message{&piece, nullptr, 1, 1, tag, 0, this, 0};
    return Accepted(fi_tsendmsg(endpoints_[0].get(), &message, flags));
  }
  bool Receive(std::uint64_t tag, std::uint64_t flags) {
    const iovec piece{in_.data(), in_.size()};
    const fi_msg_tagged message{&piece, nullptr, 1, FI_ADDR_UNSPEC, tag, 0, this, 0};
    return Accepted(fi_trecvmsg(endpoints_[1].get(), &message, flags));
  }
  bool Accepted(ssize_t result) {
    if (result == 0) ++accepted_;
    return result == 0;
  }

  bool Drain() {
    const auto end = std::chrono::steady_clock::now() + 2min;
    while (completed_ < accepted_) {
      if (!Poll() || std::chrono::steady_clock::now() > end) return false;
    }
    return true;
  }
  // Returns false on a failure.
  bool Poll() {
    fi_cq_err_entry entry{};
    ssize_t result = fi_cq_read(queue_.get(), &entry, 1);
    if (result == -FI_EAVAIL) result = fi_cq_readerr(queue_.get(), &entry, 0);
    if (result != 1) return result == -FI_EAGAIN;
    ++completed_;
    return entry.err == 0 || entry.err == FI_ECANCELED;
  }

  fi_info& info_;
  Buffer out_ = Buffer(kRendezvousSize);
  Buffer in_ = Buffer(kRendezvousSize);
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
  Owned<fid_av> addresses_;
  Owned<fid_cq> queue_;
  Owned<fid_mr> region_;
  std::array<Owned<fid_ep>, 2> endpoints_;
  int accepted_ = 0;
  int completed_ = 0;
};

class ProviderOutOfMemory : public OnLoopback {
 protected:
  static void FailEachAllocation(bool lasts) {
    const FabricSetting quiet("TOWLINE_LOG", "off");
    const Info info = Offer(Hints(kAllCaps));
    ASSERT_NE(info, nullptr);
    for (std::size_t n = 1; !HasFailure(); ++n) {
      std::optional<Conversation> conversation(std::in_place, *info);
      shortage = {.first = n, .lasts = lasts};
      bool succeeded = false;
      bool settled = false;
      {
        const FailableAllocations scope;
        succeeded = conversation->Run();
        settled = conversation->Settle();
        conversation.reset();
      }
      EXPECT_TRUE(settled) << "with allocation " << n;
      if (shortage.seen >= n) continue;
      EXPECT_TRUE(succeeded);
      EXPECT_GT(n, 50) << "the provider does not use this program's operator new";
      break;
    }
  }
};

TOWLINE_RUN_ON(Named("tcp", "shm"), ProviderOutOfMemory);

TEST_P(ProviderOutOfMemory, Once) { FailEachAllocation(false); }
TEST_P(ProviderOutOfMemory, ForGood) { FailEachAllocation(true); }

}  // namespace
}  // namespace towline::test
