#include "cpu/dq_sum.h"

#include <memory>
#include <thread>

#include "cpu/schedule.h"

namespace tilewise::cpu {

DqSum::DqSum(const Shape& shape, int columns, const mask::Plan& plan, Arena& workspace)
    : shape_(shape),
      plan_(plan),
      tile_ids_(plan.tiles.sequences.tile_ids(plan.tiles.visited)),
      columns_(columns),
      stride_(round_up(columns, kMaxLanes)),
      sums_(workspace.take<float>(i64{shape.batch} * shape.heads * shape.queries * stride_)),
      strips_done_(workspace.take<std::atomic<int>>(i64{shape.batch} * shape.heads * tile_ids_)),
      finished_(workspace.take<std::atomic<bool>>(i64{shape.batch} * shape.kv_heads * plan.tiles.strips)),
      finished_below_(workspace.take<std::atomic<int>>(i64{shape.batch} * shape.kv_heads)) {}

Matrix DqSum::rows(mask::Slice slice, int tile) const {
  const Interval queries = plan_.tiles.visited.span(slice, tile);
  return {sums_ + row_index(shape_, slice, queries.begin) * stride_, length_of(queries), columns_, stride_};
}

void DqSum::reset_strips() const {
  const i64 heads = i64{shape_.batch} * shape_.kv_heads;
  std::uninitialized_fill_n(finished_, heads * plan_.tiles.strips, false);
  std::uninitialized_fill_n(finished_below_, heads, 0);
}

void DqSum::reset(mask::Slice slice, int tile) const {
  clear(rows(slice, tile), kMaxLanes);
  std::construct_at(&strips_done(slice, tile), 0);
}

int DqSum::first_unfinished(mask::Slice slice, int kv_head) const {
  const i64 head = kv_index(slice.batch, kv_head);
  const std::atomic<bool>* finished = finished_ + head * plan_.tiles.strips;
  // The caller's own strip ends the search. If two threads race to store, either answer is true.
  int id = finished_below_[head].load(std::memory_order_acquire);
  while (finished[id].load(std::memory_order_acquire)) ++id;
  finished_below_[head].store(id, std::memory_order_release);
  return max(id - plan_.tiles.sequences.first_tile_id(slice, plan_.tiles.owned), 0);
}

void DqSum::finish_strip(int batch, int kv_head, int id) const {
  finished_[kv_index(batch, kv_head) * plan_.tiles.strips + id].store(true, std::memory_order_release);
}

void DqSum::add(const Kernels& kernels, mask::Slice slice, Interval earlier, int tile, const Matrix& term) const {
  std::atomic<int>& done = strips_done(slice, tile);
  const auto may_yet_add = [&](int strip) { return strip >= max(earlier.begin, done.load(std::memory_order_acquire)); };
  // It is enough to wait for the nearest earlier visitor, which has waited for the others.
  int nearest = earlier.end - 1;
  while (may_yet_add(nearest) && !cover_of(plan_, slice, nearest, tile).some_visible) --nearest;
  while (may_yet_add(nearest)) std::this_thread::yield();
  kernels.add(rows(slice, tile), term);
  done.store(earlier.end + 1, std::memory_order_release);
}

std::atomic<int>& DqSum::strips_done(mask::Slice slice, int tile) const {
  const int id = plan_.tiles.sequences.first_tile_id(slice, plan_.tiles.visited) + tile;
  return strips_done_[(i64{slice.batch} * shape_.heads + slice.head) * tile_ids_ + id];
}

}  // namespace tilewise::cpu
