// One call of both passes: its description, and its tensors.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <random>
#include <vector>

#include "array.h"
#include "on_device.h"
#include "tables.h"
#include "tilewise/attention.h"

namespace tilewise {

// The score terms of a case, in any subset. Their tensors are random.
struct TermChoice {
  std::optional<Index> bias;    // its shape
  bool bias_has_holes = false;  // some -inf, and NaN wherever the mask hides it
  std::optional<double> softcap;
  enum class Slopes { none, per_head, per_sequence } alibi = Slopes::none;
  std::optional<Gate::Activation> gate;
  bool sinks = false;
  double dropout = 0;

  // The oracle drops nothing, so `check` needs one whose effect is below its tolerance.
  std::optional<double> skip_threshold;

  DType dtype = DType::float32;
  Strides strides = Strides::contiguous;
  bool d_bias = true, d_sinks = true, d_alpha = true, d_delta = true;  // asked for, if the term is on
};

// A case with a cache has room for `keys` in each sequence, a whole number of pages. Slots past a length hold NaN.
struct CacheChoice {
  std::vector<int> lengths;  // none if empty
  int page_size = 0;         // not paged if 0
  std::vector<int> queries;  // of each sequence, if they are packed; the case's others are padding
};

// A descale or out_scale. The entries of a tensor lie around `value`, and every third has the other sign.
struct FactorChoice {
  enum class Form { none, number, per_sequence, per_head, per_both } form = Form::none;
  double value = 1;
};

struct PrecisionChoice {
  std::optional<DType> kv_dtype, out_dtype;
  FactorChoice q_descale, k_descale, v_descale, out_scale;
};

struct Case {
  int batch = 1, heads = 2, kv_heads = 1, queries = 150, keys = 170, head_dim = 20, value_dim = 12;
  DType dtype = DType::float32;
  Strides inputs = Strides::contiguous, outputs = Strides::contiguous;
  double scale = 0.25;
  Mask mask;
  Layout layout;
  std::function<bool(int batch, int head, int i, int j)> visible = [](int, int, int, int) { return true; };
  Device device;
  bool deterministic = false;
  TermChoice terms;
  CacheChoice cache;
  PrecisionChoice precision;
  std::optional<Index> indices;  // their shape; they are random, and some are out of range
  bool v_is_view_of_k = false;
  bool forward_only = false;

  bool is_paged() const { return cache.page_size > 0; }
  bool packs_queries_over_cache() const { return !cache.queries.empty(); }
  bool has_cache() const { return !cache.lengths.empty() || is_paged() || packs_queries_over_cache(); }
  bool has_backward() const {
    return !forward_only && !is_paged() && !packs_queries_over_cache() && head_dim <= 256 && !is_float8(kv_dtype());
  }
  DType kv_dtype() const { return precision.kv_dtype.value_or(dtype); }
  DType out_dtype() const { return precision.out_dtype.value_or(is_float8(dtype) ? DType::bfloat16 : dtype); }
  int key_batch() const { return packs_queries_over_cache() ? static_cast<int>(cache.queries.size()) : batch; }
  int sequences() const { return layout.packing ? layout.packing->sequences() : key_batch(); }
  int length(int sequence) const { return !cache.lengths.empty() ? cache.lengths[sequence] : keys; }
};

// Where a query of the tensors lies in its sequence.
struct Place {
  bool is_padding;
  int sequence;
  int first_key, end_key;      // in the tensors
  int position, key_position;  // of the query and of `first_key`, in the whole sequence
  int aligned_key;             // the key at d = 0, in the tensors
  int key_batch;               // the batch entry of its keys
};

inline Place place_in_own_entry(const Case& c, int sequence, int query, int queries) {
  return {false, sequence, 0, c.length(sequence), query, 0, query + c.length(sequence) - queries, sequence};
}

inline Place place_of(const Case& c, int batch, int query) {
  if (c.packs_queries_over_cache()) {
    for (int s = 0; s < c.sequences(); query -= c.cache.queries[s++]) {
      if (query < c.cache.queries[s]) return place_in_own_entry(c, s, query, c.cache.queries[s]);
    }
    return {.is_padding = true};
  }
  if (const auto& offsets = c.layout.offsets) {
    const int position = query + static_cast<int>(offsets->query), key_position = static_cast<int>(offsets->key);
    return {false, batch, 0, c.keys, position, key_position, position - key_position, batch};
  }
  if (!c.layout.packing) return place_in_own_entry(c, batch, query, c.queries);
  const auto at = [](const Tensor& sums, int index) {
    const auto size = static_cast<std::int64_t>(size_of(sums.dtype));
    std::int64_t value = 0;
    std::memcpy(&value, static_cast<const char*>(sums.data) + index * sums.strides[0] * size, size);  // little-endian
    return static_cast<int>(value);
  };
  const auto& [queries, keys] = *c.layout.packing;
  for (int s = 0; s < c.layout.packing->sequences(); ++s) {
    if (query >= at(queries, s + 1)) continue;
    return {
        false, s, at(keys, s), at(keys, s + 1), query - at(queries, s), 0, query + at(keys, s + 1) - at(queries, s + 1),
        0};
  }
  return {.is_padding = true};
}

// The element of a tensor like the bias that serves a score, whose batch entry is that of its key.
inline Index broadcast_index(const Case& c, const Index& shape, const Index& score) {
  return {score[0] % shape[0], score[1] * shape[1] / c.heads, score[2] % shape[2], score[3] % shape[3]};
}

// The case must have its layout.
inline Case with_causal_mask(Case c) {
  c.mask = causal();
  c.visible = [c](int batch, int, int i, int j) { return j <= place_of(c, batch, i).aligned_key; };
  return c;
}

// Of exactly its size, and full of NaN.
class Workspace {
 public:
  explicit Workspace(std::size_t bytes)
      : memory_(std::aligned_alloc(Resources::kAlignment, bytes), std::free), bytes_(bytes) {
    std::memset(memory_.get(), 0xFF, bytes);
  }

  Resources resources(int threads = 1) const {
    return {.workspace = memory_.get(), .workspace_bytes = bytes_, .threads = threads};
  }

 private:
  std::unique_ptr<void, void (*)(void*)> memory_;
  std::size_t bytes_;
};

// A FactorChoice with its values. A tensor has gaps, so that both its strides matter.
class FactorValues {
 public:
  FactorValues(const Case& c, FactorChoice choice)
      : choice_(choice),
        array_({has(Form::per_sequence) ? c.sequences() : 1, has(Form::per_head) ? c.kv_heads : 1, 1, 1},
               DType::float32, Strides::gaps, c.device) {
    array_.fill([&](Index at) {
      const std::size_t entry = array_.position(at);
      return choice.value * (entry % 3 == 1 ? -1 : 1) * (1 - 0.11 * static_cast<double>(entry % 5));
    });
    values_ = array_.values();
  }

  std::optional<Factor> factor() const {
    if (choice_.form == Form::none) return std::nullopt;
    return choice_.form == Form::number ? Factor(choice_.value) : Factor(array_.with_rank(2));
  }

  double at(int sequence, int kv_head) const {
    return values_[array_.position({sequence % array_.shape()[0], kv_head % array_.shape()[1], 0, 0})];
  }

 private:
  using Form = FactorChoice::Form;

  bool has(Form axis) const { return choice_.form == axis || choice_.form == Form::per_both; }

  FactorChoice choice_;
  Array array_;
  std::vector<double> values_;
};

// The tensors of a case, with random inputs.
struct Experiment {
  explicit Experiment(const Case& setup);

  // The keys that a query sees, in the tensors.
  std::vector<int> keys_seen(int b, int h, int i) const;

  ScoreTerms score_terms() const;
  Gradients gradients() const;
  Layout layout() const;
  Problem problem() const;
  void run(int threads = 2);

  Case c;
  Array q{{c.batch, c.queries, c.heads, c.head_dim}, c.dtype, c.inputs, c.device};
  Array k{{c.key_batch(), c.keys, c.kv_heads, c.head_dim}, c.kv_dtype(), c.inputs, c.device};
  Array v{{c.key_batch(), c.keys, c.kv_heads, c.value_dim}, c.kv_dtype(), c.inputs, c.device};
  Array d_out{{c.batch, c.queries, c.heads, c.value_dim}, c.out_dtype(), c.inputs, c.device};
  Array d_lse{{c.batch, c.heads, c.queries, 1}, DType::float32, Strides::contiguous, c.device};
  Array out{{c.batch, c.queries, c.heads, c.value_dim}, c.out_dtype(), c.outputs, c.device};
  Array lse{{c.batch, c.heads, c.queries, 1}, DType::float32, Strides::contiguous, c.device};
  Array normalizers{{c.batch, c.heads, c.queries, 2}, DType::float32, Strides::contiguous, c.device};
  Array dq{{c.batch, c.queries, c.heads, c.head_dim}, c.dtype, c.outputs, c.device};
  Array dk{{c.key_batch(), c.keys, c.kv_heads, c.head_dim}, c.dtype, c.outputs, c.device};
  Array dv{{c.key_batch(), c.keys, c.kv_heads, c.value_dim}, c.dtype, c.outputs, c.device};

  FactorValues q_descale{c, c.precision.q_descale}, k_descale{c, c.precision.k_descale};
  FactorValues v_descale{c, c.precision.v_descale}, out_scale{c, c.precision.out_scale};

  // Those of a term that is off are empty.
  Array bias = term(c.terms.bias.has_value(), c.terms.bias.value_or(Index{}));
  Array alpha = term(c.terms.gate.has_value(), {c.batch, c.queries, c.heads, 1});
  Array delta = term(c.terms.gate.has_value(), {c.key_batch(), c.keys, c.kv_heads, 1});
  Array sinks = term(c.terms.sinks, {c.heads, 1, 1, 1});
  Array slopes = c.terms.alibi == TermChoice::Slopes::per_sequence
                     ? term(true, {c.sequences(), c.heads, 1, 1})
                     : term(c.terms.alibi == TermChoice::Slopes::per_head, {c.heads, 1, 1, 1});
  Array d_bias = gradient_of(bias), d_alpha = gradient_of(alpha), d_delta = gradient_of(delta);
  Array d_sinks = gradient_of(sinks);
  std::unique_ptr<std::uint64_t> seed = std::make_unique<std::uint64_t>(0x8123456789ABCDEF);
  TileCounts counts{-1, -1, -1, -1};

  // Tests and the oracle see k, v and delta by position. A paged call gets these copies, which `run` makes.
  Array k_pages = pages_for(k, c.inputs), v_pages = pages_for(v, c.inputs),
        delta_pages = pages_for(delta, c.terms.strides);
  Table page_table = Table::zeros(std::array{c.key_batch(), c.is_paged() ? c.keys / c.cache.page_size : 0});
  std::vector<int> entry_of_page;  // in the table, or -1
  Table lengths = Table::list(c.cache.lengths);
  Table query_origins = Table::sums(c.cache.queries);
  Table indices = Table::zeros(c.indices.value_or(Index{}));

 private:
  void for_each_score(const std::function<void(Index)>& visit) const;
  void draw_indices(Index shape, std::mt19937& random);
  void spoil_unused_slots();
  void deal_pages(std::mt19937& random);
  void copy_to_pages(const Array& from, Array& pages) const;
  void make_holes_in_bias(std::mt19937& random);

  Array pages_for(const Array& array, Strides strides) const {
    const auto [sequences, keys, heads, width] = array.shape();
    const int size = c.cache.page_size;
    return {size == 0 ? Index{} : Index{sequences * keys / size + 2, size, heads, width}, array.tensor().dtype, strides,
            c.device};
  }
  Array term(bool on, Index shape) const { return {on ? shape : Index{}, c.terms.dtype, c.terms.strides, c.device}; }
  Array gradient_of(const Array& term) const { return {term.shape(), c.terms.dtype, Strides::contiguous, c.device}; }
};

}  // namespace tilewise
