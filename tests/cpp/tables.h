// Integer tensors for tests: lengths, pages and indices.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "array.h"

namespace tilewise {

// Its memory ends with its last element.
struct Table {
  template <std::size_t Rank>
  static Table zeros(const std::array<int, Rank>& shape) {
    return std::apply(
        [](auto... sizes) {
          return Table{std::vector<int>((sizes * ...)), Tensor::contiguous(nullptr, DType::int32, {sizes...})};
        },
        shape);
  }

  static Table list(const std::vector<int>& values) {
    return {values, Tensor::contiguous(nullptr, DType::int32, {std::ssize(values)})};
  }

  // As cu_seqlens.
  static Table sums(const std::vector<int>& counts) {
    std::vector<int> sums(counts.size() + 1);
    std::partial_sum(counts.begin(), counts.end(), sums.begin() + 1);
    return list(sums);
  }

  Tensor tensor(Device device = {}) const {
    Tensor view = form;
    view.data = const_cast<int*>(values.data());
    view.device = device;
    return view;
  }

  bool row_has(Index row, int value) const {
    const int* first = values.data() + row[0] * form.strides[0] + row[1] * form.strides[1] + row[2] * form.strides[2];
    return std::count(first, first + form.shape[3], value) > 0;
  }

  std::vector<int> values;
  Tensor form;
};

// The numbers in [first, end).
inline std::vector<int> shuffled(int first, int end, std::mt19937& random) {
  std::vector<int> numbers(end - first);
  std::iota(numbers.begin(), numbers.end(), first);
  std::ranges::shuffle(numbers, random);
  return numbers;
}

}  // namespace tilewise
