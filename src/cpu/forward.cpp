// The forward pass. A task owns one tile of queries, which lie along the SIMD lanes, and streams keys past them. Each
// panel of queries goes from scores to output while it is in the first-level cache.
#include <atomic>
#include <limits>
#include <utility>

#include "cpu/passes.h"
#include "cpu/scale.h"
#include "cpu/schedule.h"
#include "cpu/tile_mask.h"
#include "cpu/tile_terms.h"
#include "cpu/tiles.h"

namespace tilewise::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A name that ends in _t has a token in each column.
struct Scratch {
  Scratch(const Shape& shape, scores::Kinds kinds, Arena& arena)
      : q_t(take_matrix(arena, shape.head_dim, kTile)),
        out_t(take_matrix(arena, shape.value_dim, kTile)),
        k(take_matrix(arena, kTile, shape.head_dim)),
        v(take_matrix(arena, kTile, shape.value_dim)),
        scores(take_matrix(arena, kTile, kMaxPanel)),
        bias(TileTerms::take_room(arena, kinds)),
        softmaxes(arena.take<RunningSoftmax>(kTile / kMinPanel)) {}

  Matrix q_t, out_t, k, v, scores, bias;
  RunningSoftmax* softmaxes;  // one for each panel
};

class QueryStrip {
 public:
  QueryStrip(const Call& call, const Terms& terms, const mask::Plan& plan, const Kernels& kernels,
             const mask::PlacedTile& strip, const Scratch& scratch)
      : problem_(call.problem),
        outputs_(call.outputs),
        terms_(terms),
        plan_(plan),
        kernels_(kernels),
        scratch_(scratch),
        scale_(problem_.scale(), terms.kinds),
        slice_(strip.slice),
        strip_(strip.tile),
        queries_(tile_span(strip_, slice_.queries)) {}

  TileCounts run() {
    start();
    if (terms_.kinds.skips) {
      attend_likely_tiles_first();
    } else {
      mask::for_each_tile(plan_, slice_, strip_, [&](int tile, bool partial) { attend(tile, partial); });
    }
    finish();
    return counts_;
  }

 private:
  Interval all_queries() const { return {0, length_of(queries_)}; }
  Tokens own_tokens(const Tensor& tensor) const { return queries_of(tensor, slice_, queries_.begin); }

  template <class Visit>
  void for_each_panel(Visit visit) const {
    RunningSoftmax* softmax = scratch_.softmaxes;
    for_each_part(length_of(queries_), kernels_.panel, [&](Interval panel) { visit(panel, *softmax++); });
  }

  void start() const {
    kernels_.load_transposed(scratch_.q_t.columns_in(all_queries()), own_tokens(problem_.q()), scale_.sign);
    clear(scratch_.out_t.columns_in(all_queries()), kernels_.panel);
    for_each_panel([](Interval, RunningSoftmax& softmax) {
      std::ranges::fill(softmax.maximum, -kInfinity);
      std::ranges::fill(softmax.sum, 0.0F);
    });
  }

  // The sooner a row meets its large weights, the more it can skip. Models give them to the first keys and the latest.
  void attend_likely_tiles_first() {
    if (plan_.tiles.tiles_in(slice_) == 0) return;
    const mask::Cover first = cover_of(plan_, slice_, strip_, 0);
    if (first.some_visible) attend(0, first.some_hidden);
    for_each_tile_falling(plan_, slice_, strip_, [&](int tile, bool partial) {
      if (tile != 0) attend(tile, partial);
    });
  }

  void attend(int tile, bool partial) {
    const Interval keys = tile_span(tile, slice_.keys);
    const int kv_head = slice_.head / problem_.shape().group();
    const Matrix k = scratch_.k.rows_in({0, length_of(keys)});
    const Matrix v = scratch_.v.rows_in({0, length_of(keys)});
    kernels_.load(k, keys_of(problem_.k(), slice_, kv_head, keys.begin), 1);
    bool has_v = false;  // until a panel needs it

    const TileMask mask(plan_, slice_, {queries_, keys}, partial);
    const TileTerms tile_terms(terms_, kernels_, slice_, {queries_, keys}, TileTerms::Lanes::queries, scratch_.bias);
    for_each_panel([&](Interval panel, RunningSoftmax& softmax) {
      const Interval seen = mask.keys_seen_by(panel);
      if (length_of(seen) == 0) return;
      const Matrix scores = scratch_.scores.rows_in(seen).columns_in({0, length_of(panel)});
      kernels_.multiply(scores, k.rows_in(seen), scratch_.q_t.columns_in(panel));
      if (terms_.kinds.changes_scores()) kernels_.apply_terms(scores, tile_terms.panel(seen, panel), {});
      mask.hide_in_query_panel(kernels_, scores, seen, panel);
      if (terms_.kinds.skips && skip(scores, softmax, panel)) return;

      kernels_.softmax_step(scores, softmax, scale_.rate);
      if (terms_.kinds.dropout) kernels_.drop(scores, scores, tile_terms.panel(seen, panel));
      if (!std::exchange(has_v, true)) kernels_.load(v, keys_of(problem_.v(), slice_, kv_head, keys.begin), 1);
      kernels_.multiply_add(scratch_.out_t.columns_in(panel), v.rows_in(seen).transposed(), scores, softmax.decay);
    });
  }

  bool skip(const Matrix& scores, const RunningSoftmax& softmax, Interval panel) {
    const float limit = terms_.log2_negligible(slice_, queries_.begin + panel.end - 1);
    const bool negligible = kernels_.negligible_so_far(scores, softmax, scale_.rate, limit);
    ++counts_.softmax_tested;
    counts_.softmax_skipped += negligible ? 1 : 0;
    return negligible;
  }

  void finish() const {
    const i64 first_row = row_index(problem_.shape(), slice_, queries_.begin);
    for_each_panel([&](Interval panel, RunningSoftmax& softmax) {
      for (int lane = 0; lane < length_of(panel); ++lane) {
        softmax.sum[lane] = finish_row(first_row + panel.begin + lane, softmax.maximum[lane], softmax.sum[lane]);
      }
      kernels_.normalize(scratch_.out_t.columns_in(panel), softmax);
    });
    kernels_.store_transposed(own_tokens(outputs_.out), scratch_.out_t.columns_in(all_queries()), 1);
  }

  // Stores a row's statistics, and returns what its output must be divided by.
  float finish_row(i64 row, float maximum, float sum) const {
    const float pivot = sum == 0 ? 0 : maximum;
    const float remainder = sum == 0 ? -kInfinity : std::log(sum);
    const double pivot_logit = scale_.to_logit * pivot;
    scores::WithSink total{static_cast<float>(pivot_logit + remainder), remainder, 1};
    if (terms_.kinds.sinks && !plan_.tiles.sequences.is_padding(slice_)) {
      total = scores::add_sink<ScalarMath>(static_cast<float>(pivot_logit), remainder, terms_.inputs.sink(slice_.head));
    }
    static_cast<float*>(outputs_.lse.data)[row] = total.lse;
    if (outputs_.normalizers) {
      float* normalizer = static_cast<float*>(outputs_.normalizers->data) + 2 * row;
      normalizer[0] = pivot;
      normalizer[1] = total.remainder;
    }
    return sum == 0 ? 0 : sum / total.share;
  }

  const Problem& problem_;
  const Outputs& outputs_;
  const Terms& terms_;
  const mask::Plan& plan_;
  const Kernels& kernels_;
  const Scratch scratch_;
  const Scale scale_;
  const mask::Slice slice_;
  const int strip_;
  const Interval queries_;
  TileCounts counts_{};
};

using Workspace = PerThread<Scratch>;

}  // namespace

void reserve_forward(const Call& call, const mask::Plan& /*plan*/, int threads, Arena& workspace) {
  Workspace{call.problem.shape(), Terms(call).kinds, threads, workspace};
}

void run_forward(const Call& call, const mask::Plan& plan, const Kernels& kernels, int threads, Arena& workspace) {
  const Shape& shape = call.problem.shape();
  const Terms terms(call);
  const Workspace scratch(shape, terms.kinds, threads, workspace);
  std::atomic<std::int64_t> tested = 0, skipped = 0;
  for_each_task(shape.batch, shape.heads, plan.tiles.strips, threads, [&](const Task& task) {
    const int id = plan.tiles.id_at(task.batch, task.head, task.rank);
    const mask::PlacedTile strip = plan.tiles.strip_with_id(task.batch, task.head, id);
    if (!strip.exists) return;
    const TileCounts counts = QueryStrip(call, terms, plan, kernels, strip, scratch[task.thread]).run();
    if (counts.softmax_tested == 0) return;
    tested += counts.softmax_tested;
    skipped += counts.softmax_skipped;
  });
  if (call.outputs.tile_counts) {
    auto& counts = *static_cast<TileCounts*>(call.outputs.tile_counts->data);
    counts.softmax_tested = tested;
    counts.softmax_skipped = skipped;
  }
}

}  // namespace tilewise::cpu
