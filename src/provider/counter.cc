#include "provider/counter.h"

#include <cstring>
#include <utility>

namespace towline::provider {
namespace {

constexpr unsigned kCountBytes = 1;  // FI_CNTR_EVENTS_BYTES, which the headers of 1.17 lack.

unsigned EventsOf(const fi_cntr_attr& attributes) {
  unsigned events = 0;
  std::memcpy(&events, &attributes.events, sizeof events);  // It may be outside our enum.
  return events;
}

}  // namespace

bool Counter::Supports(const fi_cntr_attr& attributes) {
  return EventsOf(attributes) <= kCountBytes && WaitObject::Supports(attributes.wait_obj);
}

Counter::Counter(Domain& domain, const fi_cntr_attr& attributes, void* context)
    : Object(FI_CLASS_CNTR, context, &with_control<&Counter::Control>),
      domain_(domain),
      wait_object_(domain, attributes.wait_obj),
      counts_bytes_(EventsOf(attributes) == kCountBytes) {
  static constinit fi_ops_cntr table = {.size = sizeof table,
                                        .read = Entry<&Counter::Read>::Call,
                                        .readerr = Entry<&Counter::ReadErrors>::Call,
                                        .add = Entry<&Counter::Add>::Call,
                                        .set = Entry<&Counter::Set>::Call,
                                        .wait = Entry<&Counter::Await>::Call,
                                        .adderr = Entry<&Counter::AddErrors>::Call,
                                        .seterr = Entry<&Counter::SetErrors>::Call};
  ops = &table;
}

std::uint64_t Counter::Read() {
  wait_object_.Progress();
  changed_ = false;
  return value_;
}

std::uint64_t Counter::ReadErrors() {
  wait_object_.Progress();
  has_new_errors_ = false;
  return errors_;
}

int Counter::Set(std::uint64_t value) {
  value_ = value;
  changed_ = true;
  wait_object_.Ring();
  return 0;
}

int Counter::SetErrors(std::uint64_t errors) {
  has_new_errors_ = errors > errors_;
  errors_ = errors;
  return Set(value_);
}

// An operation that failed before the call ends it too, as the threshold may never be reached.
int Counter::Await(std::uint64_t threshold, int timeout_ms) {
  const Deadline deadline(timeout_ms);
  const std::uint64_t errors = errors_;
  while (Read() < threshold) {
    if (std::exchange(has_new_errors_, false) || errors_ != errors) return -FI_EAVAIL;
    if (deadline.passed()) return -FI_ETIMEDOUT;
    if (const int error = wait_object_.Sleep(deadline); error != 0 && error != -FI_EINTR) {
      return error;
    }
  }
  return 0;
}

int Counter::TryWait() {
  return std::exchange(changed_, false) ? -FI_EAGAIN : wait_object_.TryWait();
}

}  // namespace towline::provider
