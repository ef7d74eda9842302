#include "scores/check.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/checks.h"
#include "core/text.h"

namespace tilewise::scores {
namespace {

// Kernels hold each number in a float, and may multiply it by log2(e).
constexpr double kSmallest = std::numeric_limits<float>::min();
constexpr double kLargest = std::numeric_limits<float>::max() / 2;

void check_term_dtype(std::string_view name, DType dtype, DType of_q) {
  if (dtype == DType::float32 || (is_float8(of_q) ? is_16_bit_float(dtype) : dtype == of_q)) return;
  const std::string others = is_float8(of_q)          ? ", bfloat16 or float16"
                             : of_q == DType::float32 ? ""
                                                      : concat(" or q's, ", of_q);
  throw TypeError(concat(name, " has dtype ", dtype, "; expected float32", others));
}

void check_term(std::string_view name, const Tensor& term, const Problem& problem, std::initializer_list<Axis> axes) {
  check_term_dtype(name, term.dtype, problem.dtype());
  check_shape(name, term, axes);
  check_device(name, term, problem.device());
}

void check_softcap(double softcap, double scale) {
  check_number("softcap", softcap, softcap >= kSmallest && softcap <= kLargest,
               "a positive number from 1.2e-38 to 1.7e38, or none for no cap");
  check_number("scale / softcap", scale / softcap, std::abs(scale / softcap) <= kLargest, "it within +-1.7e38");
}

void check_alibi_slopes(const Tensor& slopes, const Problem& problem) {
  const Axis heads{"H", {problem.shape().heads}};
  if (slopes.rank < 2) {
    check_term("alibi_slopes", slopes, problem, {heads});
  } else {
    check_term("alibi_slopes", slopes, problem, {{"B", {problem.layout().sequences(problem.shape())}}, heads});
  }
}

void check_gate(const tilewise::Gate& gate, const Problem& problem) {
  const Shape& shape = problem.shape();
  const Tensor& k = problem.k();
  const bool paged = problem.layout().is_paged();
  check_term("gate: alpha", gate.alpha, problem, {{"B", {shape.batch}}, {"Sq", {shape.queries}}, {"H", {shape.heads}}});
  check_term(
      "gate: delta", gate.delta, problem,
      {{paged ? "pages" : "B", {k.shape[0]}}, {paged ? "page_size" : "Sk", {k.shape[1]}}, {"Hkv", {shape.kv_heads}}});
  if (const auto threshold = gate.threshold) {
    check_number("gate: threshold", *threshold, *threshold > 0 && *threshold <= 1, "more than 0 and at most 1");
  }
}

void check_dropout(const Dropout& dropout, Device device) {
  const double probability = dropout.probability;
  check_number("dropout", probability, probability >= 0 && probability < 1, "at least 0 and less than 1");
  check_dtype("dropout_seed", dropout.seed, DType::int64);
  check_shape("dropout_seed", dropout.seed, {{"1", {1}}});
  check_device("dropout_seed", dropout.seed, device);
}

void check_gradient(std::string_view name, const std::optional<Tensor>& gradient, std::string_view term_name,
                    const Tensor* term) {
  if (!gradient) return;
  if (term == nullptr) throw ValueError(concat(name, " is given without ", term_name, "; expected both, or neither"));
  if (gradient->rank != term->rank ||
      !std::equal(term->shape.begin(), term->shape.begin() + term->rank, gradient->shape.begin())) {
    throw ValueError(concat(name, " has shape ", shape_of(*gradient), "; expected its term's, ", shape_of(*term)));
  }
  check_dtype(name, *gradient, term->dtype);
  check_device(name, *gradient, term->device);
  check_contiguous(name, *gradient);
}

}  // namespace

void check_terms(const Problem& problem) {
  const ScoreTerms& terms = problem.terms();
  const Shape& shape = problem.shape();
  if (terms.bias) {
    check_term("bias", *terms.bias, problem,
               {batch_axis(shape, problem.layout(), terms.bias->shape[2] != 1),
                {"H|Hkv|1", {shape.heads, shape.kv_heads, 1}},
                {"Sq|1", {shape.queries, 1}},
                problem.layout().cache ? Axis{"Sk|1", {1}, shape.keys} : Axis{"Sk|1", {shape.keys, 1}}});
  }
  if (terms.softcap) check_softcap(*terms.softcap, problem.scale());
  if (terms.alibi_slopes) check_alibi_slopes(*terms.alibi_slopes, problem);
  if (terms.sinks) check_term("sinks", *terms.sinks, problem, {{"H", {shape.heads}}});
  if (terms.gate) check_gate(*terms.gate, problem);
  if (terms.dropout) check_dropout(*terms.dropout, problem.device());
  if (const auto threshold = terms.skip_threshold) {
    check_number("skip_threshold", *threshold, *threshold > 0 && *threshold <= kLargest,
                 "a positive number up to 1.7e38, or none to skip nothing");
  }
}

void check_term_gradients(const ScoreTerms& terms, const Gradients& gradients) {
  check_gradient("d_bias", gradients.d_bias, "a bias", terms.bias ? &*terms.bias : nullptr);
  check_gradient("d_sinks", gradients.d_sinks, "sinks", terms.sinks ? &*terms.sinks : nullptr);
  check_gradient("d_alpha", gradients.d_alpha, "a gate", terms.gate ? &terms.gate->alpha : nullptr);
  check_gradient("d_delta", gradients.d_delta, "a gate", terms.gate ? &terms.gate->delta : nullptr);
}

}  // namespace tilewise::scores
