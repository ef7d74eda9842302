// Seeded random calls and masks, each with a plain statement of what it must show.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <limits>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "mask/geometry.h"
#include "tilewise/attention.h"

namespace tilewise::mask {

// A mask, and whether it must show key j to query i. Both count from the slice's first tokens.
struct Known {
  Mask mask;
  std::function<bool(const Slice& slice, int i, int j)> sees;
};

inline Known operator&(const Known& a, const Known& b) {
  return {a.mask & b.mask, [=](const auto&... at) { return a.sees(at...) && b.sees(at...); }};
}

inline Known operator|(const Known& a, const Known& b) {
  return {a.mask | b.mask, [=](const auto&... at) { return a.sees(at...) || b.sees(at...); }};
}

inline Known operator~(const Known& a) {
  return {~a.mask, [=](const auto&... at) { return !a.sees(at...); }};
}

// A tensor in an allocation of exactly its size, so that a sanitizer sees every read outside it.
class Table {
 public:
  // Its first axis is the innermost in memory if `transposed`.
  Table(std::initializer_list<std::int64_t> shape, DType dtype, bool transposed, const std::vector<i64>& values)
      : tensor_(Tensor::contiguous(nullptr, dtype, shape)), values_(values), bytes_(values.size() * size_of(dtype)) {
    tensor_.data = bytes_.data();
    std::int64_t step = 1;
    for (int axis = tensor_.rank - 1; axis >= 0; step *= tensor_.shape[axis--]) {
      steps_[axis] = tensor_.shape[axis] == 1 ? 0 : step;
    }
    step = 1;
    for (int axis = 0; transposed && axis < tensor_.rank; step *= tensor_.shape[axis++]) tensor_.strides[axis] = step;
    for (i64 index = 0; index < std::ssize(values); ++index) {
      i64 offset = 0;
      for (i64 axis = tensor_.rank - 1, rest = index; axis >= 0; rest /= tensor_.shape[axis--]) {
        offset += rest % tensor_.shape[axis] * tensor_.strides[axis];
      }
      std::memcpy(&bytes_[offset * size_of(dtype)], &values[index], size_of(dtype));  // little-endian
    }
  }
  Table(const Table&) = delete;

  const Tensor& tensor() const { return tensor_; }

  // Axes of size 1 broadcast.
  i64 at(i64 a, i64 b = 0, i64 c = 0, i64 d = 0) const {
    return values_.at(a * steps_[0] + b * steps_[1] + c * steps_[2] + d * steps_[3]);
  }

 private:
  Tensor tensor_;
  std::array<i64, Tensor::kMaxRank> steps_{};
  std::vector<i64> values_;
  std::vector<u8> bytes_;
};

enum class Arrangement : u8 { batched, packed, sliced, cached, packed_over_cache };
constexpr Arrangement kArrangements[] = {Arrangement::batched, Arrangement::packed, Arrangement::sliced};
constexpr Arrangement kCacheArrangements[] = {Arrangement::cached, Arrangement::packed_over_cache};

struct RandomCall {
  unsigned seed = 0;
  Arrangement arrangement = Arrangement::batched;
  int most_queries = 400, most_keys = 400;

  // Also draws what only a GPU would let through: any index values, and tables too small for a packed sequence. Then
  // `slices` and `sees` mean nothing.
  bool unchecked = false;
};

// Makes masks for one random call, and owns their tensors.
class RandomMasks {
 public:
  explicit RandomMasks(const RandomCall& call) : engine_(call.seed), unchecked_(call.unchecked) {
    shape_ = {
        .batch = 2, .heads = 4, .kv_heads = 2, .queries = pick(1, call.most_queries), .keys = pick(1, call.most_keys)};
    if (call.arrangement == Arrangement::packed) {
      pack();
      return;
    }
    if (call.arrangement >= Arrangement::cached) {
      fill_cache(call.arrangement == Arrangement::packed_over_cache);
      return;
    }
    if (call.arrangement == Arrangement::sliced) {
      layout_.offsets = offsets_ = {pick(0, 1) * pick(0, 200), pick(0, 1) * pick(0, 200)};
    }
    for (int b = 0; b < shape_.batch; ++b) sequences_.push_back({b, 0, shape_.queries, shape_.keys, b, 0, 0});
    const int rest = layout_.offsets ? pick(0, 40) : 0;
    all_queries_ = longest_queries_ = static_cast<int>(offsets_.query) + shape_.queries + rest;
    all_keys_ = longest_keys_ = static_cast<int>(offsets_.key) + shape_.keys + rest;
  }
  RandomMasks(const RandomMasks&) = delete;

  const Shape& shape() const { return shape_; }
  const Layout& layout() const { return layout_; }
  int pick(int lowest, int highest) { return lowest + static_cast<int>(engine_() % (highest - lowest + 1)); }

  // Without the padding.
  std::vector<Slice> slices() const {
    std::vector<Slice> all;
    for (Slice slice : sequences_) {
      for (; slice.head < shape_.heads; ++slice.head) all.push_back(slice);
    }
    return all;
  }

  Known band() {
    if (pick(0, 3) == 0) {
      return {causal(Align::top_left), [this](const Slice&, int i, int j) { return global_j(j) <= global_i(i); }};
    }
    const int near = pick(-100, 200);
    const i64 right = pick(0, 7) == 0 ? extreme() : near;
    const i64 left = pick(0, 7) == 0 ? extreme() : pick(0, 300) - near;
    return {window(left, right), [=, this](const Slice& s, int i, int j) {
              return -distance(s, i, j) <= right && distance(s, i, j) <= left;
            }};
  }

  Known prefixes() {
    if (pick(0, 3) == 0) {
      const int length = pick(0, longest_keys_);
      return {prefix(length), [=, this](const Slice&, int, int j) { return global_j(j) < length; }};
    }
    const Table* lengths = integers({per_sequence()}, [&](i64) { return or_huge(pick(0, longest_keys_ + 5)); });
    return {prefix(lengths->tensor()),
            [=, this](const Slice& s, int, int j) { return global_j(j) < lengths->at(s.sequence); }};
  }

  Known windows() {
    const Table* sizes = integers({shape_.kv_heads, 4}, [&](i64) { return or_huge(pick(0, 1) * pick(0, 150)); });
    return {head_windows(sizes->tensor()), [=, this](const Slice& s, int i, int j) {
              const auto size = [&](int which) { return sizes->at(s.head / shape_.group(), which); };
              const i64 d = distance(s, i, j), sink = size(0), width = size(1), gap = size(2), near = size(3);
              return d >= 0 && (global_j(j) < sink || d < near || (d - near >= gap && d - near - gap < width));
            }};
  }

  Known ids() {
    const bool fits = std::ranges::all_of(sequences_, [](Slice s) { return s.queries <= s.keys; });
    if (pick(0, 2) == 0 || !(fits || layout_.offsets || (unchecked_ && (layout_.packing || layout_.cache)))) {
      const Table* of_queries = runs_of_ids(all_queries_, true);
      const Table* of_keys = runs_of_ids(all_keys_);
      return {documents(of_queries->tensor(), of_keys->tensor()), [=, this](const Slice& s, int i, int j) {
                return of_queries->at(s.sequence, token_i(s, i)) == of_keys->at(s.sequence, token_j(s, j));
              }};
    }
    const Table* both = runs_of_ids(layout_.offsets ? max(all_queries_, all_keys_) : all_keys_);
    return {documents(both->tensor()), [=, this](const Slice& s, int i, int j) {
              return both->at(s.sequence, token_j(s, j) + distance(s, i, j)) == both->at(s.sequence, token_j(s, j));
            }};
  }

  Known ranges(bool is_causal) {
    const int n = pick(1, 2) * (is_causal ? 1 : 2);
    std::vector<int> bounds(n);
    const Table* x = integers({per_batch_entry(), per_head(), all_keys_, n}, [&](i64 index) {
      if (index < n || pick(0, 200) == 0) bounds[index % n] = pick(0, longest_queries_);
      return min(bounds[index % n], queries_beside(static_cast<int>(index / n % all_keys_)));
    });
    return {column_ranges(x->tensor(), is_causal), [=, this](const Slice& s, int i, int j) {
              const auto from = [&](int which) {
                return global_i(i) >= x->at(s.sequence, entry(x, s), token_j(s, j), which);
              };
              const auto within = [&](int first) { return from(first) && !from(first + 1); };
              if (is_causal) return distance(s, i, j) >= 0 && (n == 1 ? !from(0) : !within(0));
              return n == 2 ? !from(0) && from(1) : !within(0) && !within(2);
            }};
  }

  Known table() {
    constexpr int kSizes[] = {1, 7, 32, 100, 128, 256, kMaxLength + 1};
    const int rows = kSizes[pick(0, 6)];
    const int columns = kSizes[pick(1, 6)];
    const Table* keep = integers({per_sequence(), per_head(), to_hold(ceil_div(longest_queries_, rows)),
                                  to_hold_keys(ceil_div(longest_keys_, columns))},
                                 [&](i64) { return pick(-1, 1); });
    return {blocks(keep->tensor(), rows, columns), [=, this](const Slice& s, int i, int j) {
              return keep->at(s.sequence, entry(keep, s), global_i(i) / rows, global_j(j) / columns) != 0;
            }};
  }

  Known tiles() {
    const int count = pick(0, 3);
    const int queries = layout_.offsets ? shape_.queries : longest_queries_;
    const int keys = layout_.offsets ? shape_.keys : longest_keys_;
    const Table* codes =
        integers({per_sequence(), per_head(), to_hold(ceil_div(queries, 128)), to_hold_keys(ceil_div(keys, 128))},
                 [&](i64) { return pick(-2, count - (unchecked_ ? 0 : 1)); });
    const Table* bitmaps =
        store({count, 128, 4}, DType::int32, false, draw({count, 128, 4}, [&](i64) { return engine_(); }));
    return {bit_tiles(codes->tensor(), bitmaps->tensor()), [=, this](const Slice& s, int i, int j) {
              const i64 code = codes->at(s.sequence, entry(codes, s), i / 128, j / 128);
              return code < 0 ? code == -2 : (bitmaps->at(code, j % 128, i % 128 / 32) >> i % 32 & 1) != 0;
            }};
  }

  Known elements() {
    const int batch = per_batch_entry();
    const int heads = per_head();
    const int rows = pick(0, 2) == 0 ? 1 : all_queries_;
    const Table* keep = bools({rows != 1 && is_packed() ? 1 : batch, heads, rows, pick(0, 2) == 0 ? 1 : all_keys_});
    return {dense(keep->tensor()), [=, this](const Slice& s, int i, int j) {
              return keep->at(s.sequence, entry(keep, s), token_i(s, i), token_j(s, j)) != 0;
            }};
  }

  Known drafts() {
    const int side = to_hold(longest_queries_);
    const Table* keep = bools({per_sequence(), side, side});
    return {tree(keep->tensor()), [=](const Slice& s, int i, int j) {
              const int earlier = s.keys - s.queries;
              return j < earlier || keep->at(s.sequence, i, j - earlier) != 0;
            }};
  }

  // Lists of distinct positions in no order, some of which lie outside the sequence.
  const Table* indices() {
    const int lists = pick(0, 1) == 0 ? 1 : shape_.queries;
    const int batch = lists != 1 && is_packed() ? 1 : per_sequence();
    const int count = pick(0, 20);
    std::vector<int> unused(shape_.keys + 20);
    std::iota(unused.begin(), unused.end(), -3);
    return integers({batch, pick(1, shape_.kv_heads), lists, count}, [&](i64 index) {
      const int own = static_cast<int>(index % count);
      std::swap(unused[own], unused[pick(own, static_cast<int>(unused.size()) - 1)]);
      return unused[unchecked_ ? pick(0, own) : own];
    });
  }

  bool lists(const Table* indices, const Slice& s, int i, int j) const {
    for (int index = 0; index < indices->tensor().shape[3]; ++index) {
      if (indices->at(s.sequence, entry(indices, s), s.first_query + i, index) == j) return true;
    }
    return false;
  }

  static constexpr int kKindsOfLeaf = 10;

  Known leaf(int kind) {
    switch (kind) {
      case 0: return band();
      case 1: return prefixes();
      case 2: return windows();
      case 3: return ids();
      case 4: return ranges(true);
      case 5: return ranges(false);
      case 6: return table();
      case 7: return tiles();
      case 8: return elements();
      default: return layout_.offsets ? elements() : drafts();
    }
  }

  Known expression(int leaves) {
    if (leaves == 1) return sometimes_inverted(leaf(pick(0, kKindsOfLeaf - 1)));
    const int split = pick(1, leaves - 1);
    const Known left = expression(split);
    const Known right = expression(leaves - split);
    return sometimes_inverted(pick(0, 1) == 0 ? left & right : left | right);
  }

 private:
  using Sizes = std::initializer_list<std::int64_t>;
  using Make = std::function<i64(i64 index)>;

  // Some sequences are empty on one side or both, and some calls have padding.
  void pack() {
    shape_.batch = 1;
    const int count = pick(unchecked_ ? 0 : 1, 5);
    const bool fewer_queries = pick(0, 1) == 0;
    std::vector<int> queries{0}, keys{0};
    for (int b = 0; b < count; ++b) {
      const int own_keys = pick(0, 5) == 0 ? 0 : pick(0, shape_.keys);
      const int own_queries =
          pick(0, 5) == 0 ? 0 : pick(0, fewer_queries ? min(own_keys, shape_.queries) : shape_.queries);
      sequences_.push_back({b, 0, own_queries, own_keys, 0, queries.back(), keys.back()});
      queries.push_back(queries.back() + own_queries);
      keys.push_back(keys.back() + own_keys);
      longest_queries_ = max(longest_queries_, own_queries);
      longest_keys_ = max(longest_keys_, own_keys);
    }
    all_queries_ = shape_.queries = queries.back() + pick(0, 1) * pick(0, 150);
    all_keys_ = shape_.keys = keys.back() + pick(0, 1) * pick(0, 150);
    layout_.packing = {cu_seqlens(queries), cu_seqlens(keys)};
  }

  // The capacity and the masks' key axes are each Shape::keys, or longer.
  void fill_cache(bool packs_queries) {
    const int count = packs_queries ? pick(unchecked_ ? 0 : 1, 5) : shape_.batch;
    const bool fewer_queries = pick(0, 1) == 0;
    if (fewer_queries) shape_.queries = min(shape_.queries, shape_.keys);
    std::vector<int> queries{0};
    for (int b = 0; b < count; ++b) {
      const int own_queries = !packs_queries ? shape_.queries : pick(0, 5) == 0 ? 0 : pick(0, shape_.queries);
      const int own_keys = pick(0, 9) == 0 ? 0 : pick(fewer_queries ? own_queries : 0, shape_.keys);
      sequences_.push_back({b, 0, own_queries, own_keys, packs_queries ? 0 : b, queries.back(), 0});
      queries.push_back(packs_queries ? queries.back() + own_queries : 0);
      longest_queries_ = max(longest_queries_, own_queries);
    }
    Cache& cache = layout_.cache.emplace();
    cache.lengths = integers({count}, [&](i64 b) { return sequences_[b].keys; })->tensor();
    if (packs_queries) {
      shape_.batch = 1;
      shape_.queries = queries.back() + pick(0, 1) * pick(0, 150);
      cache.cu_seqlens_q = cu_seqlens(queries);
    }
    shape_.pages = count;
    shape_.page_size = shape_.keys + pick(0, 1) * pick(0, 150);
    all_queries_ = shape_.queries;
    all_keys_ = longest_keys_ = shape_.keys + pick(0, 1) * pick(0, 150);
  }

  Tensor cu_seqlens(const std::vector<int>& sums) {
    const auto make = [&](i64 b) { return unchecked_ && pick(0, 3) == 0 ? pick(-9, sums.back() + 200) : sums[b]; };
    return integers({std::ssize(sums)}, make)->tensor();
  }

  // Positions in the whole sequence, and in tensors that have an entry for each token.
  i64 global_i(int i) const { return offsets_.query + i; }
  i64 global_j(int j) const { return offsets_.key + j; }
  i64 token_i(const Slice& s, int i) const { return s.first_query + global_i(i); }
  i64 token_j(const Slice& s, int j) const { return s.first_key + global_j(j); }

  i64 distance(const Slice& s, int i, int j) const {
    return layout_.offsets ? global_i(i) - global_j(j) : i + s.keys - s.queries - j;
  }

  int queries_beside(int key) const {
    int most = longest_queries_;
    for (const Slice& s : sequences_) {
      if (layout_.packing && key < s.first_key + s.keys) return s.queries;
      if (layout_.cache && key < s.keys && s.queries > 0) most = min(most, s.queries);
    }
    return most;
  }

  int per_sequence() { return pick(0, 2) == 0 ? 1 : static_cast<int>(sequences_.size()); }
  bool is_packed() const { return layout_.cu_seqlens_q() != nullptr; }
  int per_batch_entry() { return layout_.cache ? per_sequence() : pick(1, shape_.batch); }
  int per_head() { return 1 << pick(0, 2); }
  i64 entry(const Table* table, const Slice& s) const { return s.head * table->tensor().shape[1] / shape_.heads; }
  int to_hold(int size) { return is_packed() ? pick(unchecked_ ? 0 : size, size + 1) : size; }
  int to_hold_keys(int size) { return layout_.cache ? size : to_hold(size); }
  Known sometimes_inverted(const Known& known) { return pick(0, 3) == 0 ? ~known : known; }

  i64 huge() {
    constexpr i64 kHuge[] = {kMaxLength, i64{1} << 31, (i64{1} << 32) + 5, std::numeric_limits<i64>::max()};
    return kHuge[pick(0, 3)];
  }
  i64 or_huge(int value) { return pick(0, 9) == 0 ? huge() : value; }
  i64 extreme() { return pick(0, 1) == 0 ? huge() : -huge() - 1; }

  // In no order, and told apart only by their high bits.
  const Table* runs_of_ids(int tokens, bool of_queries = false) {
    const int mean_run = pick(0, 2) == 0 ? 3 : 120;
    i64 id = 0;
    return integers({of_queries && layout_.cache && is_packed() ? 1 : per_batch_entry(), tokens}, [&](i64) {
      if (pick(0, mean_run) == 0) id = pick(-2, 2) * (i64{1} << 40);
      return id;
    });
  }

  static std::vector<i64> draw(Sizes shape, const Make& make) {
    std::vector<i64> values(Tensor::contiguous(nullptr, DType::int64, shape).elements());
    for (i64 index = 0; index < std::ssize(values); ++index) values[index] = make(index);
    return values;
  }

  // Of any dtype that holds the values.
  const Table* integers(Sizes shape, const Make& make) {
    const bool spoil = unchecked_ && pick(0, 2) != 0;
    const auto values = draw(shape, [&](i64 index) { return spoil && pick(0, 3) == 0 ? extreme() : make(index); });
    std::vector<DType> dtypes{DType::int64};
    const auto allow = [&]<class T>(T, DType dtype) {
      if (std::ranges::all_of(values, [](i64 value) { return std::in_range<T>(value); })) dtypes.push_back(dtype);
    };
    allow(std::uint8_t{}, DType::uint8);
    allow(std::int8_t{}, DType::int8);
    allow(std::int16_t{}, DType::int16);
    allow(std::int32_t{}, DType::int32);
    const DType dtype = dtypes[engine_() % dtypes.size()];
    return store(shape, dtype, pick(0, 2) == 0, values);
  }

  // Noise, or so nearly constant that some tiles are full or empty.
  const Table* bools(Sizes shape) {
    const int rarity = pick(0, 1) == 0 ? 1 : 5000;
    const bool usual = pick(0, 1) == 0;
    const auto values = draw(shape, [&](i64) { return usual != (pick(0, rarity) == 0); });
    return store(shape, DType::boolean, pick(0, 2) == 0, values);
  }

  const Table* store(Sizes shape, DType dtype, bool transposed, const std::vector<i64>& values) {
    return &tables_.emplace_back(shape, dtype, transposed, values);
  }

  std::mt19937 engine_;
  bool unchecked_;
  Shape shape_;
  Layout layout_;
  Offsets offsets_;
  std::vector<Slice> sequences_;
  int all_queries_ = 0, all_keys_ = 0;  // the sizes of tensors that have an entry for each token
  int longest_queries_ = 0, longest_keys_ = 0;
  std::deque<Table> tables_;
};

}  // namespace tilewise::mask
