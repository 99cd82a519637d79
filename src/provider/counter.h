#pragma once

#include <cstdint>

#include "provider/domain.h"
#include "provider/wait_object.h"

namespace towline::provider {

// Reading it makes progress, as reading a completion queue does.
class Counter : public Object<Counter, fid_cntr> {
 public:
  static bool Supports(const fi_cntr_attr& attributes);

  Counter(Domain& domain, const fi_cntr_attr& attributes, void* context);

  Domain& domain() const { return *domain_; }
  Domain::Guard Lock() { return domain_->Lock(); }
  WaitObject& wait_object() { return wait_object_; }

  // For an operation that has ended.
  void Count(bool succeeded, std::size_t bytes) {
    succeeded ? Add(counts_bytes_ ? bytes : 1) : AddErrors(1);
  }

  int TryWait();

 private:
  std::uint64_t Read();
  std::uint64_t ReadErrors();
  int Add(std::uint64_t amount) { return Set(value_ + amount); }
  int AddErrors(std::uint64_t amount) { return SetErrors(errors_ + amount); }
  int Set(std::uint64_t value);
  int SetErrors(std::uint64_t errors);
  int Await(std::uint64_t threshold, int timeout_ms);
  int Control(int command, void* argument) { return wait_object_.Control(command, argument); }

  Hold<Domain> domain_;
  WaitObject wait_object_;
  const bool counts_bytes_;
  std::uint64_t value_ = 0;
  std::uint64_t errors_ = 0;
  // Since the application last looked.
  bool changed_ = false;
  bool has_new_errors_ = false;
};

}  // namespace towline::provider
