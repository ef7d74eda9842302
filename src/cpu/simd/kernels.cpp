// Compiled once for each instruction set.
#include "cpu/kernels.h"

#include "cpu/simd/narrow.h"
#include "cpu/simd/products.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/terms.h"
#include "cpu/simd/transfer.h"

namespace tilewise::cpu::TILEWISE_ISA {

// A constant, so that none of this file's code runs before the CPU has been asked what it supports.
constinit const Kernels kKernels{.panel = kPanel,
                                 .narrow_rows = kNarrowRows,
                                 .load = load,
                                 .load_transposed = load_transposed,
                                 .store = store,
                                 .store_transposed = store_transposed,
                                 .gather = gather,
                                 .transpose = transpose,
                                 .multiply = multiply,
                                 .multiply_add = multiply_add,
                                 .dot_columns = dot_columns,
                                 .add = add,
                                 .dot_tokens = dot_tokens,
                                 .add_tokens = add_tokens,
                                 .normalize = normalize,
                                 .hide_by_row = hide_by_row,
                                 .hide_by_column = hide_by_column,
                                 .softmax_step = softmax_step,
                                 .recompute_weights = recompute_weights,
                                 .softmax_gradient = softmax_gradient,
                                 .negligible_so_far = negligible_so_far,
                                 .negligible = negligible,
                                 .apply_terms = apply_terms,
                                 .drop = drop,
                                 .multiply_elements = multiply_elements,
                                 .add_row_sums = add_row_sums,
                                 .add_column_sums = add_column_sums,
                                 .gate_gradient = gate_gradient};

}  // namespace tilewise::cpu::TILEWISE_ISA
