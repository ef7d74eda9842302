#pragma once

#include "cpu/key_list.h"

namespace tilewise::cpu {

// An fp32 tile of k or v. It knows whose tokens it holds, so strips that come to a tile in turn load it once.
class TileCopy {
 public:
  explicit TileCopy(const Matrix& room) : room_(room) {}

  const Matrix& matrix() const { return room_; }
  void load(const Kernels& kernels, const Scattered& tokens, int count);

  // Gives up the room for another use.
  const Matrix& vacate() {
    count_ = 0;
    return room_;
  }

 private:
  Matrix room_;
  int count_ = 0;
  const char* tokens_[kTile];
};

// The two products of the forward pass, for one set of rows. Scores always have a row of theirs in each column.
//
// Wide rows lie along the SIMD lanes in q and the output too, and k and v are copied into fp32 tiles. Narrow ones have
// their head dims along the lanes, and read k and v where they lie.
class Products {
 public:
  // A name that ends in _t has a token in each column.
  struct Room {
    Room(const Shape& shape, Arena& arena)
        : q(take_matrix(arena, kMaxPanel, shape.head_dim)),
          out(take_matrix(arena, kMaxPanel, shape.value_dim)),
          q_t(take_matrix(arena, shape.head_dim, kTile)),
          out_t(take_matrix(arena, shape.value_dim, kTile)) {}

    Matrix q, out;      // if narrow
    Matrix q_t, out_t;  // if wide
  };

  struct Copies {
    Copies(const Shape& shape, Arena& arena)
        : k(take_matrix(arena, kTile, shape.head_dim)), v(take_matrix(arena, kTile, shape.value_dim)) {}

    TileCopy k, v;
  };

  // Loads q_factor * q, and clears the output. Others may use `copies` between two tiles.
  Products(const Problem& problem, const mask::Sequences& sequences, const Kernels& kernels, const Rows& rows,
           float q_factor, const Room& room, Copies& copies);
  Products(const Products&) = delete;

  // Turns to the next tile, which has a key. Its values are read only once they are added.
  void take(const KeyList& keys);

  // For some of the tile's keys and one panel of the rows.
  void find_scores(const Matrix& scores, Interval keys, Interval panel) const;
  void add_values(const Matrix& weights, Interval keys, Interval panel, const float* decay);

  // [rows, Dv]. It ends the work, and lasts until the next use of the copies.
  Matrix output() const;

 private:
  void fetch(const Tensor& tensor, Scattered& tokens, Addresses& addresses, TileCopy& copy) const;

  const Problem& problem_;
  const mask::Sequences& sequences_;
  const Kernels& kernels_;
  const Rows rows_;
  const Room room_;
  Copies& copies_;
  const bool narrow_;

  int key_count_ = 0;
  bool all_exist_ = true, has_v_ = false;
  Addresses k_addresses_, v_addresses_;
  Scattered k_{}, v_{};
};

}  // namespace tilewise::cpu
