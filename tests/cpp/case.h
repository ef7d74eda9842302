// One call of both passes: its description, and its tensors.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <random>

#include "array.h"
#include "on_device.h"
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
};

// Where a query of the tensors lies in its sequence.
struct Place {
  bool is_padding;
  int sequence;
  int first_key, end_key;      // in the tensors
  int position, key_position;  // of the query and of `first_key`, in the whole sequence
  int aligned_key;             // the key at d = 0, in the tensors
};

inline Place place_of(const Case& c, int batch, int query) {
  if (const auto& offsets = c.layout.offsets) {
    const int position = query + static_cast<int>(offsets->query), key_position = static_cast<int>(offsets->key);
    return {false, batch, 0, c.keys, position, key_position, position - key_position};
  }
  if (!c.layout.packing) return {false, batch, 0, c.keys, query, 0, query + c.keys - c.queries};
  const auto at = [](const Tensor& sums, int index) {
    const auto size = static_cast<std::int64_t>(size_of(sums.dtype));
    std::int64_t value = 0;
    std::memcpy(&value, static_cast<const char*>(sums.data) + index * sums.strides[0] * size, size);  // little-endian
    return static_cast<int>(value);
  };
  const auto& [queries, keys] = *c.layout.packing;
  for (int s = 0; s < c.layout.packing->sequences(); ++s) {
    if (query >= at(queries, s + 1)) continue;
    return {false,
            s,
            at(keys, s),
            at(keys, s + 1),
            query - at(queries, s),
            0,
            query + at(keys, s + 1) - at(queries, s + 1)};
  }
  return {.is_padding = true};
}

// The element of a bias that serves a score.
inline Index bias_index(const Case& c, const Index& shape, const Index& score) {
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

// The tensors of a case, with random inputs.
struct Experiment {
  explicit Experiment(const Case& setup) : c(setup) {
    std::mt19937 random(1);
    std::normal_distribution<double> normal;
    for (Array* input : {&q, &k, &v, &d_out, &d_lse, &bias, &delta}) input->fill([&](Index) { return normal(random); });
    alpha.fill([&](Index) { return 2 * normal(random); });
    slopes.fill([&](Index) { return std::abs(normal(random)) / 32; });
    sinks.fill([&](Index) { return 3 + normal(random); });
    if (c.terms.bias_has_holes) make_holes_in_bias(random);
  }

  void make_holes_in_bias(std::mt19937& random) {
    std::vector<double> values = bias.values();
    std::vector<bool> seen(values.size());
    for (int row = 0; row < c.batch * c.heads * c.queries; ++row) {
      const int b = row / c.queries / c.heads, h = row / c.queries % c.heads, i = row % c.queries;
      const Place place = place_of(c, b, i);
      for (int j = place.first_key; j < place.end_key; ++j) {
        if (c.visible(b, h, i, j)) seen[bias.position(bias_index(c, bias.shape(), {b, h, i, j}))] = true;
      }
    }
    bias.fill([&](Index at) {
      return !seen[bias.position(at)]           ? kNan
             : at[2] == 5 || random() % 16 == 0 ? -kInfinity
                                                : values[bias.position(at)];
    });
  }

  ScoreTerms score_terms() const {
    const TermChoice& choice = c.terms;
    ScoreTerms terms{.softcap = choice.softcap, .skip_threshold = choice.skip_threshold};
    if (choice.bias) terms.bias = bias.tensor();
    if (choice.sinks) terms.sinks = sinks.with_rank(1);
    if (choice.gate) terms.gate = Gate{alpha.rows(), delta.rows(), *choice.gate};
    if (choice.alibi != TermChoice::Slopes::none) {
      terms.alibi_slopes = slopes.with_rank(choice.alibi == TermChoice::Slopes::per_head ? 1 : 2);
    }
    if (choice.dropout > 0) {
      terms.dropout = Dropout{choice.dropout, Tensor::contiguous(seed.get(), DType::int64, {1}, c.device)};
    }
    return terms;
  }

  Gradients gradients() const {
    Gradients all{d_out.tensor(), d_lse.rows(), dq.tensor(), dk.tensor(), dv.tensor()};
    if (c.terms.bias && c.terms.d_bias) all.d_bias = d_bias.tensor();
    if (c.terms.sinks && c.terms.d_sinks) all.d_sinks = d_sinks.with_rank(1);
    if (c.terms.gate && c.terms.d_alpha) all.d_alpha = d_alpha.rows();
    if (c.terms.gate && c.terms.d_delta) all.d_delta = d_delta.rows();
    return all;
  }

  Problem problem() const {
    return {q.tensor(),
            k.tensor(),
            v.tensor(),
            {.mask = on(c.device, c.mask),
             .scale = c.scale,
             .layout = on(c.device, c.layout),
             .deterministic = c.deterministic,
             .terms = score_terms()}};
  }

  void run(int threads = 2) {
    const Problem problem = this->problem();
    Outputs outputs{out.tensor(), lse.rows(), normalizers.tensor()};
    if (c.terms.skip_threshold) outputs.tile_counts = Tensor::contiguous(&counts, DType::int64, {4}, c.device);
    const Gradients gradients = this->gradients();
    forward(problem, outputs, Workspace(forward_workspace_bytes(problem, outputs, threads)).resources(threads));
    backward(problem, outputs, gradients,
             Workspace(backward_workspace_bytes(problem, outputs, gradients, threads)).resources(threads));
  }

  Case c;
  Array q{{c.batch, c.queries, c.heads, c.head_dim}, c.dtype, c.inputs, c.device};
  Array k{{c.batch, c.keys, c.kv_heads, c.head_dim}, c.dtype, c.inputs, c.device};
  Array v{{c.batch, c.keys, c.kv_heads, c.value_dim}, c.dtype, c.inputs, c.device};
  Array d_out{{c.batch, c.queries, c.heads, c.value_dim}, c.dtype, c.inputs, c.device};
  Array d_lse{{c.batch, c.heads, c.queries, 1}, DType::float32, Strides::contiguous, c.device};
  Array out{{c.batch, c.queries, c.heads, c.value_dim}, c.dtype, c.outputs, c.device};
  Array lse{{c.batch, c.heads, c.queries, 1}, DType::float32, Strides::contiguous, c.device};
  Array normalizers{{c.batch, c.heads, c.queries, 2}, DType::float32, Strides::contiguous, c.device};
  Array dq{{c.batch, c.queries, c.heads, c.head_dim}, c.dtype, c.outputs, c.device};
  Array dk{{c.batch, c.keys, c.kv_heads, c.head_dim}, c.dtype, c.outputs, c.device};
  Array dv{{c.batch, c.keys, c.kv_heads, c.value_dim}, c.dtype, c.outputs, c.device};

  // Those of a term that is off are empty.
  Array bias = term(c.terms.bias.has_value(), c.terms.bias.value_or(Index{}));
  Array alpha = term(c.terms.gate.has_value(), {c.batch, c.queries, c.heads, 1});
  Array delta = term(c.terms.gate.has_value(), {c.batch, c.keys, c.kv_heads, 1});
  Array sinks = term(c.terms.sinks, {c.heads, 1, 1, 1});
  Array slopes = c.terms.alibi == TermChoice::Slopes::per_sequence
                     ? term(true, {c.layout.packing ? c.layout.packing->sequences() : c.batch, c.heads, 1, 1})
                     : term(c.terms.alibi == TermChoice::Slopes::per_head, {c.heads, 1, 1, 1});
  Array d_bias = gradient_of(bias), d_alpha = gradient_of(alpha), d_delta = gradient_of(delta);
  Array d_sinks = gradient_of(sinks);
  std::unique_ptr<std::uint64_t> seed = std::make_unique<std::uint64_t>(0x8123456789ABCDEF);
  TileCounts counts{-1, -1, -1, -1};

 private:
  Array term(bool on, Index shape) const { return {on ? shape : Index{}, c.terms.dtype, c.terms.strides, c.device}; }
  Array gradient_of(const Array& term) const { return {term.shape(), c.terms.dtype, Strides::contiguous, c.device}; }
};

}  // namespace tilewise
