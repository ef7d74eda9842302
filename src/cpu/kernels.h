// The arithmetic on tiles, which simd/ builds once for each instruction set. The passes call it through a table, so
// they, the plan and the standard library are compiled for the baseline only.
//
// simd/ includes this header. It must therefore bring in no function that the linker could share with baseline code:
// no standard header, and nothing inline that is not TILEWISE_INLINE.
#pragma once

#include "core/portable.h"
#include "mask/geometry.h"
#include "scores/floats.h"
#include "scores/terms.h"

namespace tilewise::cpu {

using mask::Interval;
using mask::kWordBits;

constexpr int kMaxHeadDim = 576, kMaxValueDim = 512, kMaxBackwardDim = 256;
constexpr int kMaxLanes = 16;
constexpr int kMaxPanel = kWordBits;

// Weights nearest to this power of two, or below it, are zero; see exp2 in simd/functions.h.
constexpr float kLowestExponent = -80;

// A view of floats in the workspace. SIMD lanes run along a row, and kernels work on whole panels of columns, so the
// storage reaches to the end of the last panel.
struct Matrix {
  float* data;
  int rows, columns;
  i64 row_stride;
  i64 column_stride = 1;  // only a bias and the left factor of a product may have another

  TILEWISE_INLINE float* at(int row, int column = 0) const { return data + row * row_stride + column * column_stride; }

  TILEWISE_INLINE Matrix rows_in(Interval part) const {
    return {at(part.begin), part.end - part.begin, columns, row_stride, column_stride};
  }
  TILEWISE_INLINE Matrix columns_in(Interval part) const {
    return {at(0, part.begin), rows, part.end - part.begin, row_stride, column_stride};
  }
  TILEWISE_INLINE Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

using Format = FloatType;

// Consecutive tokens of one head, in a caller's tensor. Strides count bytes.
struct Tokens {
  char* data;
  Format format;
  i64 token_stride, dim_stride;
};

// Tokens of one head, each at its own address, or null for zeros. The list goes on for kAhead more, which kernels only
// ask the cache for: the hardware cannot guess where a token lies, not even a head's stride apart.
struct Scattered {
  static constexpr int kAhead = 16;

  const char* const* tokens;
  Format format;
  i64 dim_stride;

  TILEWISE_INLINE Scattered from(int first) const { return {tokens + first, format, dim_stride}; }
};

// The state of the online softmax for whole panels of queries. Scores are unscaled, unless terms change them.
struct RunningSoftmax {
  float* maximum;
  float* sum;
  float* decay;  // what the last step did to all earlier weights

  TILEWISE_INLINE RunningSoftmax from(int first) const { return {maximum + first, sum + first, decay + first}; }
};

// What the backward pass knows of one query.
struct QueryTerms {
  float pivot;
  float log2_sum;
  float mean_d_weight;  // under the row's weights, less the gradient of lse
};

// What the score terms hold for each token along one side of a panel.
struct TokenTerms {
  const float* gate;    // alpha or delta
  const int* position;  // such that d is a query's less a key's
  const u32* noise;
};

struct PanelTerms {
  scores::Kinds kinds;
  scores::Factors factors;
  const float* alibi_slopes;  // for each column
  u32 drop_below;
  float kept_factor;
  Matrix bias;  // its strides may be 0
  TokenTerms rows, columns;
};

struct Kernels {
  // The columns that a product holds in registers. It divides kMaxPanel.
  int panel;
  // Up to this many rows, dot_tokens and add_tokens beat the products of panels. It is at most kMaxPanel.
  int narrow_rows;

  // to = factor * from, with a token in each row of the matrix or, if transposed, in each column. Loads fill the rest
  // of the last panel with zeros. A transposed token has at most kMaxBackwardDim dims.
  void (*load)(const Matrix& to, const Tokens& from, float factor);
  void (*load_transposed)(const Matrix& to, const Tokens& from, float factor);
  void (*store)(const Tokens& to, const Matrix& from, float factor);
  void (*store_transposed)(const Tokens& to, const Matrix& from, float factor);
  void (*gather)(const Matrix& to, const Scattered& from);
  // It moves blocks of 4 x 4, so both matrices need storage up to multiples of 4.
  void (*transpose)(const Matrix& to, const Matrix& from);

  // c = a b, and c = c * decay + a b with a decay for each column, or none if null.
  void (*multiply)(const Matrix& c, const Matrix& a, const Matrix& b);
  void (*multiply_add)(const Matrix& c, const Matrix& a, const Matrix& b, const float* decay);
  // The dot product of each column of a with that of b, rounded exactly as `multiply` would round it.
  void (*dot_columns)(float* dots, const Matrix& a, const Matrix& b);
  // sum += term. It touches whole vectors, not whole panels.
  void (*add)(const Matrix& sum, const Matrix& term);

  // dots = tokens rows^T, and out = out * decay + weights^T tokens with a decay for each row of it. Each token must
  // exist, and be contiguous up to the end of its last vector. `dots` may be transposed.
  void (*dot_tokens)(const Matrix& dots, const Scattered& tokens, const Matrix& rows);
  void (*add_tokens)(const Matrix& out, const Matrix& weights, const Scattered& tokens, const float* decay);

  // Divides each row by its sum, or clears it if that is zero. It touches whole vectors.
  void (*normalize)(const Matrix& out, const float* sums);

  // The rest take one panel. These two set hidden scores to -inf. A visible one has bit first_bit + column of
  // words[row], or bit first_bit + row of words[column].
  void (*hide_by_row)(const Matrix& scores, const u32* words, int first_bit);
  void (*hide_by_column)(const Matrix& scores, const u32* words, int first_bit);

  // Forward, with a query in each column: turns scores into 2^(rate * (score - maximum)).
  void (*softmax_step)(const Matrix& scores, const RunningSoftmax& softmax, float rate);

  // Backward, with a query in each row: turns scores into weights, and the gradient of weights into that of scores.
  void (*recompute_weights)(const Matrix& scores, const QueryTerms* queries, float rate);
  void (*softmax_gradient)(const Matrix& gradient, const Matrix& weights, const QueryTerms* queries);

  // Whether the scores of a panel all have weights below 2^log2_limit: forward, and backward.
  bool (*negligible_so_far)(const Matrix& scores, const RunningSoftmax& softmax, float rate, float log2_limit);
  bool (*negligible)(const Matrix& scores, const QueryTerms* queries, float rate, float log2_limit);

  // Turns products into scores, and keeps the derivative of the cap if `cap_slopes` has rows.
  void (*apply_terms)(const Matrix& products, const PanelTerms& terms, const Matrix& cap_slopes);
  // to = from, with dropout's zeros and its factor.
  void (*drop)(const Matrix& to, const Matrix& from, const PanelTerms& terms);

  // For the terms' gradients. The last adds to those of the gate's two factors, without the scale.
  void (*multiply_elements)(const Matrix& panel, const Matrix& factors);
  void (*add_row_sums)(float* sums, const Matrix& panel);
  void (*add_column_sums)(float* sums, const Matrix& panel);
  void (*gate_gradient)(float* of_rows, float* of_columns, const Matrix& d_products, const PanelTerms& terms);
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace tilewise::cpu
