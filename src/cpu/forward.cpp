// The forward pass. A strip owns up to a tile of rows, whose scores lie along the SIMD lanes, and streams keys past
// them. Each panel of rows goes from scores to output while it is in the first-level cache.
#include <atomic>
#include <limits>

#include "cpu/inplace_vector.h"
#include "cpu/passes.h"
#include "cpu/products.h"
#include "cpu/scale.h"
#include "cpu/schedule.h"
#include "cpu/splits.h"
#include "cpu/tile_mask.h"
#include "cpu/tile_terms.h"
#include "cpu/visits.h"

namespace tilewise::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Under a threshold, all parts of a split test against this many visits: the first tile, and the last two, since the
// very last may be nearly empty.
constexpr int kLikelyVisits = 3;

constexpr int kMostInConvoy = 8;

struct ThreadScratch {
  ThreadScratch(const Shape& shape, scores::Kinds kinds, Arena& arena)
      : copies(shape, arena), scores(take_matrix(arena, kTile, kMaxPanel)), bias(TileTerms::take_room(arena, kinds)) {}

  Products::Copies copies;
  Matrix scores, bias;
};

struct StripScratch {
  StripScratch(const Shape& shape, scores::Kinds /*kinds*/, Arena& arena)
      : products(shape, arena), own(take_softmax(arena)), known(take_softmax(arena)) {}

  static RunningSoftmax take_softmax(Arena& arena) {
    return {arena.take<float>(kTile), arena.take<float>(kTile), arena.take<float>(kTile)};
  }

  Products::Room products;
  RunningSoftmax own, known;
};

// What all tasks share.
struct ForwardPass {
  const Call& call;
  const Terms& terms;
  const precision::Scales scales;
  const mask::Plan& plan;
  const Kernels& kernels;
  std::atomic<std::int64_t> tested = 0, skipped = 0;
};

// What multiplies q as it is loaded, and the output as it is stored. All rows of a task share one head of k and v.
struct Descales {
  Descales(const ForwardPass& pass, mask::Slice slice) {
    if (pass.plan.tiles.sequences.is_padding(slice)) return;
    of_products = pass.scales.of_products(slice.sequence, slice.head);
    of_output = pass.scales.of_output(slice.sequence, slice.head);
  }

  float of_products = 1, of_output = 1;
};

class QueryStrip {
 public:
  QueryStrip(ForwardPass& pass, const Rows& rows, const StripScratch& scratch, ThreadScratch& shared)
      : pass_(pass),
        terms_(pass.terms),
        kernels_(pass.kernels),
        scratch_(scratch),
        shared_(shared),
        scale_(pass.call.problem.scale(), terms_.kinds),
        descales_(pass, rows.slice),
        rows_(rows),
        visits_(pass.plan, rows, terms_.kinds.skips ? Visits::Order::likely_first : Visits::Order::rising),
        products_(pass.call.problem, pass.plan.tiles.sequences, kernels_, rows, scale_.sign * descales_.of_products,
                  scratch.products, shared.copies) {
    reset(scratch_.own);
  }

  // In a convoy, a strip takes each step of its walk, and then finishes.
  Visits::Walk walk() const { return {visits_, Visits::kAll}; }
  void step(Visits::Walk& walk) {
    attend_tile(walk.keys(), walk.partial());
    walk.advance();
  }
  void finish() { finish(conclude()); }

  // For few queries: does all the work, or leaves most of it to `splits`.
  void run_or_split(Splits& splits) {
    const Interval later{terms_.kinds.skips ? kLikelyVisits : 0, visits_.count()};
    if (splits.parts_for(length_of(later)) == 1) {
      finish(attend(Visits::kAll));
    } else {
      splits.add(rows_, later, attend({0, later.begin}));
    }
  }

  void run_part(Split& split, int part) {
    is_part_ = true;
    reset(scratch_.known);
    std::copy_n(split.known_maximum, rows_.count(), scratch_.known.maximum);
    std::copy_n(split.known_sum, rows_.count(), scratch_.known.sum);
    if (split.add(part, attend(split.ranks_of(part)), scale_.rate)) finish(split.total);
  }

 private:
  void reset(const RunningSoftmax& softmax) const {
    std::fill_n(softmax.maximum, round_up(rows_.count(), kMaxPanel), -kInfinity);
    std::fill_n(softmax.sum, round_up(rows_.count(), kMaxPanel), 0.0F);
  }

  RowSums attend(Interval ranks) {
    for (Visits::Walk walk(visits_, ranks); !walk.done();) step(walk);
    return conclude();
  }

  RowSums conclude() {
    if (counts_.softmax_tested > 0) {
      pass_.tested += counts_.softmax_tested;
      pass_.skipped += counts_.softmax_skipped;
    }
    return {products_.output(), scratch_.own.maximum, scratch_.own.sum};
  }

  void attend_tile(KeyList keys, bool partial) {
    TileMask mask(pass_.plan, rows_, keys, partial);
    // Many queries seldom all miss a key, and read a bias faster from consecutive ones.
    if (length_of(rows_.queries) <= kFewQueries) mask.drop_unseen(keys);
    if (keys.count == 0) return;

    products_.take(keys);
    const TileTerms tile_terms(terms_, kernels_, rows_, keys, TileTerms::Lanes::queries, shared_.bias);
    for_each_part(rows_.count(), kernels_.panel, [&](Interval panel) {
      const Interval seen = mask.keys_seen_by(panel);
      if (length_of(seen) == 0) return;
      const Matrix scores = shared_.scores.rows_in(seen).columns_in({0, length_of(panel)});
      products_.find_scores(scores, seen, panel);
      if (terms_.kinds.changes_scores()) kernels_.apply_terms(scores, tile_terms.panel(seen, panel), {});
      mask.hide_in_query_panel(kernels_, scores, seen, panel);
      if (terms_.kinds.skips && skip(scores, panel)) return;

      const RunningSoftmax softmax = scratch_.own.from(panel.begin);
      kernels_.softmax_step(scores, softmax, scale_.rate);
      if (terms_.kinds.dropout) kernels_.drop(scores, scores, tile_terms.panel(seen, panel));
      products_.add_values(scores, seen, panel, softmax.decay);
    });
  }

  bool skip(const Matrix& scores, Interval panel) {
    const int last_query = min(rows_.queries.begin + panel.end, rows_.queries.end) - 1;
    const float limit = terms_.log2_negligible(rows_.slice, last_query);
    const auto negligible_beside = [&](const RunningSoftmax& softmax) {
      return kernels_.negligible_so_far(scores, softmax.from(panel.begin), scale_.rate, limit);
    };
    const bool negligible = (is_part_ && negligible_beside(scratch_.known)) || negligible_beside(scratch_.own);
    ++counts_.softmax_tested;
    counts_.softmax_skipped += negligible ? 1 : 0;
    return negligible;
  }

  void finish(const RowSums& sums) const {
    rows_.for_each_head([&](mask::Slice slice, Interval own) {
      const i64 first = row_index(pass_.call.problem.shape(), slice, rows_.queries.begin) - own.begin;
      for (int row = own.begin; row < own.end; ++row) {
        sums.sum[row] = finish_row(slice, first + row, sums.maximum[row], sums.sum[row]);
      }
      kernels_.normalize(sums.out.rows_in(own), sums.sum + own.begin);
      kernels_.store(queries_of(pass_.call.outputs.out, slice, rows_.queries.begin), sums.out.rows_in(own),
                     descales_.of_output);
    });
  }

  // Stores a row's statistics, and returns what its output must be divided by.
  float finish_row(mask::Slice slice, i64 row, float maximum, float sum) const {
    const Outputs& outputs = pass_.call.outputs;
    const float pivot = sum == 0 ? 0 : maximum;
    const float remainder = sum == 0 ? -kInfinity : std::log(sum);
    const double pivot_logit = scale_.to_logit * pivot;
    scores::WithSink total{static_cast<float>(pivot_logit + remainder), remainder, 1};
    if (terms_.kinds.sinks && !pass_.plan.tiles.sequences.is_padding(slice)) {
      total = scores::add_sink<ScalarMath>(static_cast<float>(pivot_logit), remainder, terms_.inputs.sink(slice.head));
    }
    static_cast<float*>(outputs.lse.data)[row] = total.lse;
    if (outputs.normalizers) {
      float* normalizer = static_cast<float*>(outputs.normalizers->data) + 2 * row;
      normalizer[0] = pivot;
      normalizer[1] = total.remainder;
    }
    return sum == 0 ? 0 : sum / total.share;
  }

  ForwardPass& pass_;
  const Terms& terms_;
  const Kernels& kernels_;
  const StripScratch scratch_;
  ThreadScratch& shared_;
  const Scale scale_;
  const Descales descales_;
  const Rows rows_;
  const Visits visits_;
  Products products_;
  bool is_part_ = false;
  TileCounts counts_{};
};

struct Workspace {
  Workspace(const Call& call, const Terms& terms, const mask::Plan& plan, int threads, Arena& arena)
      : convoys(call.problem.shape().batch, call.problem.shape().heads, plan.tiles, kMostInConvoy, threads),
        of_threads(call.problem.shape(), terms.kinds, threads, arena),
        of_strips(call.problem.shape(), terms.kinds, convoys.places(), arena),
        splits(call, plan, arena) {}

  Convoys convoys;
  Scratches<ThreadScratch> of_threads;
  Scratches<StripScratch> of_strips;
  Splits splits;
};

class QueryConvoy {
 public:
  QueryConvoy(ForwardPass& pass, Workspace& workspace, int thread)
      : pass_(pass),
        workspace_(workspace),
        shared_(workspace.of_threads[thread]),
        places_(workspace.convoys.places_of(thread)) {}

  // Few queries share their tiles among heads instead, and so go alone.
  void add(const Rows& rows) {
    const StripScratch scratch = workspace_.of_strips[places_.begin + members_.size()];
    if (Splits::may_split(rows)) {
      QueryStrip(pass_, rows, scratch, shared_).run_or_split(workspace_.splits);
      return;
    }
    members_.emplace_back(pass_, rows, scratch, shared_);
    if (members_.size() == length_of(places_)) run();
  }

  void run() {
    while (Member* member = furthest_behind()) member->strip.step(member->walk);
    for (Member& member : members_) member.strip.finish();
    members_.clear();
  }

 private:
  struct Member {
    Member(ForwardPass& pass, const Rows& rows, const StripScratch& scratch, ThreadScratch& shared)
        : strip(pass, rows, scratch, shared), walk(strip.walk()) {}

    QueryStrip strip;
    Visits::Walk walk;
  };

  // Null once all are done.
  Member* furthest_behind() {
    Member* found = nullptr;
    for (Member& member : members_) {
      if (!member.walk.done() && (found == nullptr || member.walk.turn() < found->walk.turn())) found = &member;
    }
    return found;
  }

  ForwardPass& pass_;
  Workspace& workspace_;
  ThreadScratch shared_;
  const Interval places_;
  InplaceVector<Member, kMostInConvoy> members_;
};

}  // namespace

void reserve_forward(const Call& call, const mask::Plan& plan, int threads, Arena& workspace) {
  Workspace{call, Terms(call, plan), plan, threads, workspace};
}

void run_forward(const Call& call, const mask::Plan& plan, const Kernels& kernels, int threads, Arena& arena) {
  const Terms terms(call, plan);
  Workspace workspace(call, terms, plan, threads, arena);
  ForwardPass pass{call, terms, precision::scales_of(call.problem), plan, kernels};

  workspace.convoys.for_each([&](const Task& task, Interval ranks) {
    QueryConvoy convoy(pass, workspace, task.thread);
    for (int rank = ranks.begin; rank < ranks.end; ++rank) {
      const int id = plan.tiles.id_at(task.batch, task.head, rank);
      const mask::PlacedTile strip = plan.tiles.strip_with_id(task.batch, task.head, id);
      if (!strip.exists) continue;
      RowCut(call.problem, strip.slice).for_each_share(strip, plan.tiles.owned, [&](const Rows& rows) {
        convoy.add(rows);
      });
    }
    convoy.run();
  });
  workspace.splits.for_each_part(threads, [&](Split& split, int part, int thread) {
    ThreadScratch shared = workspace.of_threads[thread];
    QueryStrip(pass, split.rows, workspace.of_strips[thread], shared).run_part(split, part);
  });

  if (call.outputs.tile_counts) {
    auto& counts = *static_cast<TileCounts*>(call.outputs.tile_counts->data);
    counts.softmax_tested = pass.tested;
    counts.softmax_skipped = pass.skipped;
  }
}

}  // namespace tilewise::cpu
