// Turns the terms of a public Mask into the leaves that kernels evaluate. Offsets end here: each leaf is shifted so
// that kernels count positions from the tensors' own first tokens.
#include <algorithm>
#include <cmath>
#include <utility>

#include "mask/check.h"
#include "mask/plan.h"
#include "scores/lower.h"

namespace tilewise::mask {
namespace {

int clamp_to_length(i64 value) { return static_cast<int>(clamp<i64>(value, -kMaxLength, kMaxLength)); }

// Where `view` puts each axis of a tensor.
enum Role : u8 { kSequence, kHead, kRow, kColumn };

// Tokens [first, first + count) of one axis, unless it broadcasts.
Tensor narrow(Tensor tensor, int axis, int first, int count) {
  if (tensor.shape[axis] == 1) return tensor;
  const i64 skipped_bytes = first * tensor.strides[axis] * static_cast<i64>(size_of(tensor.dtype));
  tensor.data = static_cast<std::byte*>(tensor.data) + skipped_bytes;
  tensor.shape[axis] = count;
  return tensor;
}

// A tensor that was expanded along an axis needs to be planned only once along it.
Tensor collapse(Tensor tensor, std::initializer_list<int> axes) {
  for (const int axis : axes) {
    if (tensor.strides[axis] == 0) tensor.shape[axis] = min<std::int64_t>(tensor.shape[axis], 1);
  }
  return tensor;
}

class Lowering {
 public:
  Lowering(const Shape& shape, const Layout& layout, Plan& plan, Arena& storage)
      : shape_(shape),
        is_slice_(layout.offsets.has_value()),
        query_offset_(static_cast<int>(layout.offsets.value_or(Offsets{}).query)),
        key_offset_(static_cast<int>(layout.offsets.value_or(Offsets{}).key)),
        plan_(plan),
        storage_(storage) {}

  void operator()(const Mask::Window& window) { push(Op::band, {.band = band_of(window)}); }

  void operator()(const Mask::Prefix& prefix) {
    if (const auto* lengths = std::get_if<Tensor>(&prefix.length)) {
      push(Op::prefix, {.prefix = {read(*lengths, {kSequence}), -key_offset_}});
    } else {
      push(Op::prefix, {.prefix = {{}, clamp_to_length(std::get<std::int64_t>(prefix.length)) - key_offset_}});
    }
  }

  void operator()(const Mask::HeadWindows& windows) {
    push(Op::head_windows, {.head_windows = {.table = read(windows.sizes, {kHead, kColumn}),
                                             .sizes = take<HeadWindows::Sizes>(1, windows.sizes.shape[0], 1),
                                             .causal = band_of(kCausal),
                                             .key_offset = key_offset_}});
  }

  void operator()(const Mask::Documents& documents) {
    const auto side = [&](const Tensor& all_ids, int first, int tokens) {
      const Tensor ids = narrow(collapse(all_ids, {0}), 1, first, tokens);
      return Ids::Side{read(ids, {kSequence, kRow}), take_summaries<Ids::Summary>(ids.shape[0], 1, tokens)};
    };
    const Ids::Side keys = side(documents.key_ids.value_or(documents.ids), key_offset_, shape_.keys);
    const bool shared = !documents.key_ids && !is_slice_;
    push(Op::ids, {.ids = {shared ? keys : side(documents.ids, query_offset_, shape_.queries), keys, shared}});
  }

  void operator()(const Mask::ColumnRanges& ranges) {
    constexpr Interval kNoRows{KeyRanges::kBeforeFirst, KeyRanges::kBeforeFirst};
    const Tensor bounds = narrow(collapse(ranges.bounds, {0, 1}), 2, key_offset_, shape_.keys);
    const bool ends_are_given = bounds.shape[3] == (ranges.causal ? 2 : 4);
    const Interval first = ends_are_given ? Interval{0, 1} : Interval{0, KeyRanges::kAfterLast};
    const Interval second = ends_are_given ? Interval{2, 3} : Interval{KeyRanges::kBeforeFirst, 1};
    push(Op::key_ranges,
         {.key_ranges = {.bounds = read(bounds, {kSequence, kHead, kRow, kColumn}),
                         .source = {first, ranges.causal ? kNoRows : second},
                         .query_offset = query_offset_,
                         .summaries = take_summaries<KeyRanges::Summary>(bounds.shape[0], bounds.shape[1], shape_.keys),
                         .hidden = take<KeyRanges::Hidden>(bounds.shape[0], bounds.shape[1], shape_.keys, kWordBits)}});
    if (ranges.causal) {
      (*this)(kCausal);
      (*this)(Mask::Operator::both);
    }
  }

  void operator()(const Mask::Blocks& blocks) {
    if (blocks.keep.elements() == 0) return push_nothing_visible();
    push(Op::blocks, {.blocks = {.keep = table_of(collapse(blocks.keep, {0, 1})),
                                 .queries = {Divisor::of(clamp_to_length(blocks.queries)), query_offset_},
                                 .keys = {Divisor::of(clamp_to_length(blocks.keys)), key_offset_}}});
  }

  void operator()(const Mask::BitTiles& tiles) {
    if (tiles.codes.elements() == 0) return push_nothing_visible();
    push(Op::bit_tiles, {.bit_tiles = {.codes = read(collapse(tiles.codes, {0, 1}), {kSequence, kHead, kRow, kColumn}),
                                       .rows = static_cast<int>(tiles.codes.shape[2]),
                                       .columns = static_cast<int>(tiles.codes.shape[3]),
                                       .bitmaps = static_cast<const u32*>(tiles.bitmaps.data),
                                       .count = static_cast<int>(tiles.bitmaps.shape[0])}});
  }

  void operator()(const Mask::Dense& dense) {
    const Tensor keep = collapse(dense.keep, {0, 1, 2, 3});
    push_dense(narrow(narrow(keep, 2, query_offset_, shape_.queries), 3, key_offset_, shape_.keys),
               Dense::Columns::tokens);
  }

  void operator()(const Mask::Tree& tree) {
    Tensor keep = tree.keep;
    keep.rank = 4;
    keep.shape = {keep.shape[0], 1, keep.shape[1], keep.shape[2]};
    keep.strides = {keep.strides[0], 0, keep.strides[1], keep.strides[2]};
    push_dense(collapse(keep, {0}), Dense::Columns::last_keys);
  }

  void operator()(Mask::Operator op) {
    switch (op) {
      case Mask::Operator::both: return plan_.program.ops.push_back(Op::both);
      case Mask::Operator::either: return plan_.program.ops.push_back(Op::either);
      case Mask::Operator::invert: return plan_.program.ops.push_back(Op::invert);
    }
  }

  void push_indices(const Tensor& indices) {
    if (indices.elements() == 0 || shape_.keys == 0) return push_nothing_visible();
    const Tensor lists = collapse(indices, {0, 1, 2});
    BitTable table = table_of(lists, shape_.keys);
    table.list_length = static_cast<int>(lists.shape[3]);
    push(Op::dense, {.dense = {table, Dense::Columns::positions}});
  }

 private:
  static constexpr Mask::Window kCausal{.left = std::nullopt, .right = 0};

  void push(Op op, const Leaf& leaf) {
    plan_.program.ops.push_back(op);
    plan_.program.leaves.push_back(leaf);
  }

  // For a table without elements, so that no kernel has to ask whether it may read one.
  void push_nothing_visible() { push(Op::band, {.band = {.nearest = 1, .farthest = 0, .top_left = true}}); }

  void push_dense(const Tensor& keep, Dense::Columns columns) {
    if (keep.elements() == 0) return push_nothing_visible();
    push(Op::dense, {.dense = {table_of(keep), columns}});
  }

  Band band_of(const Mask::Window& window) const {
    constexpr i64 kUnbounded = i64{4} * kMaxLength;
    const auto reach = [&](std::optional<std::int64_t> side) {
      return clamp<i64>(side.value_or(kUnbounded), -kUnbounded, kUnbounded);
    };
    const int shift = query_offset_ - key_offset_;
    return {.nearest = clamp_to_length(-reach(window.right) - shift),
            .farthest = clamp_to_length(reach(window.left) - shift),
            .top_left = is_slice_ || window.align == Align::top_left};
  }

  BitTable table_of(const Tensor& values) { return table_of(values, static_cast<int>(values.shape[3])); }

  BitTable table_of(const Tensor& values, int columns) {
    const i64 words = ceil_div<i64>(values.shape[2], kWordBits) * columns;
    return {.values = read(values, {kSequence, kHead, kRow, kColumn}),
            .rows = static_cast<int>(values.shape[2]),
            .columns = columns,
            .words = take<u32>(values.shape[0], values.shape[1], words, kWordBits)};
  }

  // Views a leaf's tensor, and makes the plan tell apart the batch entries and heads that it does.
  Integers read(const Tensor& tensor, std::initializer_list<Role> roles) {
    TileMap& tiles = plan_.tiles;
    tiles.stored = true;
    Integers view = integers_of(tensor);
    view.heads_per_entry = heads_per_entry(1);
    std::fill_n(view.stride, Tensor::kMaxRank, 0);
    int axis = 0;
    for (const Role role : roles) {
      const int size = static_cast<int>(tensor.shape[axis]);
      view.stride[role] = size == 1 ? 0 : tensor.strides[axis];
      if (role == kSequence && !tiles.sequences.packed) tiles.batches = max(tiles.batches, size);
      if (role == kHead) {
        tiles.entries = max(tiles.entries, size);
        tiles.heads_per_entry = heads_per_entry(tiles.entries);
        view.heads_per_entry = heads_per_entry(size);
      }
      ++axis;
    }
    return view;
  }

  Divisor heads_per_entry(int entries) const { return Divisor::of(max(1, shape_.heads / max(1, entries))); }

  // One team writes `per_task` elements at a time.
  template <class T>
  Digest<T> take(i64 sequences, i64 entries, i64 length, i64 per_task = 1) {
    Digest<T> digest{nullptr, static_cast<int>(sequences), static_cast<int>(entries), length};
    digest.data = storage_.take<T>(digest.size());
    plan_.program.digest_tasks = max(plan_.program.digest_tasks, ceil_div(digest.size(), per_task));
    return digest;
  }

  template <class Summary>
  Summaries<Summary> take_summaries(i64 sequences, i64 entries, int tokens) {
    return {take<Summary>(sequences, entries, ceil_div(tokens, kWordBits)), tokens};
  }

  const Shape& shape_;
  bool is_slice_;
  int query_offset_, key_offset_;
  Plan& plan_;
  Arena& storage_;
};

// The part of a plan that does not depend on the pass.
Plan lower(const Mask& mask, const Shape& shape, const Layout& layout, Arena& storage) {
  Plan plan{.tiles = {.sequences = sequences_of(shape, layout, storage),
                      .batches = layout.has_lengths() ? max(1, shape.batch) : 1,
                      .entries = 1,
                      .heads_per_entry = Divisor::of(std::max({1, shape.heads, shape.kv_heads})),
                      .stored = layout.cu_seqlens_q() != nullptr}};
  Lowering lowering(shape, layout, plan, storage);
  // With no score matrix, a leaf's tensor may have no element to read.
  if (shape.batch == 0 || shape.heads == 0) {
    lowering(Mask::Window{});
  } else {
    for (const Mask::Term& term : mask.terms()) std::visit(lowering, term);
  }
  plan.needs_building = plan.tiles.stored;
  return plan;
}

std::optional<double> gate_threshold(const Problem& problem) {
  const auto& gate = problem.terms().gate;
  return gate ? gate->threshold : std::nullopt;
}

KeptBlocks lay_out_kept_blocks(const Shape& shape, const Sequences& sequences, Arena& storage) {
  constexpr int kSize = KeptBlocks::kSize;
  const int words_per_row = ceil_div(shape.keys, kSize * kWordBits);
  const int spare_words = sequences.spare_words(words_per_row);
  const i64 words_per_set = sequences.packed ? first_word_of(sequences.count + 1, shape.queries / kSize,
                                                             shape.keys / kSize, words_per_row, spare_words)
                                             : i64{ceil_div(shape.queries, kSize)} * words_per_row;
  return {storage.take<u32>(words_per_set * shape.batch * shape.heads),
          words_per_set,
          words_per_row,
          spare_words,
          shape.heads,
          sequences.packed};
}

void add_gate_test(const Problem& problem, Plan& plan, Arena& storage) {
  const Shape& shape = problem.shape();
  const scores::Kinds kinds = scores::kinds_of(problem, nullptr);
  const scores::Inputs inputs = scores::inputs_of(problem);
  TileMap& tiles = plan.tiles;
  GateTest gate{.alpha = inputs.alpha,
                .delta = inputs.delta,
                .key_bias = kinds.bias == scores::Bias::per_key ? inputs.bias : scores::Floats{},
                .activation = kinds.gate,
                .scale = inputs.factors.scale,
                .log_threshold = static_cast<float>(std::log(gate_threshold(problem).value_or(0))),
                .sequences = tiles.sequences,
                .batch = shape.batch,
                .heads = shape.heads,
                .kept = lay_out_kept_blocks(shape, tiles.sequences, storage)};
  gate.deltas = storage.take<Extremes>(gate.tasks(GateTest::kKeyBlocks));
  plan.gate = gate;
  plan.program.leaves.push_back({.kept_blocks = gate.kept});
  plan.program.ops.insert(plan.program.ops.end(), {Op::kept_blocks, Op::both});
  plan.needs_building = true;
  tiles.stored = true;
  tiles.batches = shape.batch;
  tiles.entries = shape.heads;
  tiles.heads_per_entry = Divisor::of(1);
}

void add_indices(const Problem& problem, const Tensor& indices, Pass pass, Plan& plan, Arena& storage) {
  const Shape& shape = problem.shape();
  if (pass == Pass::forward) {
    plan.indices = indices_of(indices, shape);
    plan.tiles.stored = false;
  } else if (shape.batch > 0 && shape.heads > 0) {
    Lowering lowering(shape, problem.layout(), plan, storage);
    lowering.push_indices(indices);
    lowering(Mask::Operator::both);
    plan.needs_building = plan.tiles.stored;
  }
}

Plan cut_into_tiles(Plan plan, Pass pass, TileShape tile, Arena& storage) {
  TileMap& tiles = plan.tiles;
  const Sequences& sequences = tiles.sequences;
  const bool forward = pass == Pass::forward;
  const int owned_tokens = forward ? sequences.queries : sequences.keys;
  const int visited_tokens = forward ? sequences.keys : sequences.queries;
  tiles.owned = {!forward, forward ? tile.queries : tile.keys};
  tiles.visited = {forward, forward ? tile.keys : tile.queries};
  tiles.strips = sequences.tile_ids(tiles.owned);
  tiles.words_per_strip = ceil_div(visited_tokens, tiles.visited.size * kWordBits);
  tiles.words_per_set = sequences.packed ? tiles.word_offset(owned_tokens, visited_tokens, sequences.count + 1)
                                         : i64{tiles.strips} * tiles.words_per_strip;
  if (tiles.stored) {
    tiles.words = storage.take<TileWord>(tiles.words_per_set * tiles.batches * tiles.entries);
    tiles.counts = storage.take<int>(tiles.stored_strips());
    tiles.order = storage.take<int>(tiles.stored_strips());
    tiles.last_strips = storage.take<int>(tiles.last_strips_size());
  }
  return plan;
}

}  // namespace

Integers integers_of(const Tensor& tensor) {
  Integers view{.data = tensor.data, .stride = {}, .heads_per_entry = Divisor::of(1), .type = IntegerType::uint8};
  if (tensor.dtype == DType::int8) view.type = IntegerType::int8;
  if (tensor.dtype == DType::int16) view.type = IntegerType::int16;
  if (tensor.dtype == DType::int32) view.type = IntegerType::int32;
  if (tensor.dtype == DType::int64) view.type = IntegerType::int64;
  std::copy_n(tensor.strides.begin(), tensor.rank, view.stride + Tensor::kMaxRank - tensor.rank);
  return view;
}

Sequences sequences_of(const Shape& shape, const Layout& layout, Arena& storage) {
  Sequences sequences{.queries = shape.queries, .keys = shape.keys};
  if (const Tensor* cu_seqlens_q = layout.cu_seqlens_q()) {
    sequences.packed = true;
    sequences.count = layout.sequences(shape);
    sequences.cu_seqlens_q = integers_of(*cu_seqlens_q);
    if (layout.packing) sequences.cu_seqlens_k = integers_of(layout.packing->cu_seqlens_k);
    sequences.origins = storage.take<Sequences::Origin>(sequences.count + 2);
  }
  if (const auto& cache = layout.cache) {
    sequences.cached = true;
    sequences.paged = cache->page_table.has_value();
    if (cache->lengths) sequences.lengths = integers_of(*cache->lengths);
    sequences.pages = pages_of(*cache, shape);
  }
  return sequences;
}

Pages pages_of(const Cache& cache, const Shape& shape) {
  return {cache.page_table ? integers_of(*cache.page_table) : Integers{}, Divisor::of(max(1, shape.page_size)),
          shape.pages};
}

Indices indices_of(const Tensor& tensor, const Shape& shape) {
  Integers positions = integers_of(tensor);
  for (const int axis : {kSequence, kHead, kRow}) {
    if (tensor.shape[axis] == 1) positions.stride[axis] = 0;
  }
  positions.heads_per_entry = Divisor::of(max(1, tensor.shape[kHead] == 1 ? shape.heads : shape.group()));
  return {positions, static_cast<int>(tensor.shape[kColumn]), true, positions.stride[kRow] != 0};
}

Plan lay_out_plan(const Mask& mask, const Shape& shape, const Layout& layout, Pass pass, TileShape tile,
                  Arena& storage) {
  return cut_into_tiles(lower(mask, shape, layout, storage), pass, tile, storage);
}

bool has_gate_test(const Problem& problem) {
  return gate_threshold(problem) && !problem.layout().indices && problem.shape().batch > 0 &&
         problem.shape().heads > 0 && scores::kinds_of(problem, nullptr).bias != scores::Bias::per_element;
}

Plan lay_out_plan(const Problem& problem, Pass pass, TileShape tile, Arena& storage) {
  Plan plan = lower(problem.mask(), problem.shape(), problem.layout(), storage);
  if (has_gate_test(problem)) add_gate_test(problem, plan, storage);
  if (const auto& indices = problem.layout().indices) add_indices(problem, *indices, pass, plan, storage);
  return cut_into_tiles(std::move(plan), pass, tile, storage);
}

std::array<Plan, 2> lay_out_analysis(const Mask& mask, const Shape& shape, const Layout& layout,
                                     const std::array<TileShape, 2>& tiles, Arena& storage) {
  const Plan lowered = lower(mask, shape, layout, storage);
  return {cut_into_tiles(lowered, Pass::forward, tiles[0], storage),
          tiles[1] == TileShape{} ? Plan{} : cut_into_tiles(lowered, Pass::backward, tiles[1], storage)};
}

std::vector<Plan> lay_out_stored_plans(const Mask& mask, const Shape& shape, const Layout& layout,
                                       std::span<const TileShape> tiles, Arena& storage) {
  Plan lowered = lower(mask, shape, layout, storage);
  lowered.tiles.stored = lowered.needs_building = true;
  std::vector<Plan> plans;
  for (const TileShape tile : tiles) {
    plans.push_back(cut_into_tiles(lowered, plans.empty() ? Pass::forward : Pass::backward, tile, storage));
  }
  return plans;
}

bool is_cut_by_bias(const Mask& mask, const Shape& shape, const Layout& layout) {
  return with_most_keys(shape, mask, layout, kMaxLength).keys != shape.keys;
}

std::optional<Plan> stored_plan(const Mask& mask, const Shape& shape, const Layout& layout, Pass pass) {
  const auto& analysis = mask.analysis();
  if (!analysis || analysis->tiles[static_cast<int>(pass)] == TileShape{} || is_cut_by_bias(mask, shape, layout)) {
    return std::nullopt;
  }
  Arena storage(analysis->storage.data);
  std::array<Plan, 2> plans = lay_out_analysis(mask, shape, layout, analysis->tiles, storage);
  if (std::cmp_not_equal(storage.used(), analysis->storage.elements())) return std::nullopt;
  return std::move(plans[static_cast<int>(pass)]);
}

}  // namespace tilewise::mask
