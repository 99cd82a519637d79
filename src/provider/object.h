// What joins libfabric's C objects to C++ classes.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <atomic>
#include <concepts>
#include <new>

namespace towline::provider {

// Fills a slot of an ops table, whatever its parameters: libfabric calls most without looking.
inline constexpr struct {
  template <std::integral R, typename... Args>
  using Function = R (*)(Args...);

  template <std::integral R, typename... Args>
  constexpr operator Function<R, Args...>() const {  // NOLINT(*-explicit-*)
    return [](Args...) -> R { return -FI_ENOSYS; };
  }
} kUnsupported;

template <auto Method>
struct Entry;

// The base of `Self`, which the application sees as a `Fid` and owns until fi_close.
template <typename Self, typename Fid>
class Object : public Fid {
 public:
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;

  // A `Fid` begins with its `fid`, and libfabric passes either.
  static Self& From(void* handle) { return static_cast<Self&>(*static_cast<Fid*>(handle)); }

  static int Close(::fid* handle) noexcept {
    if (From(handle).holders_ != 0) return -FI_EBUSY;
    delete &From(handle);
    return 0;
  }

 protected:
  Object(std::size_t kind, void* context, fi_ops* ops = &only_close) : Fid{} {
    this->fid = {kind, context, ops};
  }
  ~Object() = default;

  template <auto Control>
  static inline constinit fi_ops with_control = {.size = sizeof(fi_ops),
                                                 .close = Close,
                                                 .bind = kUnsupported,
                                                 .control = Entry<Control>::Call,
                                                 .ops_open = kUnsupported};

 private:
  template <typename>
  friend class Hold;

  static inline constinit fi_ops only_close = {.size = sizeof(fi_ops),
                                               .close = Close,
                                               .bind = kUnsupported,
                                               .control = kUnsupported,
                                               .ops_open = kUnsupported};

  std::atomic<int> holders_ = 0;
};

// While it lasts, fi_close refuses that object.
template <typename T>
class Hold {
 public:
  explicit Hold(T& object) : object_(object) { ++object_.holders_; }
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;
  ~Hold() { --object_.holders_; }

  T& operator*() const { return object_; }
  T* operator->() const { return &object_; }

 private:
  T& object_;
};

// Entry<&T::Method>::Call is that method as a C function: it holds T's Lock(), and lets no
// exception into C.
template <typename T, typename R, typename... Args, R (T::*Method)(Args...)>
struct Entry<Method> {
  template <typename Handle>
  static R Call(Handle* handle, Args... args) noexcept {
    try {
      T& object = T::From(handle);
      [[maybe_unused]] const auto lock = object.Lock();
      return (object.*Method)(args...);
    } catch (const std::bad_alloc&) {
      return static_cast<R>(-FI_ENOMEM);
    }
  }
};

}  // namespace towline::provider
