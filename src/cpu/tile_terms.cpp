#include "cpu/tile_terms.h"

namespace tilewise::cpu {
namespace {

using scores::Bias;

// A token for each query of the tile, and a dim for each key.
Tokens rows_of(const scores::Floats& bias, mask::Slice slice, mask::Rect tile) {
  const i64 size = bias.type == Format::float32 ? sizeof(float) : sizeof(u16);
  const i64 corner = bias.offset(slice, tile.queries.begin, tile.keys.begin);
  return {static_cast<char*>(const_cast<void*>(bias.data)) + corner * size, bias.type, bias.stride[2] * size,
          bias.stride[3] * size};
}

}  // namespace

TileTerms::TileTerms(const Terms& terms, const Kernels& kernels, mask::Slice slice, mask::Rect tile, Lanes lanes,
                     const Matrix& room)
    : whole_{.kinds = terms.kinds,
             .factors = terms.inputs.factors,
             .alibi_slope = terms.kinds.alibi ? terms.inputs.alibi_slope(slice) : 0,
             .drop_below = terms.inputs.drop_below,
             .kept_factor = terms.inputs.kept_factor} {
  const bool keys_in_lanes = lanes == Lanes::keys;
  const Interval rows = keys_in_lanes ? tile.queries : tile.keys;
  const Interval columns = keys_in_lanes ? tile.keys : tile.queries;
  load(rows_, terms, slice, !keys_in_lanes, rows);
  load(columns_, terms, slice, keys_in_lanes, columns);

  if (terms.kinds.bias == Bias::per_element) {
    whole_.bias = room.rows_in({0, length_of(rows)}).columns_in({0, length_of(columns)});
    (keys_in_lanes ? kernels.load : kernels.load_transposed)(whole_.bias, rows_of(terms.inputs.bias, slice, tile), 1);
  } else if ((terms.kinds.bias == Bias::per_key) == keys_in_lanes) {
    whole_.bias = {columns_.bias, length_of(rows), length_of(columns), 0, 1};
  } else {
    whole_.bias = {rows_.bias, length_of(rows), length_of(columns), 1, 0};
  }
}

void TileTerms::load(Side& side, const Terms& terms, mask::Slice slice, bool of_keys, Interval tokens) {
  const int count = length_of(tokens);
  const auto fill = [&](auto* values, auto value_of) {
    for (int i = 0; i < count; ++i) values[i] = value_of(tokens.begin + i);
    std::fill(values + count, values + round_up(count, kMaxPanel), 0);
  };
  const auto read = [&](float* values, const scores::Floats& tensor) {
    const i64 origin = tensor.offset(slice, 0, 0);
    fill(values,
         [&, stride = tensor.stride[of_keys ? 3 : 2]](int token) { return tensor.at(origin + token * stride); });
  };
  const auto& [kinds, inputs] = terms;
  if (kinds.bias == (of_keys ? Bias::per_key : Bias::per_query)) read(side.bias, inputs.bias);
  if (kinds.gate != scores::Gate::none) read(side.gate, of_keys ? inputs.delta : inputs.alpha);
  if (kinds.alibi) {
    fill(side.position, [&](int token) { return of_keys ? token : terms.inputs.distance(slice, token, 0); });
  }
  if (kinds.dropout) fill(side.noise, [&](int token) { return terms.inputs.noise(slice, of_keys, token); });
}

}  // namespace tilewise::cpu
