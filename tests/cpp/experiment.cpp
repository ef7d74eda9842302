#include "experiment.h"

#include <iomanip>

namespace tilewise {

Tolerance tolerance_of(const Case& c) {
  if (c.device.kind == Device::Kind::cpu) return {0, 1e-5};
  return {2 * rounding_of(is_float8(c.dtype) ? DType::bfloat16 : c.dtype),
          1e-5 + c.terms.softcap.value_or(0) * 0x1p-11};
}

void expect_close(const char* name, const Array& array, const Sums& sums, Tolerance tolerance) {
  const std::vector<double>& expected = sums.values;
  double largest = 1;
  for (const double x : expected) largest = std::isfinite(x) ? std::max(largest, std::abs(x)) : largest;
  const DType dtype = array.tensor().dtype;
  const double rounding = rounding_of(dtype), of_subnormals = is_float8(dtype) ? decode(1, dtype) / 2 : 0;
  const std::vector<double> found = array.values();
  constexpr int kMostShown = 6;
  int wrong = 0;
  testing::Message shown;
  shown << std::setprecision(7);
  for (std::size_t i = 0; i < found.size(); ++i) {
    const double size = std::abs(expected[i]);
    const double allowed = std::max(rounding * size, of_subnormals) +
                           tolerance.of_terms * (size + 2.5 * std::sqrt(sums.squares[i])) +
                           tolerance.of_largest * largest;
    const bool same = found[i] == expected[i] || (std::isnan(found[i]) && std::isnan(expected[i]));
    if (same || (std::isfinite(expected[i]) && std::abs(found[i] - expected[i]) <= allowed)) continue;
    if (++wrong <= kMostShown)
      shown << "\n  at " << testing::PrintToString(array.index(i)) << ": " << found[i] << ", expected " << expected[i]
            << " +- " << allowed;
  }
  EXPECT_EQ(wrong, 0) << "of " << found.size() << " elements of " << name << shown;
}

void check(Experiment& e) {
  const Case& c = e.c;
  SCOPED_TRACE(testing::Message() << name_of(c.device) << ", " << name_of(c.dtype) << " and " << name_of(c.kv_dtype())
                                  << " to " << name_of(c.out_dtype()) << ", " << c.queries << " x " << c.keys << ", D "
                                  << c.head_dim << ", Dv " << c.value_dim << ", scale " << c.scale);
  e.run();
  const Expected expected = expected_of(e);
  Tolerance tolerance = tolerance_of(c);
  expect_close("out", e.out, expected.out, tolerance);
  expect_close("lse", e.lse, expected.lse, {0, tolerance.of_largest});
  if (!c.has_backward()) return;
  // A GPU rounds a float32 d_out for its products.
  if (c.device.kind != Device::Kind::cpu && c.out_dtype() != c.dtype) tolerance.of_largest += rounding_of(c.dtype);
  expect_close("dq", e.dq, expected.dq, tolerance);
  expect_close("dk", e.dk, expected.dk, tolerance);
  expect_close("dv", e.dv, expected.dv, tolerance);
  const Gradients asked = e.gradients();
  if (asked.d_bias) expect_close("d_bias", e.d_bias, expected.d_bias, tolerance);
  if (asked.d_alpha) expect_close("d_alpha", e.d_alpha, expected.d_alpha, tolerance);
  if (asked.d_delta) expect_close("d_delta", e.d_delta, expected.d_delta, tolerance);
  if (asked.d_sinks) expect_close("d_sinks", e.d_sinks, expected.d_sinks, tolerance);
}

void check(const Case& c) {
  Experiment e(c);
  check(e);
}

void check_skipping(Case c, int first, int end) {
  constexpr double kGap = 50;
  c.terms.skip_threshold = 1e-6;
  Experiment e(c);
  const auto gap = [&](int key) { return first <= key && key < end ? kGap : 0; };
  if (c.terms.bias) {
    e.bias.fill([&, old = e.bias.values()](Index at) { return old[e.bias.position(at)] - gap(at[3]); });
  } else {
    // Large values in k would magnify errors in dq, but these meet no weight.
    e.q.fill([&, old = e.q.values()](Index at) { return at[3] == 0 ? 1 : old[e.q.position(at)]; });
    e.k.fill(
        [&, old = e.k.values()](Index at) { return old[e.k.position(at)] - (at[3] == 0 ? gap(at[1]) / c.scale : 0); });
  }
  check(e);
  EXPECT_GT(e.counts.softmax_skipped, 0);
  EXPECT_LT(e.counts.softmax_skipped, e.counts.softmax_tested);
  EXPECT_EQ(e.counts.gate_tested, 0);
  EXPECT_EQ(e.counts.gate_skipped, 0);
}

}  // namespace tilewise
