#pragma once

#include <memory>
#include <type_traits>
#include <utility>

namespace tilewise::cpu {

// The little that tasks need of C++26's std::inplace_vector. They must not throw, and so do not allocate.
template <class Value, int Capacity>
class InplaceVector {
  static_assert(std::is_trivially_destructible_v<Value>);

 public:
  InplaceVector() {}  // NOLINT(modernize-use-equals-default): the union would delete it

  template <class... Arguments>
  void emplace_back(Arguments&&... arguments) {
    std::construct_at(values_ + size_++, std::forward<Arguments>(arguments)...);
  }
  void clear() { size_ = 0; }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Value& operator[](int index) { return values_[index]; }
  const Value& operator[](int index) const { return values_[index]; }
  Value* begin() { return values_; }
  Value* end() { return values_ + size_; }

 private:
  union {
    Value values_[Capacity];
  };
  int size_ = 0;
};

}  // namespace tilewise::cpu
