#pragma once

#include "cpu/key_list.h"

namespace tilewise::cpu {

// The visible elements of one tile. Queries count along its rows, and keys along its list.
class TileMask {
 public:
  TileMask(const mask::Plan& plan, const Rows& rows, const KeyList& keys, bool partial);

  // Takes the keys that no row sees out of the tile and its list.
  void drop_unseen(KeyList& keys);

  // The least interval that holds all that a panel sees, or is seen by. Work outside it is skipped.
  Interval keys_seen_by(Interval queries) const;
  Interval queries_seeing(Interval keys) const;

  // Set the hidden scores of a panel to -inf. The first has a row for each key, and the second for each query.
  void hide_in_query_panel(const Kernels& kernels, const Matrix& scores, Interval keys, Interval queries) const;
  void hide_in_key_panel(const Kernels& kernels, const Matrix& scores, Interval queries, Interval keys) const;

 private:
  static constexpr int kWords = kTile / kWordBits;

  void draw_few_queries(const mask::Plan& plan, const Rows& rows, const KeyList& keys);

  int queries_, keys_;
  bool partial_;
  u32 words_[kWords][kTile];  // [query / 32][key], if partial
};

}  // namespace tilewise::cpu
