#include "precision/check.h"

#include <cmath>
#include <limits>

#include "core/checks.h"
#include "core/text.h"
#include "precision/lower.h"

namespace tilewise::precision {
namespace {

constexpr std::string_view kCombinations =
    "expected one of these combinations:\n"
    "  q, k, v float32 -> out float32\n"
    "  q, k, v bfloat16 or float16 -> out the same or float32\n"
    "  q, k, v float8_e4m3fn or float8_e5m2 -> out bfloat16, float16, float32 or the same\n"
    "  q bfloat16 or float16; k, v float8_e4m3fn or float8_e5m2 -> out q's or float32\n"
    "  q, k, v float64 -> out float64, which only a reference computes";

// Kernels hold a factor in a float.
constexpr double kLeastFactor = std::numeric_limits<float>::denorm_min();
constexpr double kGreatestFactor = std::numeric_limits<float>::max();

bool is_valid(double value, FactorUse use) {
  return std::abs(value) <= kGreatestFactor && (use == FactorUse::multiplies || std::abs(value) >= kLeastFactor);
}

std::string_view valid_values(FactorUse use) {
  return use == FactorUse::multiplies ? "a number that is finite as a float32"
                                      : "a number that is finite and not 0 as a float32";
}

bool can_give(DType q, DType out) {
  if (out == q) return true;
  return is_float8(q) ? is_16_bit_float(out) || out == DType::float32 : is_16_bit_float(q) && out == DType::float32;
}

// Nothing for a tensor, whose values a GPU's caller cannot know.
std::optional<double> number_of(const std::optional<Factor>& factor) {
  if (!factor) return 1;
  const auto* number = std::get_if<double>(&*factor);
  return number == nullptr ? std::nullopt : std::optional(*number);
}

// Kernels join the factors before they apply them; see Scales.
void check_joined_numbers(const Precision& given, double scale) {
  if (const auto q = number_of(given.q_descale), k = number_of(given.k_descale); q && k) {
    check_number("q's descale * k's", *q * *k, is_valid(*q * *k, FactorUse::multiplies), "it within +-3.4e38");
    check_number("scale * q's descale * k's", scale * *q * *k, std::abs(scale * *q * *k) <= kGreatestFactor / 2,
                 "it within +-1.7e38");
  }
  if (const auto v = number_of(given.v_descale), out = number_of(given.out_scale); v && out) {
    check_number("v's descale / out_scale", *v / *out, is_valid(*v / *out, FactorUse::multiplies),
                 "it within +-3.4e38");
  }
}

}  // namespace

void check_dtypes(const Tensor& q, const Tensor& k, const Tensor& v, std::optional<DType> out_dtype) {
  if (!is_float(q.dtype)) throw TypeError(concat("q has dtype ", q.dtype, "; ", kCombinations));
  if (k.dtype != q.dtype && !(is_16_bit_float(q.dtype) && is_float8(k.dtype))) {
    throw TypeError(concat("k has dtype ", k.dtype, " and q has ", q.dtype, "; ", kCombinations));
  }
  if (v.dtype != k.dtype) throw TypeError(concat("v has dtype ", v.dtype, " and k has ", k.dtype, "; ", kCombinations));
  if (out_dtype && !can_give(q.dtype, *out_dtype)) {
    throw TypeError(concat("out_dtype is ", *out_dtype, " and q has dtype ", q.dtype, "; ", kCombinations));
  }
}

void check_factors(const Problem& problem) {
  const Precision& given = problem.precision();
  const FactorPlace place{problem.layout().sequences(problem.shape()), problem.shape().kv_heads, problem.device(), "q"};
  const auto check_descale = [&](std::string_view name, const std::optional<Factor>& descale) {
    if (!descale) return;
    if (!problem.has_float8()) {
      throw ValueError(concat("descale is given, but k and v have dtype ", problem.k().dtype,
                              "; expected it only with float8_e4m3fn or float8_e5m2"));
    }
    check_factor(name, *descale, FactorUse::multiplies, place);
  };
  check_descale("descale: q", given.q_descale);
  check_descale("descale: k", given.k_descale);
  check_descale("descale: v", given.v_descale);
  if (given.out_scale) {
    if (!is_float8(problem.out_dtype())) {
      throw ValueError(concat("out_scale is given, but the output has dtype ", problem.out_dtype(),
                              "; expected it only with an out_dtype of float8_e4m3fn or float8_e5m2"));
    }
    check_factor("out_scale", *given.out_scale, FactorUse::divides, place);
  }
  check_joined_numbers(given, problem.scale());
}

void check_factor(std::string_view name, const Factor& factor, FactorUse use, const FactorPlace& place) {
  if (const auto* number = std::get_if<double>(&factor)) {
    return check_number(name, *number, is_valid(*number, use), valid_values(use));
  }
  const auto& tensor = std::get<Tensor>(factor);
  check_dtype(name, tensor, DType::float32);
  check_shape(name, tensor, {{"B|1", {place.sequences, 1}}, {"Hkv|1", {place.kv_heads, 1}}});
  check_device(name, tensor, place.device, place.owner);
  if (place.device.kind == Device::Kind::cpu) check_factor_values(name, tensor, use);
}

}  // namespace tilewise::precision

namespace tilewise {

void check_factor_values(std::string_view name, const Tensor& factor, FactorUse use) {
  check_dtype(name, factor, DType::float32);
  check_shape(name, factor, {{"B|1", {}, 0}, {"Hkv|1", {}, 0}});
  if (factor.device != Device{}) throw ValueError(concat(name, " is on ", factor.device, "; expected a copy on cpu"));
  const precision::Multiplier values = precision::multiplier_of(factor);
  for (int sequence = 0; sequence < factor.shape[0]; ++sequence) {
    for (int head = 0; head < factor.shape[1]; ++head) {
      const float value = values.at(sequence, head);
      if (precision::is_valid(value, use)) continue;
      check_number(concat(name, "[", sequence, ", ", head, "]"), value, false, precision::valid_values(use));
    }
  }
}

}  // namespace tilewise
