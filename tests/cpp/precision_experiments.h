// Experiments on float8, descales and output types, for the CPU and the emulated GPU alike. There each check costs a
// compile, so each covers several things at once. A target's dtype is the 16-bit one, wherever a case has one.
#pragma once

#include "cache_experiments.h"

namespace tilewise::precisions {

using caches::Named;
using caches::Target;
using Form = FactorChoice::Form;

constexpr DType kE4m3 = DType::float8_e4m3fn, kE5m2 = DType::float8_e5m2;

// 16-bit queries over float8 keys and values, with descales of three forms and both signs.
inline Case with_float8_kv(Case c, DType dtype, std::optional<DType> out_dtype = {}) {
  c.precision = {.kv_dtype = dtype,
                 .out_dtype = out_dtype,
                 .q_descale = {Form::per_sequence, 0.9},
                 .k_descale = {Form::per_both, -1.3},
                 .v_descale = {Form::per_head, 2.7}};
  return c;
}

inline Case with_float8(Case c, DType dtype, std::optional<DType> out_dtype = {}) {
  c.dtype = dtype;
  c = with_float8_kv(c, dtype, out_dtype);
  if (out_dtype == dtype) c.precision.out_scale = {Form::per_both, 0.07};
  return c;
}

inline Case with_float32_out(Case c) {
  c.precision.out_dtype = DType::float32;
  return c;
}

inline Case prefill(Target on) {
  return on({.batch = 2, .heads = 4, .kv_heads = 2, .queries = 70, .keys = 150, .head_dim = 32, .value_dim = 16});
}

// The descales change from run to run, and the kernel does not.
inline void batched(Target on) {
  Case c = with_float8(with_causal_mask(prefill(on)), kE4m3);
  check(c);
  c.precision = {};
  check(c);
  for (const double q_descale : {-0.6, 0.0}) {
    SCOPED_TRACE(q_descale);
    c.precision = {.q_descale = {Form::number, q_descale}, .v_descale = {Form::number, 5}};
    check(c);
  }
}

// With one head and few strips, a GPU splits them. The second out_scale saturates about a third of the output.
inline void float8_out_of_split_strips(Target on) {
  Case c = with_float8(on({.heads = 1, .queries = 130, .keys = 900, .head_dim = 16, .value_dim = 16}), kE4m3, kE4m3);
  check(c);
  c.precision.out_scale = {Form::number, -5e-4};
  check(c);
}

// The last tokens are padding, which has no descale.
inline void packed_sequences(Target on) {
  std::vector<int> queries{0, 37, 37, 170, 173}, keys{0, 37, 42, 190, 190};
  const Case c = on({.heads = 4,
                     .kv_heads = 2,
                     .queries = 180,
                     .keys = 200,
                     .head_dim = 16,
                     .value_dim = 16,
                     .layout = packed(queries, keys)});
  check(with_float8(with_causal_mask(c), kE5m2, kE5m2));
}

inline void odd_head_dims(Target on) {
  Case c = on({.queries = 40, .keys = 70, .head_dim = 21, .value_dim = 13});
  c.inputs = c.outputs = Strides::unaligned;
  check(with_float8(c, kE5m2, DType::float16));
  c.inputs = c.outputs = Strides::dims_first;
  check(with_float8(c, kE4m3, kE4m3));
}

// A softcap and a gate would show a descale that came after them.
inline void terms(Target on) {
  Case c = prefill(on);
  c.terms = {.bias = Index{1, 4, 70, 150},
             .bias_has_holes = true,
             .softcap = 2,
             .alibi = TermChoice::Slopes::per_head,
             .gate = Gate::Activation::logsigmoid,
             .sinks = true,
             .dtype = on.dtype};
  check(with_float8(with_causal_mask(c), kE4m3, DType::float32));
}

inline void prefill_over_a_cache(Target on) {
  Case c = prefill(on);
  c.cache.lengths = {131, 75};
  check(with_float8_kv(with_causal_mask(c), kE5m2));
}

inline Case decoding(Target on, int page_size) {
  return on({.batch = 3,
             .heads = 6,
             .kv_heads = 2,
             .queries = 1,
             .keys = 1104,
             .head_dim = 48,
             .value_dim = 32,
             .scale = 0.15,
             .cache = {.lengths = {13, 1091, 0}, .page_size = page_size}});
}

// The long sequence is split.
inline void few_queries(Target on) {
  check(with_float8_kv(decoding(on, 0), kE4m3));
  check(with_float8(decoding(on, 16), kE5m2, kE5m2));
}

inline void packed_queries_over_pages(Target on) {
  check(with_float8_kv(with_causal_mask(caches::mixed_chunks(on, 16)), kE4m3, DType::float32));
}

inline void indices_with_terms(Target on) {
  check(with_float8_kv(caches::windowed(caches::indexed(on, {2, 2, 3, 70}), 400), kE5m2));
}

inline void float32_out_and_backward(Target on) {
  Case c = with_float32_out(with_causal_mask(prefill(on)));
  c.terms.sinks = true;
  check(c);
}

inline void float32_out_of_few_queries(Target on) { check(with_float32_out(decoding(on, 16))); }

inline constexpr Named kExperiments[] = {{"Batched", batched},
                                         {"Float8OutOfSplitStrips", float8_out_of_split_strips},
                                         {"PackedSequences", packed_sequences},
                                         {"OddHeadDims", odd_head_dims},
                                         {"Terms", terms},
                                         {"PrefillOverACache", prefill_over_a_cache},
                                         {"FewQueries", few_queries},
                                         {"PackedQueriesOverPages", packed_queries_over_pages},
                                         {"IndicesWithTerms", indices_with_terms},
                                         {"Float32OutAndBackward", float32_out_and_backward},
                                         {"Float32OutOfFewQueries", float32_out_of_few_queries}};

}  // namespace tilewise::precisions
