// The sm80 kernels on caches and indices.
#include <gtest/gtest.h>

#include <limits>

#include "cache_experiments.h"
#include "stand_ins/gpus.h"

namespace tilewise::emulator {
namespace {

constexpr caches::Target kCacheTarget{kSm80, DType::bfloat16};

class EmulatedCaches : public testing::TestWithParam<caches::Named> {};

TEST_P(EmulatedCaches, MatchTheReference) { GetParam().run(kCacheTarget); }

INSTANTIATE_TEST_SUITE_P(, EmulatedCaches, testing::ValuesIn(caches::kExperiments), testing::PrintToStringParamName());

// It has keys of its own, but no entry in the indices. A threshold's scouts must not look there either.
TEST(EmulatedPadding, HasNoIndices) {
  std::vector<int> queries{0, 3}, keys{0, 600};
  Case c = kCacheTarget(
      {.queries = 5, .keys = 640, .head_dim = 8, .value_dim = 8, .indices = Index{1, 1, 1, 512}, .forward_only = true});
  c.layout = packed(queries, keys);
  c.terms.skip_threshold = 1e-6;
  check(c);
}

// ---- Values that nobody has checked. AddressSanitizer checks the addresses, and these tests reuse the kernels above.

constexpr int kLeastInt = std::numeric_limits<int>::min(), kGreatestInt = std::numeric_limits<int>::max();

TEST(EmulatedUncheckedCaches, LengthsAreClamped) {
  for (const int page_size : {0, 3}) {
    Case c = caches::one_long_among_short(kCacheTarget, page_size);
    c.keys = 300;
    c.cache.lengths = {300, 0, 300};
    Experiment e(with_causal_mask(c));
    e.lengths.values = {301, kLeastInt, kGreatestInt};
    check(e);
  }
}

TEST(EmulatedUncheckedCaches, KeysWithoutAPageAreZeros) {
  for (const Case& c : {with_causal_mask(caches::mixed_chunks(kCacheTarget, 16)),
                        caches::indexed_chunks(kCacheTarget, {7, 2, 1, 75})}) {
    Experiment e(c);
    const int size = c.cache.page_size, pages = e.k_pages.shape()[0];
    const auto is_lost = [](int entry) { return entry % 3 == 0; };
    for (int entry = 0; entry < std::ssize(e.page_table.values); ++entry) {
      if (is_lost(entry)) e.page_table.values[entry] = std::array{-1, pages, kLeastInt, kGreatestInt}[entry % 4];
    }
    for (Array* input : {&e.k, &e.v}) {
      input->fill([&, old = input->values()](Index at) {
        return is_lost((at[0] * c.keys + at[1]) / size) ? 0 : old[input->position(at)];
      });
    }
    check(e);
  }
}

void expect_written(const Experiment& e) {
  for (const Array* result : {&e.out, &e.lse}) {
    EXPECT_TRUE(std::ranges::none_of(result->values(), [](double x) { return std::isnan(x); }));
  }
}

TEST(EmulatedUncheckedCaches, IndicesMayRepeatOrLieAnywhere) {
  Case c = caches::indexed(kCacheTarget, {2, 2, 3, 70});
  c.terms.bias_has_holes = false;
  Experiment e(caches::windowed(c, 400));
  for (std::size_t i = 0; i < e.indices.values.size(); ++i) {
    e.indices.values[i] = std::array{kLeastInt, 7, kGreatestInt, 7, 489, 490, 500}[i % 7];
  }
  e.run();
  expect_written(e);
}

TEST(EmulatedUncheckedCaches, QueriesStayInsideWhateverTheirOrigins) {
  Experiment e(caches::mixed_chunks(kCacheTarget, 16));
  e.query_origins.values = {9, 40, kLeastInt, 41, 30, 44, kGreatestInt, 100};
  e.run();
  expect_written(e);
}

}  // namespace
}  // namespace tilewise::emulator
