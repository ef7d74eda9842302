#include "cpu/products.h"

#include <utility>

namespace tilewise::cpu {

Products::Products(const Problem& problem, const mask::Sequences& sequences, const Kernels& kernels, const Rows& rows,
                   float sign, const Room& room)
    : problem_(problem),
      sequences_(sequences),
      kernels_(kernels),
      rows_(rows),
      room_(room),
      narrow_(RowCut(problem, rows.slice).is_narrow(kernels)) {
  const Interval all{0, rows.count()};
  const Matrix& q = narrow_ ? room.q : room.k;
  rows.for_each_head([&](mask::Slice slice, Interval own) {
    kernels.load(q.rows_in(own), queries_of(problem.q(), slice, rows.queries.begin), sign);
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
  all_exist_ = true;
  for (int key = 0; key < keys.count; ++key) {
    key_rows_[key] = sequences_.row_of(rows_.slice, keys.position[key]);
    all_exist_ &= key_rows_[key].exists();
  }
  k_ = fetch(problem_.k(), k_addresses_, room_.k);
  has_v_ = false;
}

Scattered Products::fetch(const Tensor& tensor, Addresses& addresses, const Matrix& room) const {
  const int kv_head = rows_.slice.head / problem_.shape().group();
  const Scattered tokens = addresses.of_keys(tensor, kv_head, std::span(key_rows_, key_count_));
  if (narrow_ && all_exist_ && tensor.strides[3] == 1 && room.columns % kMaxLanes == 0) return tokens;
  const Matrix copy = room.rows_in({0, key_count_});
  kernels_.gather(copy, tokens);
  return narrow_ ? addresses.of_rows(copy) : Scattered{};
}

void Products::find_scores(const Matrix& scores, Interval keys, Interval panel) const {
  if (narrow_) {
    kernels_.dot_tokens(scores, k_.from(keys.begin), room_.q.rows_in(panel));
  } else {
    kernels_.multiply(scores, room_.k.rows_in(keys), room_.q_t.columns_in(panel));
  }
}

void Products::add_values(const Matrix& weights, Interval keys, Interval panel, const float* decay) {
  if (!std::exchange(has_v_, true)) v_ = fetch(problem_.v(), v_addresses_, room_.v);
  if (narrow_) {
    kernels_.add_tokens(room_.out.rows_in(panel), weights, v_.from(keys.begin), decay);
  } else {
    kernels_.multiply_add(room_.out_t.columns_in(panel), room_.v.rows_in(keys).transposed(), weights, decay);
  }
}

Matrix Products::output() const {
  const Interval all{0, rows_.count()};
  if (narrow_) return room_.out.rows_in(all);
  kernels_.transpose(room_.v, room_.out_t.columns_in(all));
  return room_.v.rows_in(all);
}

}  // namespace tilewise::cpu
