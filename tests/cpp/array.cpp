#include "array.h"

namespace tilewise {
namespace {

// The largest pattern whose magnitude is at most x.
unsigned truncated(double x, DType dtype) {
  const int mantissa = mantissa_bits(dtype);
  const double smallest_normal = magnitude_of(1U << mantissa, dtype);
  if (x < smallest_normal) return static_cast<unsigned>(x / magnitude_of(1, dtype));
  const auto steps = (std::bit_cast<std::int64_t>(x) - std::bit_cast<std::int64_t>(smallest_normal)) >> (52 - mantissa);
  return (1U << mantissa) + steps;
}

}  // namespace

double magnitude_of(unsigned bits, DType dtype) {
  const int mantissa = mantissa_bits(dtype);
  const int exponent = std::max(1U, bits >> mantissa);
  const int bias = static_cast<int>(sign_bit(dtype) / 2 >> mantissa) - 1;
  // Tests spend much of their time here, and ldexp is slow.
  const auto last_place = std::bit_cast<double>(std::int64_t{1023 + exponent - bias - mantissa} << 52);
  return (bits - ((exponent - 1) << mantissa)) * last_place;
}

double decode(unsigned bits, DType dtype) {
  const unsigned rest = bits & (sign_bit(dtype) - 1), largest = largest_bits(dtype);
  if (rest > largest + (dtype == DType::float8_e4m3fn ? 0 : 1)) return kNan;
  return (bits == rest ? 1 : -1) * (rest > largest ? kInfinity : magnitude_of(rest, dtype));
}

std::uint16_t encode(double x, DType dtype) {
  const unsigned sign = std::signbit(x) ? sign_bit(dtype) : 0;
  if (std::isnan(x)) return sign | (sign_bit(dtype) - 1);
  const unsigned highest = largest_bits(dtype) - (is_float8(dtype) ? 1 : 0);
  const unsigned below = truncated(std::min(std::abs(x), magnitude_of(highest, dtype)), dtype);
  const double middle = (magnitude_of(below, dtype) + magnitude_of(below + 1, dtype)) / 2;
  const bool up = std::abs(x) > middle || (std::abs(x) == middle && below % 2 == 1);
  return (below + (up ? 1 : 0)) | sign;
}

double read_element(const void* element, DType dtype) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, element, size_of(dtype));  // little-endian
  return dtype == DType::float32 ? std::bit_cast<float>(bits) : decode(bits, dtype);
}

void write_element(void* element, DType dtype, double x) {
  const auto bits = dtype == DType::float32 ? std::bit_cast<std::uint32_t>(static_cast<float>(x)) : encode(x, dtype);
  std::memcpy(element, &bits, size_of(dtype));
}

std::vector<double> Array::values() const {
  std::vector<double> all(tensor_.elements());
  for_each_row([&](Index at, const char* row) {
    const DType dtype = tensor_.dtype;
    const std::int64_t step = stride_in_bytes(3);
    double* const into = &all[position(at)];
    for (int i = 0, count = shape_[3]; i < count; ++i) into[i] = read_element(row + i * step, dtype);
  });
  return all;
}

void Array::fill(const std::function<double(Index)>& value) {
  for_each_row([&](Index at, char* row) {
    const DType dtype = tensor_.dtype;
    const std::int64_t step = stride_in_bytes(3);
    for (int i = 0, count = shape_[3]; i < count; ++i)
      write_element(row + i * step, dtype, value({at[0], at[1], at[2], i}));
  });
}

std::int64_t Array::stride_in_bytes(int axis) const {
  return tensor_.strides[axis] * static_cast<std::int64_t>(size_of(tensor_.dtype));
}

void Array::for_each_row(const std::function<void(Index, char*)>& visit) const {
  for (std::int64_t position = 0, end = tensor_.elements(); position < end; position += shape_[3]) {
    const Index at = index(position);
    std::int64_t offset = 0;
    for (int axis = 0; axis < 3; ++axis) offset += at[axis] * stride_in_bytes(axis);
    visit(at, static_cast<char*>(tensor_.data) + offset);
  }
}

}  // namespace tilewise
