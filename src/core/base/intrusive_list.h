#pragma once

#include <utility>

namespace towline::core {

// Derive from ListLink<Role> once for each list that an object can be in at the same time. An
// object leaves its lists when it is destroyed.
template <typename Role>
class ListLink {
 public:
  ListLink() = default;
  ListLink(const ListLink&) = delete;
  ListLink& operator=(const ListLink&) = delete;
  ~ListLink() { Unlink(); }

  bool linked() const { return next_ != nullptr; }

  // Does nothing if it is in no list.
  void Unlink() {
    if (!linked()) return;
    ListLink* const next = std::exchange(next_, nullptr);
    ListLink* const previous = previous_;
    next->previous_ = previous;
    previous->next_ = next;
  }

 private:
  template <typename, typename>
  friend class IntrusiveList;

  void LinkBefore(ListLink& position) {
    next_ = &position;
    previous_ = std::exchange(position.previous_, this);
    previous_->next_ = this;
  }

  ListLink* next_ = nullptr;
  ListLink* previous_;  // Only set while it is linked.
};

// A queue that owns nothing and never allocates, from which any member can leave in constant time.
template <typename T, typename Role>
class IntrusiveList {
  using Link = ListLink<Role>;

 public:
  class Iterator {
   public:
    explicit Iterator(Link* link) : link_(link), next_(link->next_) {}
    T& operator*() const { return static_cast<T&>(*link_); }
    Iterator& operator++() { return *this = Iterator(next_); }
    bool operator==(const Iterator& other) const { return link_ == other.link_; }

   private:
    Link* link_;
    Link* next_;  // Read ahead, so that a loop's body may remove the current member.
  };

  IntrusiveList() { head_.next_ = head_.previous_ = &head_; }
  IntrusiveList(IntrusiveList&& other) noexcept {
    head_.LinkBefore(other.head_);
    other.head_.Unlink();
    other.head_.next_ = other.head_.previous_ = &other.head_;
  }
  IntrusiveList& operator=(IntrusiveList&&) = delete;
  ~IntrusiveList() {
    while (!empty()) head_.next_->Unlink();
  }

  bool empty() const { return head_.next_ == &head_; }
  T* front() const { return empty() ? nullptr : &MemberAt(head_.next_); }
  T* back() const { return empty() ? nullptr : &MemberAt(head_.previous_); }

  // Takes `item` out of the list of this role that it was in, if any.
  void PushBack(T& item) {
    Link& link = item;
    link.Unlink();
    link.LinkBefore(head_);
  }

  void PushFront(T& item) {
    Link& link = item;
    link.Unlink();
    link.LinkBefore(*head_.next_);
  }

  // Moves all of `earlier` to the front, in order.
  void Prepend(IntrusiveList& earlier) {
    Link& first = *head_.next_;
    while (Link* link = earlier.PopFront()) link->LinkBefore(first);
  }

  T* PopFront() {
    T* item = front();
    if (item != nullptr) Remove(*item);
    return item;
  }

  static void Remove(T& item) { static_cast<Link&>(item).Unlink(); }
  static bool Linked(const T& item) { return static_cast<const Link&>(item).linked(); }

  Iterator begin() { return Iterator(head_.next_); }
  Iterator end() { return Iterator(&head_); }
  // The first of those at the back that are in no list of role `Other`.
  template <typename Other>
  Iterator FirstOfTailNotIn() {
    Link* first = &head_;
    while (first->previous_ != &head_ &&
           !IntrusiveList<T, Other>::Linked(static_cast<T&>(*first->previous_))) {
      first = first->previous_;
    }
    return Iterator(first);
  }

 private:
  // Tells the compiler that it is not null, which spares each caller of front() a second test.
  static T& MemberAt(Link* link) {
    if (link == nullptr) __builtin_unreachable();
    return static_cast<T&>(*link);
  }

  Link head_;
};

}  // namespace towline::core
