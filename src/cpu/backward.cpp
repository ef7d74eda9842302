// The backward pass, which mirrors the forward one. A strip owns one tile of keys, which lie along the SIMD lanes, and
// streams past them the queries of every head in their group. It alone writes their dk and dv, and shares dq's sum.
#include <limits>
#include <utility>

#include "cpu/dq_sum.h"
#include "cpu/inplace_vector.h"
#include "cpu/passes.h"
#include "cpu/scale.h"
#include "cpu/schedule.h"
#include "cpu/term_gradients.h"
#include "cpu/tile_mask.h"
#include "cpu/tiles.h"

namespace tilewise::cpu {
namespace {

// A strip of keys holds five tiles, so more of them only crowd each other out of the cache.
constexpr int kMostInConvoy = 2;

struct ThreadScratch {
  ThreadScratch(const Shape& shape, scores::Kinds kinds, Arena& arena)
      : q(take_matrix(arena, kTile, shape.head_dim)),
        d_out(take_matrix(arena, kTile, shape.value_dim)),
        dq(take_matrix(arena, kTile, shape.head_dim)),
        weights(take_matrix(arena, kTile, kMaxPanel)),
        d_scores(take_matrix(arena, kTile, kTile)),
        bias(TileTerms::take_room(arena, kinds)),
        d_bias(take_matrix(arena, kinds.d_bias == scores::Bias::per_element ? kTile : 0, kTile)),
        cap_slopes(take_matrix(arena, kinds.softcap ? kTile : 0, kMaxPanel)) {}

  Matrix q, d_out, dq, weights, d_scores;
  Matrix bias, d_bias, cap_slopes;  // without rows, unless a term needs them
};

// A name that ends in _t has a token in each column.
struct StripScratch {
  StripScratch(const Shape& shape, scores::Kinds /*kinds*/, Arena& arena)
      : k(take_matrix(arena, kTile, shape.head_dim)),
        k_t(take_matrix(arena, shape.head_dim, kTile)),
        v_t(take_matrix(arena, shape.value_dim, kTile)),
        dk_t(take_matrix(arena, shape.head_dim, kTile)),
        dv_t(take_matrix(arena, shape.value_dim, kTile)) {}

  Matrix k, k_t, v_t, dk_t, dv_t;
};

struct Workspace {
  // The gradient of a bias per element has a walk of its own, for one strip.
  Workspace(const Call& call, const Terms& terms, const mask::Plan& plan, int threads, Arena& arena)
      : shape(call.problem.shape()),
        convoys(shape.batch, shape.kv_heads, plan.tiles,
                terms.kinds.d_bias == scores::Bias::per_element ? 1 : kMostInConvoy, threads),
        of_threads(shape, terms.kinds, threads, arena),
        of_strips(shape, terms.kinds, convoys.places(), arena),
        rows(arena.take<QueryTerms>(i64{shape.batch} * shape.heads * shape.queries)),
        term_gradients(call, terms, plan, arena),
        dq(shape, term_gradients.dq_columns(), plan, arena) {}

  const Shape& shape;
  Convoys convoys;
  Scratches<ThreadScratch> of_threads;
  Scratches<StripScratch> of_strips;
  QueryTerms* rows;  // [B, H, Sq]
  TermGradients term_gradients;
  DqSum dq;
};

// The mean gradient of a row's weights is d_out . out. It is summed just as each weight's own gradient d_out . v is, so
// the two cancel exactly where out = v, however large.
void find_query_terms(const Call& call, const Kernels& kernels, const Workspace& workspace, mask::Slice slice,
                      Interval queries, int thread) {
  const Shape& shape = call.problem.shape();
  const StripScratch scratch = workspace.of_strips[thread];
  const Matrix out_t = scratch.v_t.columns_in({0, length_of(queries)});
  const Matrix d_out_t = scratch.dv_t.columns_in({0, length_of(queries)});
  kernels.load_transposed(out_t, queries_of(call.outputs.out, slice, queries.begin), 1);
  kernels.load_transposed(d_out_t, queries_of(call.gradients->d_out, slice, queries.begin), 1);
  float dots[kTile];
  kernels.dot_columns(dots, out_t, d_out_t);

  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): check_gradients requires them
  const auto* normalizers = static_cast<const float*>(call.outputs.normalizers->data);
  const auto* d_lse = call.gradients->d_lse ? static_cast<const float*>(call.gradients->d_lse->data) : nullptr;
  for (int query = queries.begin; query < queries.end; ++query) {
    const i64 row = row_index(shape, slice, query);
    const float remainder = normalizers[2 * row + 1];
    if (remainder == -std::numeric_limits<float>::infinity()) {
      workspace.rows[row] = {};  // every score is -inf, so any finite terms give zeros
    } else {
      // A sink that is alone in its row may be too low for this to be finite, and a hidden score must stay -inf.
      const double log2_sum = max<double>(remainder * std::numbers::log2e, std::numeric_limits<float>::lowest());
      workspace.rows[row] = {.pivot = normalizers[2 * row],
                             .log2_sum = static_cast<float>(log2_sum),
                             .mean_d_weight = dots[query - queries.begin] - (d_lse == nullptr ? 0 : d_lse[row])};
    }
  }
}

// What all tasks share.
struct BackwardPass {
  const Problem& problem;
  const Gradients& gradients;
  const Terms& terms;
  const mask::Plan& plan;
  const Kernels& kernels;
  const Workspace& workspace;
  const Scale scale;
};

class KeyStrip {
 public:
  KeyStrip(const BackwardPass& pass, int kv_head, const mask::PlacedTile& strip, const StripScratch& scratch,
           const ThreadScratch& shared)
      : problem_(pass.problem),
        gradients_(pass.gradients),
        terms_(pass.terms),
        plan_(pass.plan),
        kernels_(pass.kernels),
        workspace_(pass.workspace),
        scratch_(scratch),
        shared_(shared),
        scale_(pass.scale),
        slice_(strip.slice),
        kv_head_(kv_head),
        strip_(strip.tile),
        keys_(plan_.tiles.owned.span(slice_, strip_)),
        key_list_(keys_),
        narrow_(RowCut(problem_, slice_).is_narrow(kernels_)),
        first_unfinished_(workspace_.dq.first_unfinished(slice_, kv_head_)) {}

  const mask::Slice& slice() const { return slice_; }
  int tile() const { return strip_; }
  Interval all_keys() const { return {0, length_of(keys_)}; }

  void start() const {
    kernels_.load(scratch_.k.rows_in(all_keys()), own_tokens(problem_.k()), 1);
    kernels_.load_transposed(scratch_.k_t.columns_in(all_keys()), own_tokens(problem_.k()), 1);
    kernels_.load_transposed(scratch_.v_t.columns_in(all_keys()), own_tokens(problem_.v()), 1);
    clear(scratch_.dk_t.columns_in(all_keys()), kernels_.panel);
    clear(scratch_.dv_t.columns_in(all_keys()), kernels_.panel);
  }

  // The tile's q and d_out must be in the thread's scratch.
  void differentiate(mask::Slice slice, int tile, bool partial) {
    const scores::Kinds kinds = terms_.kinds;
    const TermGradients& term_gradients = workspace_.term_gradients;
    const Interval queries = plan_.tiles.visited.span(slice, tile);
    const Matrix q = shared_.q.rows_in({0, length_of(queries)});
    const Matrix d_out = shared_.d_out.rows_in({0, length_of(queries)});
    const QueryTerms* rows = workspace_.rows + row_index(problem_.shape(), slice, queries.begin);
    const float log2_limit = kinds.skips ? terms_.log2_negligible(slice, queries.end - 1) : 0;
    if (term_gradients.by_token()) of_queries_ = of_keys_ = {};

    const TileMask mask(plan_, {slice, 1, queries}, key_list_, partial);
    const TileTerms tile_terms(terms_, kernels_, {slice, 1, queries}, key_list_, TileTerms::Lanes::keys, shared_.bias);
    const Matrix all_d_scores = shared_.d_scores.rows_in({0, q.rows}).columns_in(all_keys());
    if (partial || kinds.skips) clear(all_d_scores, kernels_.panel);  // for what panels skip
    Interval kept{0, 0};                                              // holds the panels that are not skipped
    for_each_part(length_of(keys_), kernels_.panel, [&](Interval panel) {
      const Interval seeing = mask.queries_seeing(panel);
      if (length_of(seeing) == 0) return;
      const PanelTerms terms = tile_terms.panel(seeing, panel);
      const Matrix weights = shared_.weights.rows_in(seeing).columns_in({0, length_of(panel)});
      find_scores(weights, q.rows_in(seeing), panel);
      if (kinds.changes_scores()) kernels_.apply_terms(weights, terms, shared_.cap_slopes);
      mask.hide_in_key_panel(kernels_, weights, seeing, panel);
      if (kinds.skips && kernels_.negligible(weights, rows + seeing.begin, scale_.rate, log2_limit)) return;
      kept = {kept.end == 0 ? panel.begin : kept.begin, panel.end};

      const Matrix d_scores = all_d_scores.rows_in(seeing).columns_in(panel);
      const Matrix& used_weights = kinds.dropout ? d_scores : weights;  // d_scores is not yet in use
      kernels_.recompute_weights(weights, rows + seeing.begin, scale_.rate);
      if (kinds.dropout) kernels_.drop(used_weights, weights, terms);
      kernels_.multiply_add(scratch_.dv_t.columns_in(panel), d_out.rows_in(seeing).transposed(), used_weights, nullptr);

      kernels_.multiply(d_scores, d_out.rows_in(seeing), scratch_.v_t.columns_in(panel));
      if (kinds.dropout) kernels_.drop(d_scores, d_scores, terms);
      kernels_.softmax_gradient(d_scores, weights, rows + seeing.begin);
      differentiate_terms(d_scores, terms, seeing, panel);
      kernels_.multiply_add(scratch_.dk_t.columns_in(panel), q.rows_in(seeing).transposed(), d_scores, nullptr);
    });

    const Matrix dq = shared_.dq.rows_in({0, q.rows});
    kernels_.multiply(dq, all_d_scores.columns_in(kept), scratch_.k.rows_in(kept));
    term_gradients.append_to_dq(dq, of_queries_);
    term_gradients.add(slice, keys_, of_keys_);
    workspace_.dq.add(kernels_, slice, {first_unfinished_, strip_}, tile, dq);
  }

  // q brought the scale's sign into dk.
  void finish() const {
    const auto rest = static_cast<float>(scale_.rest);
    kernels_.store_transposed(own_tokens(gradients_.dk), scratch_.dk_t.columns_in(all_keys()), rest);
    kernels_.store_transposed(own_tokens(gradients_.dv), scratch_.dv_t.columns_in(all_keys()), 1);
  }

 private:
  Tokens own_tokens(const Tensor& tensor) const { return keys_of(tensor, slice_, kv_head_, keys_.begin); }

  // They must round as in the forward pass: beside a huge pivot, one bit would change a weight beyond measure.
  void find_scores(const Matrix& scores, const Matrix& q, Interval keys) const {
    if (narrow_) {
      clear(scores, kernels_.panel);
      kernels_.dot_tokens(scores.transposed(), Addresses().of_rows(scratch_.k.rows_in(keys)), q);
    } else {
      kernels_.multiply(scores, q, scratch_.k_t.columns_in(keys));
    }
  }

  // Turns the gradient of a panel's scores into that of its products, without the scale. On the way it passes the
  // terms.
  void differentiate_terms(const Matrix& gradient, const PanelTerms& terms, Interval queries, Interval keys) {
    switch (terms.kinds.d_bias) {
      case scores::Bias::none: break;
      case scores::Bias::per_key: kernels_.add_column_sums(of_keys_.bias + keys.begin, gradient); break;
      case scores::Bias::per_query: kernels_.add_row_sums(of_queries_.bias + queries.begin, gradient); break;
      case scores::Bias::per_element: kernels_.add(shared_.d_bias.rows_in(queries).columns_in(keys), gradient); break;
    }
    if (terms.kinds.softcap) kernels_.multiply_elements(gradient, shared_.cap_slopes);
    if (terms.kinds.d_gate) {
      kernels_.gate_gradient(of_queries_.gate + queries.begin, of_keys_.gate + keys.begin, gradient, terms);
    }
  }

  const Problem& problem_;
  const Gradients& gradients_;
  const Terms& terms_;
  const mask::Plan& plan_;
  const Kernels& kernels_;
  const Workspace& workspace_;
  const StripScratch scratch_;
  const ThreadScratch& shared_;
  const Scale scale_;
  const mask::Slice slice_;  // of the first head in the group
  const int kv_head_, strip_;
  const Interval keys_;
  const KeyList key_list_;
  const bool narrow_;
  const int first_unfinished_;
  TokenSums of_queries_, of_keys_;  // of the tile at hand
};

// Rising strips of one slice.
class KeyConvoy {
 public:
  KeyConvoy(const BackwardPass& pass, int thread)
      : pass_(pass),
        plan_(pass.plan),
        shared_(pass.workspace.of_threads[thread]),
        places_(pass.workspace.convoys.places_of(thread)) {}

  void add(int kv_head, const mask::PlacedTile& strip) {
    if (!strips_.empty() && strips_[0].slice().sequence != strip.slice.sequence) run();
    strips_.emplace_back(pass_, kv_head, strip, pass_.workspace.of_strips[places_.begin + strips_.size()], shared_);
  }

  void run() {
    if (strips_.empty()) return;
    for (const KeyStrip& strip : strips_) strip.start();
    if (const auto& bias_sum = pass_.workspace.term_gradients.bias_sum()) {
      walk_with_bias(strips_[0], *bias_sum);
    } else {
      walk();
    }
    for (const KeyStrip& strip : strips_) strip.finish();
    strips_.clear();
  }

 private:
  int end_of_group() const { return strips_[0].slice().head + pass_.problem.shape().group(); }

  // Under causal masks and windows, falling order brings a strip to each tile no sooner than the strip before it, so it
  // seldom waits for its turn at dq.
  void walk() {
    for (mask::Slice slice = strips_[0].slice(); slice.head < end_of_group(); ++slice.head) {
      for (int word = mask::word_count(plan_, slice) - 1; word >= 0; --word) walk_word(slice, word);
    }
  }

  void walk_word(mask::Slice slice, int word) {
    mask::TileWord tiles[kMostInConvoy];
    u32 left = 0;
    for (int i = 0; i < strips_.size(); ++i) {
      tiles[i] = mask::tile_word(plan_, slice, strips_[i].tile(), word);
      left |= tiles[i].visited;
    }
    while (left != 0) {
      const int bit = bit_width(left) - 1, tile = word * kWordBits + bit;
      left ^= 1U << bit;
      load_queries(slice, tile);
      for (int i = 0; i < strips_.size(); ++i) {
        if ((tiles[i].visited >> bit & 1) != 0)
          strips_[i].differentiate(slice, tile, (tiles[i].partial >> bit & 1) != 0);
      }
    }
  }

  // Heads that share a tile of the bias's gradient visit it together, and then need only one turn at it.
  void walk_with_bias(KeyStrip& strip, const BiasSum& bias_sum) const {
    const int heads = bias_sum.heads_together();
    for (mask::Slice first = strip.slice(); first.head < end_of_group(); first.head += heads) {
      for (int tile = plan_.tiles.tiles_in(first) - 1; tile >= 0; --tile) {
        const Matrix term =
            shared_.d_bias.rows_in({0, length_of(plan_.tiles.visited.span(first, tile))}).columns_in(strip.all_keys());
        bool visited = false;
        for (mask::Slice slice = first; slice.head < first.head + heads; ++slice.head) {
          const mask::Cover cover = cover_of(plan_, slice, strip.tile(), tile);
          if (!cover.some_visible) continue;
          if (!std::exchange(visited, true)) clear(term, pass_.kernels.panel);
          load_queries(slice, tile);
          strip.differentiate(slice, tile, cover.some_hidden);
        }
        if (visited) bias_sum.add(first, strip.tile(), tile, term);
      }
    }
  }

  void load_queries(mask::Slice slice, int tile) const {
    const Interval queries = plan_.tiles.visited.span(slice, tile), all{0, length_of(queries)};
    pass_.kernels.load(shared_.q.rows_in(all), queries_of(pass_.problem.q(), slice, queries.begin), pass_.scale.sign);
    pass_.kernels.load(shared_.d_out.rows_in(all), queries_of(pass_.gradients.d_out, slice, queries.begin), 1);
  }

  const BackwardPass& pass_;
  const mask::Plan& plan_;
  const ThreadScratch shared_;
  const Interval places_;
  InplaceVector<KeyStrip, kMostInConvoy> strips_;
};

// Calls run(slice, tile, thread) for every tile of queries, the padding's too.
template <class Run>
void for_each_query_tile(const Shape& shape, const mask::TileMap& tiles, int threads, Run run) {
  for_each_task(shape.batch, shape.heads, tiles.sequences.tile_ids(tiles.visited), threads, [&](const Task& task) {
    const auto [slice, tile, exists] = tiles.sequences.locate(task.batch, task.head, tiles.visited, task.rank);
    if (exists) run(slice, tile, task.thread);
  });
}

}  // namespace

void reserve_backward(const Call& call, const mask::Plan& plan, int threads, Arena& workspace) {
  Workspace{call, Terms(call, plan), plan, threads, workspace};
}

void run_backward(const Call& call, const mask::Plan& plan, const Kernels& kernels, int threads, Arena& arena) {
  const Shape& shape = call.problem.shape();
  const Terms terms(call, plan);
  const Workspace workspace(call, terms, plan, threads, arena);
  const BackwardPass pass{
      call.problem, *call.gradients, terms, plan, kernels, workspace, Scale(call.problem.scale(), terms.kinds)};

  workspace.dq.reset_strips();
  workspace.term_gradients.reset(threads);
  for_each_query_tile(shape, plan.tiles, threads, [&](mask::Slice slice, int tile, int thread) {
    find_query_terms(call, kernels, workspace, slice, plan.tiles.visited.span(slice, tile), thread);
    workspace.dq.reset(slice, tile);
  });
  // By id, as DqSum requires, and not in the plan's order.
  workspace.convoys.for_each([&](const Task& task, Interval ids) {
    KeyConvoy convoy(pass, task.thread);
    for (int id = ids.begin; id < ids.end; ++id) {
      const mask::PlacedTile strip = plan.tiles.strip_with_id(task.batch, task.head * shape.group(), id);
      if (strip.exists) convoy.add(task.head, strip);
    }
    convoy.run();
    for (int id = ids.begin; id < ids.end; ++id) {
      workspace.dq.finish_strip(task.batch, task.head, id);
      if (const auto& sum = workspace.term_gradients.bias_sum()) sum->finish_strip(task.batch, task.head, id);
    }
  });
  for_each_query_tile(shape, plan.tiles, threads, [&](mask::Slice slice, int tile, int /*thread*/) {
    kernels.store(queries_of(call.gradients->dq, slice, tile * plan.tiles.visited.size),
                  workspace.dq.rows(slice, tile).columns_in({0, shape.head_dim}),
                  static_cast<float>(call.problem.scale()));
  });
  workspace.term_gradients.store(workspace.dq, workspace.rows, kernels, threads);
}

}  // namespace tilewise::cpu
