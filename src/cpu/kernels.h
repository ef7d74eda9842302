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

constexpr int kMaxHeadDim = 256;
constexpr int kMaxLanes = 16;
constexpr int kMinPanel = 8;
constexpr int kMaxPanel = kWordBits;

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

using Format = scores::FloatType;

// Consecutive tokens of one head, in a caller's tensor. Strides count bytes.
struct Tokens {
  char* data;
  Format format;
  i64 token_stride, dim_stride;
};

// The state of the online softmax for one panel of queries. Scores are unscaled, unless terms change them.
struct RunningSoftmax {
  float maximum[kMaxPanel];
  float sum[kMaxPanel];
  float decay[kMaxPanel];  // what the last step did to all earlier weights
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
  float alibi_slope;
  u32 drop_below;
  float kept_factor;
  Matrix bias;  // its strides may be 0
  TokenTerms rows, columns;
};

struct Kernels {
  // The columns that a product holds in registers. It divides kMaxPanel.
  int panel;

  // to = factor * from, with a token in each row of the matrix or, if transposed, in each column. Loads fill the rest
  // of the last panel with zeros.
  void (*load)(const Matrix& to, const Tokens& from, float factor);
  void (*load_transposed)(const Matrix& to, const Tokens& from, float factor);
  void (*store)(const Tokens& to, const Matrix& from, float factor);
  void (*store_transposed)(const Tokens& to, const Matrix& from, float factor);

  // c = a b, and c = c * decay + a b with a decay for each column, or none if null.
  void (*multiply)(const Matrix& c, const Matrix& a, const Matrix& b);
  void (*multiply_add)(const Matrix& c, const Matrix& a, const Matrix& b, const float* decay);
  // The dot product of each column of a with that of b, rounded exactly as `multiply` would round it.
  void (*dot_columns)(float* dots, const Matrix& a, const Matrix& b);
  // sum += term. It touches whole vectors, not whole panels.
  void (*add)(const Matrix& sum, const Matrix& term);

  // The rest take one panel. These two set hidden scores to -inf. A visible one has bit first_bit + column of
  // words[row], or bit first_bit + row of words[column].
  void (*hide_by_row)(const Matrix& scores, const u32* words, int first_bit);
  void (*hide_by_column)(const Matrix& scores, const u32* words, int first_bit);

  // Forward, with a query in each column: turns scores into 2^(rate * (score - maximum)), and at last divides by sums.
  void (*softmax_step)(const Matrix& scores, RunningSoftmax& softmax, float rate);
  void (*normalize)(const Matrix& out, const RunningSoftmax& softmax);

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
