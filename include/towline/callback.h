// A move-only function wrapper, which C++20 lacks: callbacks often own handles and buffers.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

namespace towline {

// Holds a callable `void(Args...)`, or is empty if that is null. It must return nothing, so that no
// Request or Status is dropped unseen. Captures of up to 48 bytes cost no allocation.
template <typename... Args>
class Callback {
 public:
  Callback() = default;

  template <std::invocable<Args...> F>
    requires(!std::same_as<F, Callback> && std::is_void_v<std::invoke_result_t<F&, Args...>>)
  Callback(F function) {  // NOLINT(*-explicit-*)
    if constexpr (std::is_pointer_v<F> || requires { function.operator bool(); }) {
      if (!function) return;
    }
    if constexpr (sizeof(F) <= kInlineBytes && alignof(F) <= alignof(void*) &&
                  std::is_nothrow_move_constructible_v<F>) {
      Store(std::move(function));
    } else {
      Store([boxed = std::make_unique<F>(std::move(function))](Args... args) {
        (*boxed)(std::forward<Args>(args)...);
      });
    }
  }

  Callback(Callback&& other) noexcept { TakeFrom(other); }
  Callback& operator=(Callback&& other) noexcept {
    // The old callable dies last, because it may own `other`.
    Callback incoming(std::move(other));
    const Callback outgoing(std::move(*this));
    TakeFrom(incoming);
    return *this;
  }
  ~Callback() {
    if (methods_ != nullptr) methods_->destroy(storage_.data());
  }

  explicit operator bool() const { return methods_ != nullptr; }

  // Does nothing if empty.
  void operator()(Args... args) {
    if (methods_ != nullptr) methods_->call(storage_.data(), std::forward<Args>(args)...);
  }

 private:
  static constexpr std::size_t kInlineBytes = 48;

  struct Methods {
    void (*call)(void* self, Args&&... args);
    void (*relocate)(void* self, void* to);
    void (*destroy)(void* self);
  };

  template <typename F>
  void Store(F function) {
    static constexpr Methods kMethods{
        [](void* self, Args&&... args) { (*static_cast<F*>(self))(std::forward<Args>(args)...); },
        [](void* self, void* to) {
          ::new (to) F(std::move(*static_cast<F*>(self)));
          std::destroy_at(static_cast<F*>(self));
        },
        [](void* self) { std::destroy_at(static_cast<F*>(self)); }};
    ::new (storage_.data()) F(std::move(function));
    methods_ = &kMethods;
  }

  void TakeFrom(Callback& other) {
    methods_ = std::exchange(other.methods_, nullptr);
    if (methods_ != nullptr) methods_->relocate(other.storage_.data(), storage_.data());
  }

  const Methods* methods_ = nullptr;
  alignas(void*) std::array<std::byte, kInlineBytes> storage_;
};

}  // namespace towline
