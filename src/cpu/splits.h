#pragma once

#include <atomic>
#include <functional>

#include "backend.h"
#include "cpu/rows.h"

namespace tilewise::cpu {

// The softmax of some rows over some keys, before the division.
struct RowSums {
  Matrix out;  // [rows, Dv]
  float *maximum, *sum;
};

// Rows whose visits are dealt out in equal parts. The parts follow from the number of visits alone, and take turns at
// the total in rising order, so the rounding depends neither on timing, nor on the threads, nor on the batch.
struct Split {
  Interval ranks_of(int part) const;

  // Waits for the earlier parts, and tells whether this was the last. Weights are 2^(rate * (score - maximum)).
  bool add(int part, const RowSums& term, float rate);

  Rows rows;
  Interval ranks;
  int parts;
  RowSums total;
  const float *known_maximum, *known_sum;  // of the visits before `ranks`
  std::atomic<int> parts_done;
};

class Splits {
 public:
  Splits(const Call& call, const mask::Plan& plan, Arena& workspace);

  static bool may_split(const Rows& rows) { return rows.slice.queries <= kFewQueries; }
  int parts_for(int visits) const;

  // Leaves the visits of these ranks for later. `known` has the earlier ones. Any thread may call this.
  void add(const Rows& rows, Interval ranks, const RowSums& known);

  // Calls run(split, part, thread) for all that were added.
  void for_each_part(int threads, const std::function<void(Split&, int, int)>& run);

 private:
  enum Column : u8 { kMaximum, kSum, kKnownMaximum, kKnownSum, kColumns };

  int most_parts_;
  i64 most_rows_;
  int stride_;
  float* outs_;        // [most_rows, stride]
  float* statistics_;  // [kColumns, most_rows]
  Split* splits_;
  Split** order_;
  std::atomic<i64> rows_taken_ = 0, count_ = 0;
};

}  // namespace tilewise::cpu
