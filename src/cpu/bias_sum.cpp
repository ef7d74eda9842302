#include "cpu/bias_sum.h"

#include <limits>
#include <memory>
#include <thread>

#include "core/parallel.h"

namespace tilewise::cpu {
namespace {

// Calls run(first, count) for consecutive pieces of an array.
template <class Run>
void for_each_piece(i64 elements, int threads, Run run) {
  constexpr i64 kPiece = kTile * kTile;
  parallel_for(ceil_div(elements, kPiece), threads, [&](i64 piece, int /*thread*/) {
    run(piece * kPiece, static_cast<int>(min(kPiece, elements - piece * kPiece)));
  });
}

}  // namespace

BiasSum::BiasSum(const Tensor& gradient, const Shape& shape, const mask::Plan& plan, Arena& workspace)
    : gradient_(gradient),
      shape_(shape),
      plan_(plan),
      sums_(gradient.dtype == DType::float32 ? static_cast<float*>(gradient.data)
                                             : workspace.take<float>(round_up<i64>(gradient.elements(), kMaxLanes))),
      steps_done_(workspace.take<std::atomic<i64>>(i64{shape.batch} * shape.kv_heads * plan.tiles.strips)) {}

void BiasSum::reset(int threads) const {
  for_each_piece(gradient_.elements(), threads, [&](i64 first, int count) { std::fill_n(sums_ + first, count, 0.0F); });
  std::uninitialized_fill_n(steps_done_, i64{shape_.batch} * shape_.kv_heads * plan_.tiles.strips, -1);
}

template <class Act>
void BiasSum::take_turn(int batch, int kv_head, int id, i64 step, Act act) const {
  const bool across_batch = gradient_.shape[0] == 1, across_heads = gradient_.shape[1] == 1;
  const i64 own = i64{batch} * shape_.kv_heads + kv_head;
  const auto done = [&](i64 head) -> std::atomic<i64>& { return steps_done_[head * plan_.tiles.strips + id]; };
  // It is enough to wait for the nearest earlier sharer, which has waited for the others.
  if ((across_heads && kv_head > 0) || (across_batch && batch > 0)) {
    const std::atomic<i64>& nearest = done(own - (across_heads ? 1 : shape_.kv_heads));
    while (nearest.load(std::memory_order_acquire) < step) std::this_thread::yield();
  }
  act();
  done(own).store(step, std::memory_order_release);
}

void BiasSum::add(mask::Slice slice, int strip, int tile, const Matrix& term) const {
  const i64 entries = gradient_.shape[1];
  const i64 entry = (gradient_.shape[0] == 1 ? 0 : slice.batch) * entries + slice.head * entries / shape_.heads;
  const i64 stride = gradient_.shape[3];
  const auto [queries, keys] = plan_.tiles.rect(slice, strip, tile);
  float* corner =
      sums_ + (entry * shape_.queries + slice.first_query + queries.begin) * stride + slice.first_key + keys.begin;
  const int tiles = plan_.tiles.tiles_in(slice);
  const i64 step = i64{slice.head % shape_.group()} * tiles + tiles - 1 - tile;
  const int id = plan_.tiles.sequences.first_tile_id(slice, plan_.tiles.owned) + strip;
  // Not by whole vectors, which would reach into another strip's keys.
  take_turn(slice.batch, slice.head / shape_.group(), id, step, [&] {
    for (int row = 0; row < term.rows; ++row) {
      float* sums = corner + row * stride;
      std::transform(sums, sums + term.columns, term.at(row), sums, std::plus{});
    }
  });
}

void BiasSum::finish_strip(int batch, int kv_head, int id) const {
  take_turn(batch, kv_head, id, std::numeric_limits<i64>::max(), [] {});
}

void BiasSum::store(const Kernels& kernels, int threads) const {
  if (gradient_.dtype == DType::float32) return;
  for_each_piece(gradient_.elements(), threads, [&](i64 first, int count) {
    kernels.store(one_token(gradient_, first, 1), {sums_ + first, 1, count, 0}, 1);
  });
}

}  // namespace tilewise::cpu
