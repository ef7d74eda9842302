#include "precision/lower.h"

namespace tilewise::precision {

FloatType float_type_of(DType dtype) {
  switch (dtype) {
    case DType::bfloat16: return FloatType::bfloat16;
    case DType::float16: return FloatType::float16;
    case DType::float8_e4m3fn: return FloatType::e4m3;
    case DType::float8_e5m2: return FloatType::e5m2;
    default: return FloatType::float32;
  }
}

Multiplier multiplier_of(const std::optional<Factor>& factor) {
  if (!factor) return {.number = 1};
  if (const auto* number = std::get_if<double>(&*factor)) return {.number = static_cast<float>(*number)};
  const auto& tensor = std::get<Tensor>(*factor);
  const auto stride = [&](int axis) { return tensor.shape[axis] == 1 ? 0 : tensor.strides[axis]; };
  return {static_cast<const float*>(tensor.data), stride(0), stride(1), 1};
}

Scales scales_of(const Problem& problem) {
  const Precision& given = problem.precision();
  return {multiplier_of(given.q_descale), multiplier_of(given.k_descale), multiplier_of(given.v_descale),
          multiplier_of(given.out_scale), mask::Divisor::of(max(1, problem.shape().group()))};
}

}  // namespace tilewise::precision
