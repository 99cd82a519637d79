#pragma once

#include <cstddef>
#include <utility>

namespace towline::core {

// Shared ownership within one thread, for objects that public handles can outlive their owner with.
class RefCounted {
 public:
  RefCounted() = default;
  RefCounted(const RefCounted&) = delete;
  RefCounted& operator=(const RefCounted&) = delete;

  std::size_t references() const { return references_; }
  void Retain() { ++references_; }
  void Release() {
    if (--references_ == 0) Destroy();
  }

 protected:
  virtual ~RefCounted() = default;

 private:
  virtual void Destroy() { delete this; }

  std::size_t references_ = 0;
};

template <typename T>
class Ref {
 public:
  Ref() = default;
  explicit Ref(T& object) : object_(&object) { object_->Retain(); }
  Ref(Ref&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Ref& operator=(Ref&&) = delete;
  ~Ref() {
    if (object_ != nullptr) object_->Release();
  }

  T& operator*() const { return *object_; }
  T* operator->() const { return object_; }

 private:
  T* object_ = nullptr;
};

}  // namespace towline::core
