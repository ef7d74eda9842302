// Attention and its gradients by their formulas, to check tilewise against.
#pragma once

#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

using Floats = std::vector<float>;  // [tokens, heads, dim]

struct Inputs {
  int tokens, heads, dim;
  Floats q, k, v, d_out;
};

struct Results {
  Floats out, dq, dk, dv;
};

inline Results plain_attention(const Inputs& in, const std::function<bool(int query, int key)>& sees) {
  const Floats zeros(in.q.size());
  Results results{zeros, zeros, zeros, zeros};
  const double scale = 1 / std::sqrt(in.dim);

  for (int head = 0; head < in.heads; ++head) {
    const auto row = [&](auto& x, int token) { return &x[(token * in.heads + head) * in.dim]; };
    const auto dot = [&](const float* x, const float* y) { return std::inner_product(x, x + in.dim, y, 0.0); };
    const auto add = [&](float* sum, double factor, const float* x) {
      for (int d = 0; d < in.dim; ++d) sum[d] += factor * x[d];
    };

    for (int i = 0; i < in.tokens; ++i) {
      std::vector<double> weights(in.tokens);
      for (int j = 0; j < in.tokens; ++j)
        weights[j] = sees(i, j) ? std::exp(scale * dot(row(in.q, i), row(in.k, j))) : 0;
      const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
      for (double& weight : weights) weight /= total;
      for (int j = 0; j < in.tokens; ++j) add(row(results.out, i), weights[j], row(in.v, j));

      const double mean_d_weight = dot(row(in.d_out, i), row(results.out, i));
      for (int j = 0; j < in.tokens; ++j) {
        const double d_score = weights[j] * (dot(row(in.d_out, i), row(in.v, j)) - mean_d_weight);
        add(row(results.dq, i), scale * d_score, row(in.k, j));
        add(row(results.dk, j), scale * d_score, row(in.q, i));
        add(row(results.dv, j), weights[j], row(in.d_out, i));
      }
    }
  }
  return results;
}
