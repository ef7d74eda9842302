// The types that a call reads and writes. Sums are float32, and the output is rounded once.
//
//   q, k, v                              out, the default first
//   float32                              float32
//   bfloat16 or float16                  the same, float32
//   one float8 type                      bfloat16, float16, float32, the same float8
//   q of 16 bits; k, v of one float8     q's, float32
//
// A call with float8 has no backward pass.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

#include "tilewise/tensor.h"

namespace tilewise {

// A finite number, or float32 [B|1, Hkv|1] with a row for each sequence, on the problem's device.
using Factor = std::variant<double, Tensor>;

struct Precision {
  std::optional<DType> out_dtype;

  // For a call with float8: a real value is the stored one times this. It is 1 if absent.
  std::optional<Factor> q_descale, k_descale, v_descale;

  // For float8 output, which is out / out_scale, rounded to nearest even. It saturates.
  std::optional<Factor> out_scale;
};

// A factor that divides, as out_scale and the descales of append_kv do, must not be 0 either.
enum class FactorUse : std::uint8_t { multiplies, divides };

// The part of a factor's checks that reads a tensor's values. Calls do this only on the CPU; copy a GPU's there first.
void check_factor_values(std::string_view name, const Tensor& factor, FactorUse use);

}  // namespace tilewise
