#include "cuda/workload.h"

#include "cuda/staging.h"
#include "precision/lower.h"
#include "scores/lower.h"

namespace tilewise::cuda {
namespace {

// The mask, if it is one band.
const Mask::Window* band_of(const Problem& problem) {
  const auto& terms = problem.mask().terms();
  // A gate's threshold drops blocks, which the tiles for wide bands would straddle.
  const bool has_more = terms.size() != 1 || mask::has_gate_test(problem) || problem.layout().indices;
  return has_more ? nullptr : std::get_if<Mask::Window>(&terms.front());
}

int band_width_of(const Problem& problem, const Mask::Window* band) {
  if (band == nullptr) return 0;
  const int keys = problem.shape().keys;
  const auto reach = [&](std::optional<std::int64_t> side) { return clamp<i64>(side.value_or(keys), 0, keys); };
  return static_cast<int>(min<i64>(reach(band->left) + reach(band->right) + 1, keys));
}

BiasPath best_path(const Tensor& bias) {
  const auto comes_in_runs_of = [&](int count) {
    const auto fits = [&](int axis) {
      return bias.shape[axis] == 1 || (bias.strides[axis] >= 0 && bias.strides[axis] % count == 0);
    };
    return bias.strides[3] == 1 && fits(0) && fits(1) && fits(2) &&
           reinterpret_cast<std::uintptr_t>(bias.data) % (count * size_of(bias.dtype)) == 0;
  };
  // An empty one may have no address, which a tensor map needs.
  if (bias.elements() == 0 || bias.shape[3] % 2 != 0 || !comes_in_runs_of(2)) return BiasPath::elements;
  return bias.dtype != DType::float32 && comes_in_runs_of(kVectorColumns) ? BiasPath::tiles : BiasPath::pairs;
}

Types types_of(const Problem& problem) {
  const FloatType q = precision::float_type_of(problem.dtype());
  const auto& bias = problem.terms().bias;
  const FloatType fits_bias = bias && bias->dtype == DType::float16 ? FloatType::float16 : FloatType::bfloat16;
  return {q, precision::float_type_of(problem.k().dtype), precision::float_type_of(problem.out_dtype()),
          is_float8(q) ? fits_bias : q, problem.has_float8()};
}

bool starts_with(const Tensor& k, const Tensor& v) {
  return k.data == v.data && k.strides == v.strides && k.shape[3] >= v.shape[3];
}

bool spans_more_than_it_holds(const Problem& problem) {
  constexpr int kLongestTile = 128;
  const i64 spanned = i64{problem.layout().sequences(problem.shape())} * (problem.shape().keys - kLongestTile);
  return problem.layout().is_paged() && spanned > 2 * problem.k().shape[0] * problem.k().shape[1];
}

// With boxes of fewer than 8 keys TMA is slower than the sm80 loop, and its coordinates have 31 bits.
bool suits_tma(const Problem& problem, int page_size) {
  return page_size % 8 == 0 && cache_steps(problem.k()) && cache_steps(problem.v());
}

}  // namespace

Terms Terms::of(const Problem& problem, const Gradients* gradients) {
  Terms terms{.kinds = scores::kinds_of(problem, gradients)};
  const auto& bias = problem.terms().bias;
  const bool reads_elements = terms.kinds.bias == scores::Bias::per_element;
  const bool sums_elements = terms.kinds.d_bias == scores::Bias::per_element;
  if (!bias || !(reads_elements || sums_elements)) return terms;

  const Shape& shape = problem.shape();
  terms.wide_bias = reads_elements && bias->dtype == DType::float32;
  if (reads_elements && problem.layout().cu_seqlens_q() == nullptr && !problem.layout().cache)
    terms.bias_path = best_path(*bias);
  terms.bias_spans_batch = bias->shape[0] < shape.batch;
  terms.bias_spans_kv_heads = bias->shape[1] < shape.kv_heads;
  terms.stores_bias_gradient =
      sums_elements && bias->dtype != DType::float32 && !terms.bias_spans_batch && bias->shape[1] == shape.heads;
  return terms;
}

Workload Workload::of(const Problem& problem, Pass pass, Family family, const Gradients* gradients) {
  const Layout& layout = problem.layout();
  const int page_size = layout.is_paged() ? max(1, static_cast<int>(problem.k().shape[1])) : 0;
  const bool indexed = layout.indices && pass == Pass::forward;
  if (family == Family::sm90 && layout.cache && !suits_tma(problem, page_size)) family = Family::sm80;
  const Mask::Window* const band = band_of(problem);
  return {.shape = problem.shape(),
          .pass = pass,
          .family = family,
          .deterministic = problem.deterministic(),
          .band_width = band_width_of(problem, band),
          .packed = layout.cu_seqlens_q() != nullptr,
          .terms = Terms::of(problem, gradients),
          .unmasked = band != nullptr && !band->left && !band->right,
          .sequences = layout.sequences(problem.shape()),
          .cached = layout.cache.has_value(),
          .page_size = page_size,
          .indexed = indexed,
          .indices_per_query = indexed && layout.indices->shape[2] > 1 && layout.indices->strides[2] != 0,
          .values_in_keys = starts_with(problem.k(), problem.v()),
          .has_sparse_cache = spans_more_than_it_holds(problem),
          .types = types_of(problem)};
}

}  // namespace tilewise::cuda
