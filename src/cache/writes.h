// Writes tokens into each sequence's slots, from its length on. Read by NVRTC too.
#pragma once

#include "mask/pages.h"

namespace tilewise::cache {

// From one tensor [batch, tokens, heads, columns] to another, whose first axes are those of a cache. Only bits move, in
// units of an element or, where the layouts allow it, of several.
struct Transfer {
  static constexpr int kWidestUnit = 16;

  const u8* from;  // null for zeros
  u8* to;
  i64 from_stride[4], to_stride[4];  // in bytes; the last is between units
  int heads, units, unit_bytes;

  // Share `first` of `step` equal shares of one token.
  TILEWISE_INLINE void move(int batch, int token, mask::KeyRow row, int first, int step) const {
    struct alignas(kWidestUnit) Vector {
      u32 words[kWidestUnit / 4];
    };
    switch (unit_bytes) {
      case 2: return move_as<u16>(batch, token, row, first, step);
      case 4: return move_as<u32>(batch, token, row, first, step);
      case 8: return move_as<u64>(batch, token, row, first, step);
      default: return move_as<Vector>(batch, token, row, first, step);
    }
  }

 private:
  template <class Unit>
  TILEWISE_INLINE void move_as(int batch, int token, mask::KeyRow row, int first, int step) const {
    const i64 source = batch * from_stride[0] + token * from_stride[1];
    u8* const target = to + row.page * to_stride[0] + row.slot * to_stride[1];
    for (int head = first / units, unit = first % units; head < heads; head += unit / units, unit %= units) {
      for (; unit < units; unit += step) {
        *reinterpret_cast<Unit*>(target + head * to_stride[2] + unit * to_stride[3]) =
            from == nullptr
                ? Unit{}
                : *reinterpret_cast<const Unit*>(from + source + head * from_stride[2] + unit * from_stride[3]);
      }
    }
  }
};

// Whatever the index tensors hold, nothing outside the tensors is touched: a token without a slot is left out.
struct Writes {
  static constexpr int kNone = -1;

  struct Destination {
    int sequence;  // kNone for a packed token after the last sequence
    int position;  // kNone for that, or after a negative length
  };

  Transfer transfers[2];
  int transfer_count;
  int batch, tokens;  // of the sources

  int sequences;
  mask::Integers cu_seqlens, lengths;  // the data of each is null without it
  mask::Interval length_limits;        // lengths are clamped to these, both included
  int capacity;
  bool paged;
  mask::Pages pages;

  // One for each token of each transfer.
  TILEWISE_INLINE i64 tasks() const { return i64{batch} * tokens * transfer_count; }

  TILEWISE_INLINE void run(i64 task, int first = 0, int step = 1) const {
    const int entry = static_cast<int>(task / transfer_count / tokens);
    const int token = static_cast<int>(task / transfer_count % tokens);
    const mask::KeyRow row = row_of(destination_of(entry, token));
    if (row.exists()) transfers[task % transfer_count].move(entry, token, row, first, step);
  }

  TILEWISE_INLINE mask::KeyRow row_of(Destination destination) const {
    const auto [sequence, position] = destination;
    if (position == kNone || position >= capacity) return {mask::KeyRow::kNoPage, 0};
    return paged ? pages.row_of(sequence, position) : mask::KeyRow{sequence, position};
  }

 private:
  TILEWISE_INLINE Destination destination_of(int entry, int token) const {
    if (cu_seqlens.data == nullptr) return after_length(entry, token);
    const auto origin = [&](int sequence) { return cu_seqlens.clamped(0, 0, 0, sequence); };
    mask::Interval candidates{0, sequences + 1};
    while (candidates.end - candidates.begin > 1) {
      const int middle = (candidates.begin + candidates.end) / 2;
      (origin(middle) <= token ? candidates.begin : candidates.end) = middle;
    }
    const int index = token - origin(candidates.begin);
    return candidates.begin == sequences || index < 0 ? Destination{kNone, kNone}
                                                      : after_length(candidates.begin, index);
  }

  TILEWISE_INLINE Destination after_length(int sequence, int index) const {
    const i64 given = lengths.data == nullptr ? 0 : lengths.at(0, 0, 0, sequence);
    const int length = static_cast<int>(clamp<i64>(given, length_limits.begin, length_limits.end));
    return {sequence, length < 0 ? kNone : length + index};
  }
};

}  // namespace tilewise::cache
