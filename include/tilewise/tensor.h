#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

namespace tilewise {

enum class DType : std::uint8_t {
  float32,
  bfloat16,
  float16,
  float64,
  boolean,
  uint8,
  int8,
  int16,
  int32,
  int64,
  float8_e4m3fn,
  float8_e5m2
};

constexpr bool is_float8(DType dtype) { return dtype == DType::float8_e4m3fn || dtype == DType::float8_e5m2; }
constexpr bool is_16_bit_float(DType dtype) { return dtype == DType::bfloat16 || dtype == DType::float16; }
constexpr bool is_float(DType dtype) { return dtype <= DType::float64 || is_float8(dtype); }
constexpr bool is_integer(DType dtype) { return dtype >= DType::uint8 && dtype <= DType::int64; }

std::size_t size_of(DType dtype);
std::string_view name_of(DType dtype);

struct Device {
  // No kernel serves `other` memory, but the arguments of such a call can still be checked.
  enum class Kind : std::uint8_t { cpu, cuda, other };

  Kind kind = Kind::cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

std::string name_of(Device device);

// A view of the caller's memory. Strides count elements; they and the address need no alignment beyond an element's.
struct Tensor {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  static Tensor contiguous(void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device = {});

  std::int64_t elements() const;
  bool is_contiguous() const;
};

}  // namespace tilewise
