// What Problem, plans and append_kv say of bad caches and indices.
#include <gtest/gtest.h>

#include <deque>
#include <vector>

#include "built_plan.h"
#include "throws.h"
#include "tilewise/cache.h"

namespace tilewise::mask {
namespace {

// Two sequences of one query, with room for 12 keys each: in 6 pages of 4, or contiguous.
class CacheChecks : public testing::Test {
 protected:
  using Sizes = std::initializer_list<std::int64_t>;

  Tensor ints(Sizes shape, const std::vector<i64>& values) {
    return tables_.emplace_back(shape, DType::int64, false, values).tensor();
  }

  Tensor zeros(Sizes shape, DType dtype = DType::float32) {
    const std::vector<i64> values(Tensor::contiguous(nullptr, dtype, shape).elements());
    return tables_.emplace_back(shape, dtype, false, values).tensor();
  }

  Layout contiguous(const std::vector<i64>& lengths) { return {.cache = Cache{ints({std::ssize(lengths)}, lengths)}}; }

  Layout paged(const std::vector<i64>& lengths, const std::vector<i64>& table = {0, 1, 2, 3, 4, 5}) {
    return {.cache = Cache{ints({2}, lengths), ints({2, 3}, table)}};
  }

  Problem problem(const Options& options) {
    const Cache cache = options.layout.cache.value_or(Cache{});
    const Tensor k = cache.page_table ? zeros({6, 4, 2, 8}) : zeros({2, 12, 2, 8});
    return {cache.cu_seqlens_q ? zeros({1, 3, 4, 8}) : zeros({2, 1, 4, 8}), k, k, options};
  }

  template <class Error = ValueError>
  testing::AssertionResult says(std::string_view start, const Options& options) {
    return throws<Error>(start, [&] { problem(options); });
  }

  testing::AssertionResult append_says(std::string_view start, const Layout& layout, Sizes shape = {2, 2, 2, 8}) {
    const Tensor room = problem({.layout = layout.is_paged() ? paged({0, 0}) : Layout{}}).k();
    return throws<ValueError>(start,
                              [&] { append_kv(room, room, zeros(shape), zeros(shape), layout.cache.value(), {}); });
  }

  std::deque<Table> tables_;
};

TEST_F(CacheChecks, Shapes) {
  EXPECT_TRUE(says("kv_lengths has shape [3]; expected [B] = [2]", {.layout = contiguous({1, 1, 1})}));
  EXPECT_TRUE(says<TypeError>("kv_lengths has dtype float32", {.layout = {.cache = Cache{zeros({2})}}}));
  EXPECT_TRUE(says("page_table has shape [6]", {.layout = {.cache = Cache{{}, zeros({6}, DType::int32)}}}));
  EXPECT_TRUE(says("kv_indices has shape [2, 4, 1, 3]", {.layout = {.indices = zeros({2, 4, 1, 3}, DType::int32)}}));
  EXPECT_TRUE(
      says("q_offset and k_offset are given with kv_lengths", {.layout = {.offsets = Offsets{}, .cache = Cache{}}}));
  EXPECT_TRUE(says("k has batch 2; expected an entry for each of the 3 sequences",
                   {.layout = {.cache = Cache{.cu_seqlens_q = ints({4}, {0, 1, 2, 3})}}}));
  EXPECT_TRUE(says("gate: delta has shape [2, 12, 2]; expected [pages, page_size, Hkv] = [6, 4, 2]",
                   {.layout = paged({1, 1}), .terms = {.gate = Gate{zeros({2, 1, 4}), zeros({2, 12, 2})}}}));
}

TEST_F(CacheChecks, OverACacheOnlyWhatHasAnEntryPerQueryIsPacked) {
  Layout layout{.cache = Cache{ints({2}, {5, 12}), {}, ints({3}, {0, 1, 3})}};
  for (const Tensor& bias : {zeros({2, 4, 1, 12}), zeros({1, 4, 3, 12})}) {
    EXPECT_EQ(problem({.layout = layout, .terms = {.bias = bias}}).shape().keys, 12);
  }
  EXPECT_TRUE(says("bias has shape [2, 4, 3, 12]", {.layout = layout, .terms = {.bias = zeros({2, 4, 3, 12})}}));
  EXPECT_TRUE(says("dense: keep has shape", {.mask = dense(zeros({2, 1, 3, 12}, DType::boolean)), .layout = layout}));
  layout.indices = ints({2, 1, 3, 1}, {0, 0, 0, 0, 0, 0});
  EXPECT_TRUE(says("kv_indices has shape", {.layout = layout}));
}

TEST_F(CacheChecks, KeyAxesNeedOnlyReachTheLongestLength) {
  const auto keys = [&](const Mask& mask, std::int64_t of_bias) {
    return problem({.mask = mask, .layout = paged({3, 7}), .terms = {.bias = zeros({1, 1, 1, of_bias})}}).shape().keys;
  };
  const auto keep = [&](std::int64_t size) { return zeros({1, 1, 1, size}, DType::boolean); };
  EXPECT_EQ(keys(dense(keep(1)), 1), 12);
  EXPECT_EQ(keys(dense(keep(50)), 40), 12);
  EXPECT_EQ(keys(dense(keep(9)), 40), 9);
  EXPECT_EQ(keys(dense(keep(9)), 7), 7);
  EXPECT_EQ(keys(blocks(keep(2), 1, 5), 1), 10);
  EXPECT_TRUE(throws<ValueError>("kv_lengths[1] is 7; expected from 0 to the key axis of the mask or the bias, 6",
                                 [&] { keys(dense(keep(6)), 1); }));
  const Layout full{.cache = Cache{.page_table = zeros({2, 3}, DType::int32)}};
  EXPECT_TRUE(says("dense: keep has shape [1, 1, 1, 9]", {.mask = dense(keep(9)), .layout = full}));
  EXPECT_TRUE(says("bias has shape [1, 1, 1, 9]", {.layout = full, .terms = {.bias = zeros({1, 1, 1, 9})}}));
}

TEST_F(CacheChecks, Values) {
  EXPECT_TRUE(says("kv_lengths[1] is 13; expected from 0 to the cache's capacity, 12", {.layout = paged({0, 13})}));
  EXPECT_TRUE(says("kv_lengths[0] is -1", {.layout = contiguous({-1, 1})}));
  EXPECT_TRUE(
      says("page_table[1, 1] is 6; expected a page from 0 to 5", {.layout = paged({4, 5}, {0, 9, 9, 1, 6, 9})}));
  EXPECT_TRUE(says("page_table[0, 0] is -2", {.mask = window(0), .layout = paged({9, 0}, {-2, 0, 1, 2, 3, 4})}));
  EXPECT_TRUE(says("page_table[0, 1] is -1, but a query sees its key 7",
                   {.mask = window(1), .layout = paged({9, 0}, {-1, -1, 1, 2, 3, 4})}));
  Layout layout = contiguous({4, 9});
  layout.indices = ints({1, 2, 1, 4}, {-1, -1, 12, 12, 5, 0, 1, 5});
  EXPECT_TRUE(says("kv_indices[0, 1, 0, 3] is 5, like an earlier entry", {.layout = layout}));
  EXPECT_TRUE(says("documents: ids does not serve sequence 1, of 2 queries and 1 keys",
                   {.mask = documents(zeros({2, 12}, DType::int32)),
                    .layout = {.cache = Cache{ints({2}, {1, 1}), {}, ints({3}, {0, 1, 3})}}}));
}

TEST_F(CacheChecks, SomeCallsHaveNoBackwardPass) {
  EXPECT_EQ(backward_refusal(problem({.layout = contiguous({1, 1})})), std::nullopt);
  EXPECT_NE(backward_refusal(problem({.layout = {.cache = Cache{.cu_seqlens_q = ints({3}, {0, 1, 3})}}})),
            std::nullopt);
  EXPECT_TRUE(throws<UnsupportedError>("a call with a page_table has no backward pass",
                                       [&] { backward(problem({.layout = paged({1, 1})}), {}, {}, {}); }));
}

TEST_F(CacheChecks, APlanServesAnyPageTableButNoOtherKindOfLayout) {
  alignas(Resources::kAlignment) std::array<std::byte, 4096> storage{};
  const Mask planned =
      plan(problem({.mask = prefix(ints({2}, {5, 5})), .layout = paged({9, 12})}), {storage.data(), storage.size()});
  const auto is_reused = [&](const Layout& layout, const ScoreTerms& terms = {}) {
    const Problem call = problem({.mask = planned, .layout = layout, .terms = terms});
    return stored_plan(planned, call.shape(), layout, Pass::forward).has_value();
  };
  EXPECT_TRUE(is_reused(paged({9, 12}, {5, 4, -1, 3, 2, -1})));
  EXPECT_TRUE(is_reused(contiguous({9, 12})));
  EXPECT_FALSE(is_reused(contiguous({9, 9}), {.bias = zeros({1, 1, 1, 9})}));
  EXPECT_TRUE(says("page_table[0, 1] is -1", {.mask = planned, .layout = paged({9, 12}, {5, -1, -1, 3, 2, -1})}));
  EXPECT_TRUE(says("mask was planned for 1 queries and 12 keys with 2 kv_lengths", {.mask = planned}));
  EXPECT_TRUE(says("mask was planned for", {.mask = planned, .layout = {.cache = Cache{}}}));
}

TEST_F(CacheChecks, Append) {
  EXPECT_TRUE(append_says("kv_lengths[1] is 11; expected 0 or more, with room for 2 new tokens", contiguous({10, 11})));
  EXPECT_TRUE(append_says("kv_lengths[0] is -1", paged({-1, 0})));
  EXPECT_TRUE(append_says("page_table[1, 1] is -1; expected a page from 0 to 5", paged({0, 3}, {0, 9, 9, 1, -1, 9})));
  EXPECT_TRUE(append_says("k has shape [2, 2, 2, 7]", paged({0, 0}), {2, 2, 2, 7}));
  EXPECT_TRUE(append_says("kv_lengths is absent", {.cache = Cache{}}));
  EXPECT_TRUE(append_says("k_cache has batch 2; expected an entry for each of the 1", contiguous({0}), {1, 2, 2, 8}));
  EXPECT_TRUE(
      append_says("cu_seqlens[2] is 5", {.cache = Cache{ints({2}, {0, 0}), {}, ints({3}, {0, 1, 5})}}, {1, 4, 2, 8}));
  EXPECT_TRUE(throws<ValueError>("kv_lengths[0] is 12", [&] {
    check_append(paged({12, 0}).cache.value(), {.batch = 2, .queries = 1, .pages = 6, .page_size = 4});
  }));
}

TEST(MissingPages, AreErrorsExactlyIfAQuerySeesThem) {
  std::array<int, 2> outcomes{};
  for (unsigned seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    RandomMasks random({seed, kCacheArrangements[seed % 2], seed % 8 < 6 ? 3 : 50, 400});
    const Known known = random.expression(1) & random.expression(1);
    Shape shape = random.shape();
    Layout layout = random.layout();
    const Table* indices = seed % 3 == 0 ? random.indices() : nullptr;
    if (indices != nullptr) layout.indices = indices->tensor();

    // One sequence lacks one run of pages.
    const int sequences = shape.pages;
    shape.page_size = 1 << random.pick(0, 5);
    const int each = ceil_div(shape.keys, shape.page_size);
    const int sequence = random.pick(0, sequences - 1);
    const int first = random.pick(0, each - 1);
    const int end = random.pick(first + 1, each);
    std::vector<i64> numbers(static_cast<std::size_t>(sequences) * each);
    std::fill_n(numbers.begin() + sequence * each + first, end - first, -1);
    const Table table({sequences, each}, DType::int16, seed % 5 == 0, numbers);
    layout.cache.value().page_table = table.tensor();

    bool is_seen = false;
    for (const Slice slice : random.slices()) {
      for (int i = 0; slice.sequence == sequence && i < slice.queries; ++i) {
        for (int j = first * shape.page_size; !is_seen && j < min(end * shape.page_size, slice.keys); ++j) {
          is_seen = known.sees(slice, i, j) && (indices == nullptr || random.lists(indices, slice, i, j));
        }
      }
    }
    const auto check = [&] { check_mask(known.mask, shape, Device{}, layout); };
    if (is_seen) {
      EXPECT_TRUE(throws<ValueError>("page_table[", check));
    } else {
      EXPECT_NO_THROW(check());
    }
    ++outcomes.at(is_seen ? 1 : 0);
  }
  EXPECT_GT(min(outcomes[0], outcomes[1]), 50);
}

}  // namespace
}  // namespace tilewise::mask
