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

// For the tests' own arithmetic, which would otherwise take longer than the kernels that it checks.
#define TILEWISE_UNSANITIZED __attribute__((no_sanitize("address", "undefined")))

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

// The value of a positive pattern, if its largest exponent were an ordinary one.
inline double magnitude_of(unsigned bits, DType dtype) {
  const int mantissa = mantissa_bits(dtype);
  const int exponent = std::max(1U, bits >> mantissa);
  const int bias = static_cast<int>(sign_bit(dtype) / 2 >> mantissa) - 1;
  // Tests spend much of their time here, and ldexp is slow.
  const auto last_place = std::bit_cast<double>(std::int64_t{1023 + exponent - bias - mantissa} << 52);
  return (bits - ((exponent - 1) << mantissa)) * last_place;
}

// Infinity follows it, except in e4m3, where NaN does.
inline unsigned largest_bits(DType dtype) {
  return dtype == DType::float8_e4m3fn ? 0x7E : sign_bit(dtype) - (1U << mantissa_bits(dtype)) - 1;
}

inline double decode(unsigned bits, DType dtype) {
  const unsigned rest = bits & (sign_bit(dtype) - 1), largest = largest_bits(dtype);
  if (rest > largest + (dtype == DType::float8_e4m3fn ? 0 : 1)) return kNan;
  return (bits == rest ? 1 : -1) * (rest > largest ? kInfinity : magnitude_of(rest, dtype));
}

// The nearest pattern; of two, the even one. Float8 saturates.
inline std::uint16_t encode(double x, DType dtype) {
  const unsigned sign = std::signbit(x) ? sign_bit(dtype) : 0;
  if (std::isnan(x)) return sign | (sign_bit(dtype) - 1);
  const unsigned highest = largest_bits(dtype) - (is_float8(dtype) ? 1 : 0);
  unsigned below = 0;
  for (unsigned step = sign_bit(dtype) / 2; step != 0; step /= 2) {
    if (below + step <= highest && magnitude_of(below + step, dtype) <= std::abs(x)) below += step;
  }
  const double middle = (magnitude_of(below, dtype) + magnitude_of(below + 1, dtype)) / 2;
  const bool up = std::abs(x) > middle || (std::abs(x) == middle && below % 2 == 1);
  return (below + (up ? 1 : 0)) | sign;
}

// Of an element of at most 32 bits, at any address.
inline double read_element(const void* element, DType dtype) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, element, size_of(dtype));  // little-endian
  return dtype == DType::float32 ? std::bit_cast<float>(bits) : decode(bits, dtype);
}

inline void write_element(void* element, DType dtype, double x) {
  const auto bits = dtype == DType::float32 ? std::bit_cast<std::uint32_t>(static_cast<float>(x)) : encode(x, dtype);
  std::memcpy(element, &bits, size_of(dtype));
}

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
  std::vector<double> values() const {
    std::vector<double> all;
    for_each([&](Index, void* element) { all.push_back(read_element(element, tensor_.dtype)); });
    return all;
  }

  void fill(const std::function<double(Index)>& value) {
    for_each([&](Index at, void* element) { write_element(element, tensor_.dtype, value(at)); });
  }

 private:
  void for_each(const std::function<void(Index, void*)>& visit) const {
    const auto element_size = static_cast<std::int64_t>(size_of(tensor_.dtype));
    for (std::int64_t position = 0; position < tensor_.elements(); ++position) {
      const Index at = index(position);
      std::int64_t offset = 0;
      for (int axis = 0; axis < 4; ++axis) offset += at[axis] * tensor_.strides[axis];
      visit(at, static_cast<char*>(tensor_.data) + offset * element_size);
    }
  }

  Index shape_;
  Tensor tensor_;
  std::vector<unsigned char> bytes_;
};

}  // namespace tilewise
