// The two answers of leaves and programs, against plain loops. GPU kernels evaluate the same headers.
#include <gtest/gtest.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "built_plan.h"

namespace tilewise::mask {
namespace {

Rect any_rect(RandomMasks& random, Slice slice) {
  const auto span = [&](int length) {
    const int begin = random.pick(0, length - 1);
    const int most = 1 << random.pick(0, 8);
    return Interval{begin, min(length, begin + random.pick(1, most))};
  };
  return {span(slice.queries), span(slice.keys)};
}

template <int Words, class AnyProgram>
void expect_exact_columns(const AnyProgram& program, const Known& known, RandomMasks& random) {
  for (const Slice slice : random.slices()) {
    for (int key = 0; key < slice.keys + 2; ++key) {
      const int first = kWordBits * random.pick(0, slice.queries / kWordBits + 1);
      const Bits<Words> bits = column<Words>(program, slice, key, first);
      for (int bit = 0; bit < Words * kWordBits; ++bit) {
        const int query = first + bit;
        const bool visible = query < slice.queries && key < slice.keys && known.sees(slice, query, key);
        if (((bits.word[bit / kWordBits] >> bit % kWordBits & 1) != 0) == visible) continue;
        FAIL() << "sequence " << slice.sequence << ", head " << slice.head << ", query " << query << ", key " << key;
      }
    }
  }
}

// One kind of leaf or, after the last kind, expressions.
class AnyMask : public testing::TestWithParam<std::tuple<Arrangement, int>> {
 protected:
  template <class Check>
  static void for_each_mask(Check check) {
    const auto [arrangement, kind] = GetParam();
    const bool is_leaf = kind < RandomMasks::kKindsOfLeaf;
    for (unsigned trial = 0; trial < (is_leaf ? 8 : 24); ++trial) {
      SCOPED_TRACE(trial);
      RandomMasks random({.seed = 100 * kind + trial, .arrangement = arrangement});
      const Known known = is_leaf ? random.leaf(kind) : random.expression(random.pick(2, 5));
      check_mask(known.mask, random.shape(), Device{}, random.layout());
      check(BuiltPlan(known.mask, random.shape(), random.layout())->program, known, random);
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Kinds, AnyMask,
                         testing::Combine(testing::ValuesIn(kArrangements),
                                          testing::Range(0, RandomMasks::kKindsOfLeaf + 1)));
INSTANTIATE_TEST_SUITE_P(Caches, AnyMask,
                         testing::Combine(testing::ValuesIn(kCacheArrangements),
                                          testing::Range(0, RandomMasks::kKindsOfLeaf + 1)));

TEST_P(AnyMask, CoverIsNeverWronglyCertain) {
  for_each_mask([](const Program& program, const Known& known, RandomMasks& random) {
    for (const Slice slice : random.slices()) {
      for (int trial = 0; trial < 100 && slice.queries > 0 && slice.keys > 0; ++trial) {
        const Rect rect = any_rect(random, slice);
        const Cover claimed = cover(program, slice, rect);
        if (claimed.mixed()) continue;
        const Cover truth = true_cover(known, slice, rect);
        ASSERT_EQ(claimed.some_visible, truth.some_visible);
        ASSERT_EQ(claimed.some_hidden, truth.some_hidden);
      }
    }
  });
}

TEST_P(AnyMask, ColumnBitsAreExact) {
  for_each_mask([](const Program& program, const Known& known, RandomMasks& random) {
    expect_exact_columns<1>(program, known, random);
    expect_exact_columns<4>(program, known, random);
    expect_exact_columns<6>(program, known, random);
  });
}

TEST(FixedProgram, AgreesWithProgram) {
  for (unsigned seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(seed);
    RandomMasks random({.seed = seed});
    const Known known = (random.ranges(true) & random.table()) | (~random.ids() & random.prefixes()) |
                        (random.windows() & random.tiles() & random.elements());
    const BuiltPlan plan(known.mask, random.shape(), random.layout());
    using enum Op;
    FixedProgram<key_ranges, band, both, blocks, both, ids, invert, prefix, both, either, head_windows, bit_tiles, both,
                 dense, both, either>
        fixed{};
    std::vector<Op> ops;
    fixed.for_each_op([&](Op op) { ops.push_back(op); });
    ASSERT_EQ(ops, plan->program.ops);
    ASSERT_EQ(std::size(fixed.leaves), plan->program.leaves.size());
    std::ranges::copy(plan->program.leaves, fixed.leaves);

    expect_exact_columns<4>(fixed, known, random);
    for (const Slice slice : random.slices()) {
      const Rect rect = any_rect(random, slice);
      EXPECT_EQ(cover(fixed, slice, rect).some_visible, cover(plan->program, slice, rect).some_visible);
      EXPECT_EQ(cover(fixed, slice, rect).some_hidden, cover(plan->program, slice, rect).some_hidden);
    }
  }
}

TEST(Offsets, MayBeAsLargeAsALength) {
  constexpr int kTokens = 40;
  constexpr i64 kLast = kMaxLength - kTokens;
  const Shape shape{.batch = 1, .heads = 1, .kv_heads = 1, .queries = kTokens, .keys = kTokens};
  const Table sizes({1, 4}, DType::int64, false, {3, 9, kLast - 5, 2});
  const Table keep({1, 1, 2, 2}, DType::boolean, false, {0, 1, 0, 0});
  const Mask mask =
      window(kLast + 20, -kLast - 10) | head_windows(sizes.tensor()) | blocks(keep.tensor(), kLast + 7, kLast + 7);
  for (const Offsets offsets : {Offsets{kLast, 0}, {0, kLast}, {kLast, kLast}}) {
    check_mask(mask, shape, Device{}, {.offsets = offsets});
    const BuiltPlan plan(mask, shape, {.offsets = offsets});
    for (i64 j = offsets.key; j < offsets.key + kTokens; ++j) {
      const auto bits =
          column<2>(plan->program, plan->tiles.sequences.slice(0, 0), static_cast<int>(j - offsets.key), 0);
      for (int bit = 0; bit < kTokens; ++bit) {
        const i64 i = offsets.query + bit, d = i - j;
        const bool visible = (kLast + 10 <= d && d <= kLast + 20) || (d >= 0 && (j < 3 || d < 2)) ||
                             (kLast - 3 <= d && d < kLast + 6) || (i < kLast + 7 && j >= kLast + 7);
        ASSERT_EQ((bits.word[bit / kWordBits] >> bit % kWordBits & 1) != 0, visible) << i << ", " << j;
      }
    }
  }
}

TEST(Divisor, IsExactAtItsExtremes) {
  constexpr int kLargest = 1 << 30;
  std::vector<int> values{kMaxLength};
  for (int value = 1; value < 3000; ++value) values.push_back(value);
  for (int power = 1 << 12; power < kMaxLength; power *= 2) values.insert(values.end(), {power - 1, power, power + 1});
  for (const int value : values) {
    // The error grows with the dividend, and shows first just below a multiple.
    const int last_multiple = kLargest / value * value;
    for (const int x : {0, value - 1, value, last_multiple - 1, last_multiple, kLargest}) {
      ASSERT_EQ(Divisor::of(value).into(x), x / value) << x << " / " << value;
    }
  }
}

}  // namespace
}  // namespace tilewise::mask
