#include "cpu/splits.h"

#include <array>
#include <cmath>
#include <new>
#include <span>
#include <thread>
#include <tuple>

#include "core/parallel.h"

namespace tilewise::cpu {
namespace {

// A shorter part would spend over a twentieth of its time on starting and merging.
constexpr int kLeastVisits = 4;
constexpr int kMostParts = 64;

// How many rows could be split, whatever the lengths hold.
i64 most_split_rows(const Problem& problem, const mask::Plan& plan) {
  const Shape& shape = problem.shape();
  const Layout& layout = problem.layout();
  const int keys = plan.indices.given ? plan.indices.count : shape.keys;
  const int tile = plan.indices.given ? kTile : plan.tiles.visited.size;
  if (ceil_div(keys, tile) < 2 * kLeastVisits) return 0;
  if (layout.cu_seqlens_q() == nullptr) {
    return shape.queries <= kFewQueries ? i64{shape.batch} * shape.heads * shape.queries : 0;
  }
  i64 sequences = layout.sequences(shape);
  if (layout.packing && !plan.indices.given) sequences = min<i64>(sequences, keys / ((2 * kLeastVisits - 1) * tile));
  return shape.heads * min<i64>(sequences * kFewQueries, shape.queries);
}

// Like the kernels' exponential, it gives zero where products could become subnormal.
float decay_of(float maximum, float new_maximum, float rate) {
  if (maximum == new_maximum) return 1;
  const float exponent = (maximum - new_maximum) * rate;
  return exponent < kLowestExponent ? 0 : std::exp2(exponent);
}

}  // namespace

Interval Split::ranks_of(int part) const {
  const auto start = [&](i64 index) { return ranks.begin + static_cast<int>(index * length_of(ranks) / parts); };
  return {start(part), start(part + 1)};
}

bool Split::add(int part, const RowSums& term, float rate) {
  while (parts_done.load(std::memory_order_acquire) < part) std::this_thread::yield();
  for (int row = 0; row < total.out.rows; ++row) {
    const float maximum = max(total.maximum[row], term.maximum[row]);
    const auto join = [old = decay_of(total.maximum[row], maximum, rate),
                       own = decay_of(term.maximum[row], maximum, rate)](float a, float b) {
      return a * old + b * own;
    };
    float* out = total.out.at(row);
    std::transform(out, out + total.out.columns, term.out.at(row), out, join);
    total.sum[row] = join(total.sum[row], term.sum[row]);
    total.maximum[row] = maximum;
  }
  parts_done.store(part + 1, std::memory_order_release);
  return part + 1 == parts;
}

Splits::Splits(const Call& call, const mask::Plan& plan, Arena& workspace)
    : most_parts_(call.config.splits > 0 ? call.config.splits : kMostParts),
      most_rows_(most_split_rows(call.problem, plan)),
      stride_(round_up(call.problem.shape().value_dim, kMaxLanes)),
      outs_(workspace.take<float>(most_rows_ * stride_)),
      statistics_(workspace.take<float>(kColumns * most_rows_)),
      splits_(workspace.take<Split>(most_rows_)),
      order_(workspace.take<Split*>(most_rows_)) {}

int Splits::parts_for(int visits) const { return clamp(visits / kLeastVisits, 1, most_parts_); }

void Splits::add(const Rows& rows, Interval ranks, const RowSums& known) {
  const i64 first = rows_taken_.fetch_add(rows.count()), index = count_++;
  const auto keep = [&](Column column, const float* values) {
    return std::copy_n(values, rows.count(), statistics_ + column * most_rows_ + first) - rows.count();
  };
  const Matrix out{outs_ + first * stride_, rows.count(), known.out.columns, stride_};
  for (int row = 0; row < out.rows; ++row) std::copy_n(known.out.at(row), stride_, out.at(row));
  order_[index] = new (splits_ + index) Split{.rows = rows,
                                              .ranks = ranks,
                                              .parts = parts_for(length_of(ranks)),
                                              .total = {out, keep(kMaximum, known.maximum), keep(kSum, known.sum)},
                                              .known_maximum = keep(kKnownMaximum, known.maximum),
                                              .known_sum = keep(kKnownSum, known.sum),
                                              .parts_done = 0};
}

// Round r runs part r of each split that has one. So a part seldom waits for its turn, and the heads of a sequence,
// whose keys often share pages of memory, read them at about the same time.
void Splits::for_each_part(int threads, const std::function<void(Split&, int, int)>& run) {
  const std::span order(order_, count_);
  std::ranges::sort(order, {}, [](const Split* split) {
    return std::tuple(-split->parts, split->rows.slice.sequence, split->rows.slice.head);
  });
  std::array<i64, kMostParts + 1> starts{};
  for (int round = 0; round < kMostParts; ++round) {
    const auto end = std::ranges::partition_point(order, [&](const Split* split) { return split->parts > round; });
    starts[round + 1] = starts[round] + (end - order.begin());
  }
  parallel_for(starts.back(), threads, [&](i64 task, int thread) {
    const int round = static_cast<int>(std::ranges::upper_bound(starts, task) - starts.begin()) - 1;
    run(*order[task - starts[round]], round, thread);
  });
}

}  // namespace tilewise::cpu
