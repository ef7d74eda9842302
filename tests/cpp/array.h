// Tensors for tests, in any dtype and with any strides.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <vector>

#include "tilewise/tensor.h"

namespace tilewise {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr DType kDTypes[] = {DType::float32, DType::bfloat16, DType::float16};
constexpr DType kFloat8DTypes[] = {DType::float8_e4m3fn, DType::float8_e5m2};

inline int mantissa_bits(DType dtype) {
  if (is_float8(dtype)) return dtype == DType::float8_e4m3fn ? 3 : 2;
  return dtype == DType::float32 ? 23 : dtype == DType::bfloat16 ? 7 : 10;
}

// Patterns have 8 or 16 bits.
inline unsigned sign_bit(DType dtype) { return is_float8(dtype) ? 0x80 : 0x8000; }

// Infinity follows it, except in e4m3, where NaN does.
inline unsigned largest_bits(DType dtype) {
  return dtype == DType::float8_e4m3fn ? 0x7E : sign_bit(dtype) - (1U << mantissa_bits(dtype)) - 1;
}

// The value of a positive pattern, if its largest exponent were an ordinary one.
double magnitude_of(unsigned bits, DType dtype);

double decode(unsigned bits, DType dtype);

// The nearest pattern; of two, the even one. Float8 saturates.
std::uint16_t encode(double x, DType dtype);

// Of an element of at most 32 bits, at any address.
double read_element(const void* element, DType dtype);
void write_element(void* element, DType dtype, double x);

enum class Strides { contiguous, heads_first, dims_first, reversed, gaps, one_token, unaligned };

using Index = std::array<int, 4>;

// A tensor that owns its memory, which starts as NaN and ends with its last element.
class Array {
 public:
  Array(Index shape, DType dtype, Strides strides = Strides::contiguous, Device device = {}) : shape_(shape) {
    tensor_ = Tensor::contiguous(nullptr, dtype, {shape[0], shape[1], shape[2], shape[3]}, device);
    const Index order = strides == Strides::heads_first  ? Index{3, 1, 2, 0}
                        : strides == Strides::dims_first ? Index{1, 2, 3, 0}
                                                         : Index{3, 2, 1, 0};
    const int gap = strides == Strides::gaps ? 3 : 0;
    std::int64_t size = 1;
    for (const int axis : order) {
      tensor_.strides[axis] = strides == Strides::reversed ? -size : size;
      size = size * shape[axis] + gap;
    }
    if (strides == Strides::one_token) tensor_.strides[1] = 0;
    // The CPU's kernels must take any address. A GPU's get a copy of an unaligned tensor.
    const int lead = device.kind == Device::Kind::cpu || strides == Strides::unaligned ? 1 : 16;
    bytes_.assign((lead + size) * size_of(dtype), 0xFF);
    tensor_.data = bytes_.data() + (lead + (strides == Strides::reversed ? size - 1 : 0)) * size_of(dtype);
  }
  Array(Array&&) = default;

  const Tensor& tensor() const { return tensor_; }
  const std::vector<unsigned char>& bytes() const { return bytes_; }

  // Without the trailing axes, which have size 1.
  Tensor with_rank(int rank) const {
    Tensor view = tensor_;
    view.rank = rank;
    for (int axis = rank; axis < Tensor::kMaxRank; ++axis) view.shape[axis] = view.strides[axis] = 0;
    return view;
  }
  Tensor rows() const { return with_rank(3); }

  const Index& shape() const { return shape_; }

  std::size_t position(Index at) const { return ((at[0] * shape_[1] + at[1]) * shape_[2] + at[2]) * shape_[3] + at[3]; }

  Index index(std::size_t position) const {
    Index at;
    for (int axis = 3; axis >= 0; position /= shape_[axis--]) at[axis] = static_cast<int>(position % shape_[axis]);
    return at;
  }

  // In the order of `position`.
  std::vector<double> values() const;
  void fill(const std::function<double(Index)>& value);

 private:
  std::int64_t stride_in_bytes(int axis) const;
  void for_each_row(const std::function<void(Index, char*)>& visit) const;

  Index shape_;
  Tensor tensor_;
  std::vector<unsigned char> bytes_;
};

}  // namespace tilewise
