#include "cpu/tile_terms.h"

namespace tilewise::cpu {
namespace {

using scores::Bias;

// A token for each query from this one on, and a dim for each key.
Tokens rows_of(const scores::Floats& bias, mask::Slice slice, int query, int key) {
  const i64 size = bytes_of(bias.type);
  return {static_cast<char*>(const_cast<void*>(bias.data)) + bias.offset(slice, query, key) * size, bias.type,
          bias.stride[2] * size, bias.stride[3] * size};
}

// With a row for each key.
void gather_bias(const Matrix& to, const scores::Floats& bias, const Rows& rows, const KeyList& keys, int panel) {
  clear(to, panel);
  for (int row = 0; row < rows.count(); ++row) {
    const i64 origin = bias.offset(rows.slice_of_row(row), rows.query(row), 0);
    for (int key = 0; key < keys.count; ++key) *to.at(key, row) = bias.at(origin + keys.position[key] * bias.stride[3]);
  }
}

template <class Value, class ValueOf>
void fill_panels(Value* values, int count, ValueOf value_of) {
  for (int i = 0; i < count; ++i) values[i] = value_of(i);
  std::fill(values + count, values + round_up(count, kMaxPanel), 0);
}

// From value_of(slice, query).
template <class Value, class ValueOf>
void fill_rows(Value* values, const Rows& rows, ValueOf value_of) {
  rows.for_each_head([&](mask::Slice slice, Interval own) {
    for (int row = own.begin; row < own.end; ++row) values[row] = value_of(slice, rows.queries.begin + row - own.begin);
  });
  std::fill(values + rows.count(), values + round_up(rows.count(), kMaxPanel), 0);
}

}  // namespace

// Keys lie along the lanes only in the backward pass, whose tiles have one head and consecutive keys.
TileTerms::TileTerms(const Terms& terms, const Kernels& kernels, const Rows& rows, const KeyList& keys, Lanes lanes,
                     const Matrix& room)
    : whole_{.kinds = terms.kinds,
             .factors = terms.inputs.factors,
             .drop_below = terms.inputs.drop_below,
             .kept_factor = terms.inputs.kept_factor} {
  const bool keys_in_lanes = lanes == Lanes::keys;
  const int height = keys_in_lanes ? rows.count() : keys.count, width = keys_in_lanes ? keys.count : rows.count();
  load_queries(keys_in_lanes ? rows_ : columns_, terms, rows);
  load_keys(keys_in_lanes ? columns_ : rows_, terms, rows.slice, keys);

  if (terms.kinds.alibi && rows.heads == 1) {
    std::ranges::fill(alibi_slopes_, terms.inputs.alibi_slope(rows.slice));
  } else if (terms.kinds.alibi) {
    fill_rows(alibi_slopes_, rows, [&](mask::Slice slice, int /*query*/) { return terms.inputs.alibi_slope(slice); });
  }

  const scores::Floats& bias = terms.inputs.bias;
  const bool differs_by_head =
      terms.kinds.bias == Bias::per_key && bias.stride[1] != 0 && bias.heads_per_entry.value == 1 && rows.heads > 1;
  if (terms.kinds.bias == Bias::per_element || differs_by_head) {
    whole_.bias = room.rows_in({0, height}).columns_in({0, width});
    if (rows.heads == 1 && keys.consecutive) {
      const Tokens from = rows_of(bias, rows.slice, rows.queries.begin, keys.position[0]);
      (keys_in_lanes ? kernels.load : kernels.load_transposed)(whole_.bias, from, 1);
    } else {
      gather_bias(whole_.bias, bias, rows, keys, kernels.panel);
    }
  } else if ((terms.kinds.bias == Bias::per_key) == keys_in_lanes) {
    whole_.bias = {columns_.bias, height, width, 0, 1};
  } else {
    whole_.bias = {rows_.bias, height, width, 1, 0};
  }
}

void TileTerms::load_queries(Side& side, const Terms& terms, const Rows& rows) {
  const scores::Inputs& inputs = terms.inputs;
  const auto read = [&](float* values, const scores::Floats& tensor) {
    fill_rows(values, rows, [tensor](mask::Slice slice, int query) { return tensor.at(slice, query, 0); });
  };
  if (terms.kinds.bias == Bias::per_query) read(side.bias, inputs.bias);
  if (terms.kinds.gate != scores::Gate::none) read(side.gate, inputs.alpha);
  if (terms.kinds.alibi) {
    fill_rows(side.position, rows, [&](mask::Slice slice, int query) { return inputs.distance(slice, query, 0); });
  }
  if (terms.kinds.dropout) {
    fill_rows(side.noise, rows, [&](mask::Slice slice, int query) { return inputs.noise(slice, false, query); });
  }
}

void TileTerms::load_keys(Side& side, const Terms& terms, mask::Slice slice, const KeyList& keys) {
  const scores::Inputs& inputs = terms.inputs;
  const auto fill = [&](auto* values, auto value_of) {
    fill_panels(values, keys.count, [&](int key) { return value_of(keys.position[key]); });
  };
  if (terms.kinds.bias == Bias::per_key) fill(side.bias, [&](int key) { return inputs.bias.at(slice, 0, key); });
  if (terms.kinds.gate != scores::Gate::none) {
    fill(side.gate, [&](int key) { return inputs.delta.at(terms.sequences.row_of(slice, key), slice.head); });
  }
  if (terms.kinds.alibi) fill(side.position, [](int key) { return key; });
  if (terms.kinds.dropout) fill(side.noise, [&](int key) { return inputs.noise(slice, true, key); });
}

}  // namespace tilewise::cpu
