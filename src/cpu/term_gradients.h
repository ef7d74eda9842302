#pragma once

#include <optional>

#include "cpu/bias_sum.h"
#include "cpu/dq_sum.h"
#include "cpu/tile_terms.h"

namespace tilewise::cpu {

// One tile's share of the gradients that have an entry for each query, or for each key.
struct TokenSums {
  float bias[kTile], gate[kTile];
};

// The gradients of the score terms. Those by token are first summed for each batch entry and head: a key's by the strip
// that owns it, and a query's in two more columns of dq's sum, which gives them its fixed order.
class TermGradients {
 public:
  TermGradients(const Call& call, const Terms& terms, const mask::Plan& plan, Arena& workspace);

  // Of dq's sum, and of each term of it.
  int dq_columns() const { return shape_.head_dim + (by_query_ ? kSumsPerToken : 0); }
  bool by_token() const { return by_query_ || by_key_; }
  const std::optional<BiasSum>& bias_sum() const { return bias_sum_; }

  // Must come before any strip starts.
  void reset(int threads) const;

  void append_to_dq(const Matrix& dq_term, const TokenSums& of_queries) const;
  void add(mask::Slice slice, Interval keys, const TokenSums& of_keys) const;

  // Once all strips have finished. `queries` is [B, H, Sq].
  void store(const DqSum& dq, const QueryTerms* queries, const Kernels& kernels, int threads) const;

 private:
  enum Sum : u8 { kBias, kGate, kSumsPerToken };

  const Call& call_;
  const Terms& terms_;
  const Shape& shape_;
  bool by_query_, by_key_;
  i64 key_sum_count_;
  float* key_sums_;  // [B, H, Sk, kSumsPerToken]
  std::optional<BiasSum> bias_sum_;
};

}  // namespace tilewise::cpu
