#include "tuning/key.h"

#include <bit>

#include "core/text.h"
#include "scores/lower.h"

namespace tilewise::tuning {
namespace {

i64 bucket_of(i64 count) { return static_cast<i64>(std::bit_ceil(static_cast<u64>(max<i64>(count, 1)))); }

template <class... Parts>
void add_word(std::string& words, const Parts&... parts) {
  append(words, words.empty() ? "" : " ", parts...);
}

struct WordOfTerm {
  std::string operator()(const Mask::Window& window) const {
    if (!window.left) return !window.right ? "all" : *window.right == 0 ? "causal" : "band";
    if (!window.right) return "band";
    const auto reach = [](i64 side) { return clamp<i64>(side, -kMaxLength, kMaxLength); };
    return concat("window:", bucket_of(reach(*window.left) + reach(*window.right) + 1));
  }
  std::string operator()(const Mask::Prefix&) const { return "prefix"; }
  std::string operator()(const Mask::Documents&) const { return "documents"; }
  std::string operator()(const Mask::ColumnRanges&) const { return "column_ranges"; }
  std::string operator()(const Mask::Blocks& blocks) const {
    return concat("blocks:", blocks.queries, "x", blocks.keys);
  }
  std::string operator()(const Mask::HeadWindows&) const { return "head_windows"; }
  std::string operator()(const Mask::Dense&) const { return "dense"; }
  std::string operator()(const Mask::Tree&) const { return "tree"; }
  std::string operator()(const Mask::BitTiles&) const { return "function"; }
  std::string operator()(Mask::Operator op) const {
    return op == Mask::Operator::both ? "&" : op == Mask::Operator::either ? "|" : "~";
  }
};

std::string form_of(const Mask& mask) {
  std::string words;
  for (const Mask::Term& term : mask.terms()) add_word(words, std::visit(WordOfTerm{}, term));
  return words;
}

std::string features_of(const Problem& problem) {
  const Layout& layout = problem.layout();
  const ScoreTerms& terms = problem.terms();
  const scores::Kinds kinds = scores::kinds_of(problem, nullptr);
  std::string words;
  if (layout.cu_seqlens_q() != nullptr) add_word(words, "packed");
  if (layout.cache) add_word(words, "cache");
  if (layout.is_paged()) add_word(words, "pages:", problem.shape().page_size);
  if (const auto& indices = layout.indices) {
    add_word(words, indices->shape[2] > 1 ? "indices_per_query:" : "indices:", bucket_of(indices->shape[3]));
  }
  if (terms.bias) {
    using scores::Bias;
    const char* along = kinds.bias == Bias::per_element ? "element" : kinds.bias == Bias::per_key ? "key" : "query";
    add_word(words, "bias_per_", along, ":", terms.bias->dtype);
  }
  if (kinds.softcap) add_word(words, "softcap");
  if (kinds.alibi) add_word(words, "alibi");
  if (kinds.sinks) add_word(words, "sinks");
  if (terms.gate) add_word(words, terms.gate->threshold ? "gate_threshold" : "gate");
  if (kinds.dropout) add_word(words, "dropout");
  if (kinds.skips) add_word(words, "skip_threshold");
  return words;
}

}  // namespace

Key Key::of(const Problem& problem, Pass pass, Kernels kernels) {
  constexpr int kMostDecoded = 32;
  const Shape& shape = problem.shape();
  return {.kernels = std::move(kernels),
          .pass = pass == Pass::backward          ? "backward"
                  : shape.queries <= kMostDecoded ? "decode"
                                                  : "forward",
          .dtypes = concat(problem.dtype(), " ", problem.k().dtype, " ", problem.out_dtype()),
          .head_dim = shape.head_dim,
          .value_dim = shape.value_dim,
          .group = shape.group(),
          .mask = form_of(problem.mask()),
          .features = features_of(problem),
          .matrices = bucket_of(i64{problem.layout().sequences(shape)} * shape.heads),
          .queries = bucket_of(shape.queries),
          .keys = bucket_of(shape.keys)};
}

}  // namespace tilewise::tuning
