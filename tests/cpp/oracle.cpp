#include "oracle.h"

#include "scores/inputs.h"

namespace tilewise {
namespace {

double dot(const double* a, const double* b, int count) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

class Oracle {
 public:
  explicit Oracle(const Experiment& experiment) : e_(experiment), c_(experiment.c), terms_(experiment.c.terms) {}

  Expected expected() const {
    Expected all{Sums(out_.size()),  Sums(d_lse_.size()), Sums(q_.size()),     Sums(k_.size()),    Sums(v_.size()),
                 Sums(bias_.size()), Sums(alpha_.size()), Sums(delta_.size()), Sums(sinks_.size())};
    for (int row = 0; row < c_.batch * c_.heads * c_.queries; ++row) add_row(row, all);
    if (is_float8(c_.out_dtype())) {
      const double largest = decode(largest_bits(c_.out_dtype()), c_.out_dtype());
      for (double& x : all.out.values) x = std::clamp(x, -largest, largest);
    }
    return all;
  }

 private:
  struct Score {
    int key;
    double value;
    double by_product, by_gate;  // its derivatives by q . k and by alpha * delta
  };

  int kv_head(int h) const { return h / (c_.heads / c_.kv_heads); }
  Index key_index(const Place& place, int h, int j) const { return {place.key_batch, j, kv_head(h), 0}; }

  Score score(const Place& place, int b, int h, int i, int j) const {
    double x = dot(&q_[e_.q.position({b, i, h, 0})], &k_[e_.k.position(key_index(place, h, j))], c_.head_dim);
    x *= e_.q_descale.at(place.sequence, kv_head(h)) * e_.k_descale.at(place.sequence, kv_head(h));
    double gate_slope = 1;
    if (terms_.gate) {
      const double gate = alpha_[e_.alpha.position({b, i, h, 0})] * delta_[e_.delta.position(key_index(place, h, j))];
      const bool identity = terms_.gate == Gate::Activation::identity;
      x += identity ? gate : -std::log1p(std::exp(-gate));
      if (!identity) gate_slope = 1 / (1 + std::exp(gate));
    }
    double value = c_.scale * x, slope = c_.scale;
    if (const auto& cap = terms_.softcap) {
      slope /= std::pow(std::cosh(value / *cap), 2);
      value = *cap * std::tanh(value / *cap);
    }
    if (terms_.bias) value += bias_[bias_position(place, h, i, j)];
    if (terms_.alibi != TermChoice::Slopes::none) {
      const int first = terms_.alibi == TermChoice::Slopes::per_head ? 0 : place.sequence * c_.heads;
      value -= slopes_[first + h] * std::abs(place.aligned_key - j);
    }
    return {j, value, slope, slope * gate_slope};
  }

  std::size_t bias_position(const Place& place, int h, int i, int j) const {
    return e_.bias.position(broadcast_index(c_, e_.bias.shape(), {place.key_batch, h, i, j}));
  }

  // What dropout multiplies a weight by.
  double survival(const Place& place, int h, int j) const {
    if (terms_.dropout == 0) return 1;
    const u64 seed = *e_.seed;
    const scores::Inputs source{.seed = &seed};
    const mask::Slice slice{.sequence = place.sequence, .head = h};
    const u32 noise = scores::element_noise(source.noise(slice, false, place.position),
                                            source.noise(slice, true, place.key_position + j - place.first_key));
    return noise < std::floor(terms_.dropout * 0x1p32) ? 0 : 1 / (1 - terms_.dropout);
  }

  // The backward pass takes `out` as an input, so this reads the rounded one too.
  void add_row(int row, Expected& all) const {
    const int b = row / c_.queries / c_.heads, h = row / c_.queries % c_.heads, i = row % c_.queries;
    const std::size_t q_at = e_.q.position({b, i, h, 0}), out_at = e_.out.position({b, i, h, 0});
    const Place place = place_of(c_, b, i);
    const double sink = terms_.sinks && !place.is_padding ? sinks_[h] : -kInfinity;

    std::vector<Score> scores;
    double largest = sink;
    for (const int j : e_.keys_seen(b, h, i)) {
      const Score found = score(place, b, h, i, j);
      if (found.value != -kInfinity) scores.push_back(found);
      largest = std::max(largest, found.value);
    }
    const double of_sink = sink == -kInfinity ? 0 : std::exp(sink - largest);
    double sum = of_sink;
    for (const Score& score : scores) sum += std::exp(score.value - largest);
    all.lse.values[row] = largest + std::log(sum);

    const double mean = dot(&d_out_[out_at], &out_[out_at], c_.value_dim) - d_lse_[row];
    if (of_sink != 0) all.d_sinks.add(h, -mean * of_sink / sum);
    const double to_out = e_.v_descale.at(place.sequence, kv_head(h)) / e_.out_scale.at(place.sequence, kv_head(h));
    for (const auto& [j, value, by_product, by_gate] : scores) {
      const Index key = key_index(place, h, j);
      const std::size_t k_at = e_.k.position(key), v_at = e_.v.position(key);
      const double weight = std::exp(value - largest) / sum, kept = survival(place, h, j);
      const double d_score = weight * (kept * dot(&d_out_[out_at], &v_[v_at], c_.value_dim) - mean);
      all.out.add_multiple(out_at, kept * weight * to_out, &v_[v_at], c_.value_dim);
      if (!c_.has_backward()) continue;
      all.dv.add_multiple(v_at, kept * weight, &d_out_[out_at], c_.value_dim);
      all.dq.add_multiple(q_at, by_product * d_score, &k_[k_at], c_.head_dim);
      all.dk.add_multiple(k_at, by_product * d_score, &q_[q_at], c_.head_dim);
      if (terms_.bias) all.d_bias.add(bias_position(place, h, i, j), d_score);
      if (terms_.gate) {
        const std::size_t alpha_at = e_.alpha.position({b, i, h, 0}), delta_at = e_.delta.position(key);
        all.d_alpha.add(alpha_at, by_gate * d_score * delta_[delta_at]);
        all.d_delta.add(delta_at, by_gate * d_score * alpha_[alpha_at]);
      }
    }
  }

  const Experiment& e_;
  const Case& c_;
  const TermChoice& terms_;
  const std::vector<double> q_ = e_.q.values(), k_ = e_.k.values(), v_ = e_.v.values(), out_ = e_.out.values();
  const std::vector<double> d_out_ = e_.d_out.values(), d_lse_ = e_.d_lse.values();
  const std::vector<double> bias_ = e_.bias.values(), alpha_ = e_.alpha.values(), delta_ = e_.delta.values();
  const std::vector<double> sinks_ = e_.sinks.values(), slopes_ = e_.slopes.values();
};

}  // namespace

Expected expected_of(const Experiment& experiment) { return Oracle(experiment).expected(); }

}  // namespace tilewise
