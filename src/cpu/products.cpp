#include "cpu/products.h"

#include <utility>

namespace tilewise::cpu {

void TileCopy::load(const Kernels& kernels, const Scattered& tokens, int count) {
  if (count <= count_ && std::equal(tokens.tokens, tokens.tokens + count, tokens_)) return;
  kernels.gather(room_.rows_in({0, count}), tokens);
  std::copy_n(tokens.tokens, count, tokens_);
  count_ = count;
}

Products::Products(const Problem& problem, const mask::Sequences& sequences, const Kernels& kernels, const Rows& rows,
                   float q_factor, const Room& room, Copies& copies)
    : problem_(problem),
      sequences_(sequences),
      kernels_(kernels),
      rows_(rows),
      room_(room),
      copies_(copies),
      narrow_(RowCut(problem, rows.slice).is_narrow(kernels)) {
  const Interval all{0, rows.count()};
  const Matrix& q = narrow_ ? room.q : copies.k.vacate();
  rows.for_each_head([&](mask::Slice slice, Interval own) {
    kernels.load(q.rows_in(own), queries_of(problem.q(), slice, rows.queries.begin), q_factor);
  });
  if (narrow_) {
    clear(room.out.rows_in(all), kernels.panel);
  } else {
    const int lanes = round_up(all.end, kernels.panel);
    clear(q.rows_in({all.end, lanes}), kernels.panel);
    kernels.transpose(room.q_t, q.rows_in({0, lanes}));
    clear(room.out_t.columns_in(all), kernels.panel);
  }
}

void Products::take(const KeyList& keys) {
  key_count_ = keys.count;
  mask::KeyRow key_rows[kTile];
  const std::span rows(key_rows, keys.count);
  std::ranges::transform(
      std::span(keys.position, keys.count), key_rows,
      [sequences = sequences_, slice = rows_.slice](int key) { return sequences.row_of(slice, key); });
  all_exist_ = !sequences_.paged || std::ranges::all_of(rows, [](mask::KeyRow row) { return row.exists(); });

  const int kv_head = rows_.slice.head / problem_.shape().group();
  k_ = k_addresses_.of_keys(problem_.k(), kv_head, rows);
  v_ = v_addresses_.of_keys(problem_.v(), kv_head, rows);
  if (!problem_.terms().skip_threshold) k_addresses_.lead_to(v_);
  fetch(problem_.k(), k_, k_addresses_, copies_.k);
  has_v_ = false;
}

// Copies the tokens, unless they can be read in place.
void Products::fetch(const Tensor& tensor, Scattered& tokens, Addresses& addresses, TileCopy& copy) const {
  if (narrow_ && all_exist_ && tensor.strides[3] == 1 && copy.matrix().columns % kMaxLanes == 0) return;
  copy.load(kernels_, tokens, key_count_);
  if (narrow_) tokens = addresses.of_rows(copy.matrix().rows_in({0, key_count_}));
}

void Products::find_scores(const Matrix& scores, Interval keys, Interval panel) const {
  if (narrow_) {
    kernels_.dot_tokens(scores, k_.from(keys.begin), room_.q.rows_in(panel));
  } else {
    kernels_.multiply(scores, copies_.k.matrix().rows_in(keys), room_.q_t.columns_in(panel));
  }
}

void Products::add_values(const Matrix& weights, Interval keys, Interval panel, const float* decay) {
  if (!std::exchange(has_v_, true)) fetch(problem_.v(), v_, v_addresses_, copies_.v);
  if (narrow_) {
    kernels_.add_tokens(room_.out.rows_in(panel), weights, v_.from(keys.begin), decay);
  } else {
    kernels_.multiply_add(room_.out_t.columns_in(panel), copies_.v.matrix().rows_in(keys).transposed(), weights, decay);
  }
}

Matrix Products::output() const {
  const Interval all{0, rows_.count()};
  if (narrow_) return room_.out.rows_in(all);
  const Matrix& out = copies_.v.vacate();
  kernels_.transpose(out, room_.out_t.columns_in(all));
  return out.rows_in(all);
}

}  // namespace tilewise::cpu
