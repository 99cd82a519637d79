// The sending and the receiving half of a test of messages.
#pragma once

#include <deque>

#include "cli/perf_slots.h"

namespace towline::cli {

inline constexpr Tag kDataTag = 2;
inline constexpr HandlerId kDataHandler = 1;

// Over shared memory, looking at the plan for each message would be a good part of what is
// measured. So the usual plan has its own instance of each box: kPlain.
inline bool IsPlain(const Plan& plan) { return !plan.verify && !plan.cold && !plan.poll; }

// A window of operations. Methods that return false have set failure().
template <bool kPlain>
class Box {
 public:
  const Status& failure() const { return failure_; }

 protected:
  Box(Worker& worker, Endpoint& peer, const Plan& plan)
      : worker_(worker), peer_(peer), plan_(plan), slots_(plan) {}

  bool tagged() const { return tagged_; }
  bool verifies() const { return !kPlain && plan_.verify; }
  bool polls() const { return !kPlain && plan_.poll; }
  MutableBytes TakeBuffer(std::size_t slot) {
    return kPlain ? slots_.memory() : slots_.TakeBuffer(slot);
  }
  Completion Await(Request& request) {
    while (polls() && !request.done()) worker_.Progress();
    return request.Wait();
  }
  [[gnu::cold]] bool Fail(const Status& status) {
    failure_ = status;
    return false;
  }

  Worker& worker_;
  Endpoint& peer_;
  const Plan& plan_;
  Slots slots_;

 private:
  const bool tagged_ = plan_.op == Op::kTag;
  Status failure_;
};

template <bool kPlain>
class Outbox : public Box<kPlain> {
 public:
  Outbox(Worker& worker, Endpoint& peer, const Plan& plan) : Box<kPlain>(worker, peer, plan) {}

  // Then waits until the window has room for the next.
  bool Send() {
    Request& request = this->slots_.request(next_);
    const MutableBytes buffer = this->TakeBuffer(next_);
    if (this->verifies()) FillWithPattern(buffer, sent_++, this->plan_.memory);
    const Bytes data = buffer;
    request = this->tagged() ? this->peer_.Send(kDataTag, data)
                             : this->peer_.SendActiveMessage(kDataHandler, {}, {&data, 1});
    next_ = this->slots_.After(next_);
    return Reap(this->slots_.request(next_));
  }

  bool Drain() {
    for (std::size_t slot = 0; slot < this->slots_.window(); ++slot) {
      if (!Reap(this->slots_.request(slot))) return false;
    }
    return true;
  }

 private:
  bool Reap(Request& request) {
    if (!request) return true;
    const Completion done = this->Await(request);
    return done.ok() || this->Fail(done.status);
  }

  std::size_t next_ = 0;
  std::uint64_t sent_ = 0;
};

template <bool kPlain>
class Inbox : public Box<kPlain> {
 public:
  Inbox(Worker& worker, Endpoint& peer, const Plan& plan) : Box<kPlain>(worker, peer, plan) {
    worker.OnActiveMessage(kDataHandler, [this, source = peer.id()](Message message) {
      if (message.envelope().source != source) return;
      if (vacant_ == 0 || !announced_.empty()) return announced_.push_back(std::move(message));
      Occupy(message.Receive(this->TakeBuffer(next_)));
    });
    Post();  // In a duplex test both sides wait for their sends first.
  }
  ~Inbox() { this->worker_.OnActiveMessage(kDataHandler, {}); }

  // Keeps a window of receives posted, and waits for the oldest.
  bool Receive() {
    Post();
    while (!this->tagged() && vacant_ == this->slots_.window()) {
      if (const Status status = this->peer_.status(); !status.ok()) return this->Fail(status);
      this->polls() ? this->worker_.Progress() : this->worker_.Wait();
    }
    const Completion done = this->Await(this->slots_.request(oldest_));
    if (!done.ok()) return this->Fail(done.status);
    if (done.envelope.length != this->plan_.size ||
        (this->verifies() &&
         !HasPattern(this->slots_.buffer(oldest_), received_++, this->plan_.memory))) {
      ++damaged_;
    }
    oldest_ = this->slots_.After(oldest_);
    ++vacant_;
    return true;
  }

  std::uint64_t damaged() const { return damaged_; }

 private:
  [[gnu::always_inline]] void Post() {
    while (vacant_ != 0 && this->tagged()) {
      Occupy(this->peer_.Receive(kDataTag, this->TakeBuffer(next_)));
    }
    for (; !this->tagged() && vacant_ != 0 && !announced_.empty(); announced_.pop_front()) {
      Occupy(announced_.front().Receive(this->TakeBuffer(next_)));
    }
  }
  [[gnu::always_inline]] void Occupy(Request&& receive) {
    this->slots_.request(next_) = std::move(receive);
    next_ = this->slots_.After(next_);
    --vacant_;
  }

  std::deque<Message> announced_;
  std::size_t oldest_ = 0;
  std::size_t next_ = 0;
  std::size_t vacant_ = this->slots_.window();
  std::uint64_t received_ = 0;
  std::uint64_t damaged_ = 0;
};

}  // namespace towline::cli
