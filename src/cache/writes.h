// Writes tokens into each sequence's slots, from its length on. Read by NVRTC too.
#pragma once

#include "core/float_types.h"
#include "mask/pages.h"
#include "precision/scales.h"

namespace tilewise::cache {

// From one tensor [batch, tokens, heads, columns] to another, whose first axes are those of a cache, in units of an
// element or, where the layouts allow it, of several. Only bits move, unless it quantizes to float8.
struct Transfer {
  static constexpr int kWidestUnit = 16;
  static constexpr int kQuantizedUnit = 8;  // what the widest unit of 16-bit floats becomes

  struct Token {
    int batch, index;  // in `from`
    int sequence;
    mask::KeyRow row;  // in `to`
  };

  const u8* from;  // null for zeros
  u8* to;
  i64 from_stride[4], to_stride[4];  // in bytes; the last is between units
  int heads, units;
  int unit_bytes;  // in `to`

  bool quantizes;
  FloatType from_type, to_type;
  precision::Multiplier descale;

  // Share `first` of `step` equal shares of one token.
  template <bool MayQuantize>
  TILEWISE_INLINE void move(Token token, int first, int step) const {
    if (MayQuantize && quantizes) {
      switch (from_type) {
        case FloatType::bfloat16: return quantize<FloatType::bfloat16, u16>(token, first, step);
        case FloatType::float16: return quantize<FloatType::float16, u16>(token, first, step);
        default: return quantize<FloatType::float32, u32>(token, first, step);
      }
    }
    switch (unit_bytes) {
      case 1: return copy<u8>(token, first, step);
      case 2: return copy<u16>(token, first, step);
      case 4: return copy<u32>(token, first, step);
      case 8: return copy<u64>(token, first, step);
      default: return copy<Vector<u32, kWidestUnit / 4>>(token, first, step);
    }
  }

 private:
  template <class Element, int Count>
  struct alignas(min<int>(Count * sizeof(Element), kWidestUnit)) Vector {
    Element elements[Count];
  };

  template <class Unit>
  TILEWISE_INLINE void copy(Token token, int first, int step) const {
    move_as<Unit>(token, first, step, [](Unit unit, int /*head*/) { return unit; });
  }

  // With the source's type a constant, a GPU's thread needs a quarter fewer registers.
  template <FloatType From, class Bits>
  TILEWISE_INLINE void quantize(Token token, int first, int step) const {
    if (unit_bytes == 1) return quantize_by<From, Bits, 1>(token, first, step);
    quantize_by<From, Bits, kQuantizedUnit>(token, first, step);
  }

  // A product with the reciprocal would be faster, but would not always round as PyTorch's quotient does.
  template <FloatType From, class Bits, int Count>
  TILEWISE_INLINE void quantize_by(Token token, int first, int step) const {
    move_as<Vector<Bits, Count>>(token, first, step, [&](Vector<Bits, Count> wide, int head) {
      const float divisor = descale.at(token.sequence, head);
      Vector<u8, Count> narrow;
      TILEWISE_UNROLL
      for (int i = 0; i < Count; ++i) {
        const float x = From == FloatType::float32 ? float_with_bits(wide.elements[i]) : widen(wide.elements[i], From);
        narrow.elements[i] = round_to_float8(x / divisor, to_type);
      }
      return narrow;
    });
  }

  // Stores convert(unit, head) for each unit.
  template <class Unit, class Convert>
  TILEWISE_INLINE void move_as(Token token, int first, int step, Convert convert) const {
    using Stored = decltype(convert(Unit{}, 0));
    const i64 source = token.batch * from_stride[0] + token.index * from_stride[1];
    u8* const target = to + token.row.page * to_stride[0] + token.row.slot * to_stride[1];
    for (int head = first / units, unit = first % units; head < heads; head += unit / units, unit %= units) {
      for (; unit < units; unit += step) {
        const i64 offset = source + head * from_stride[2] + unit * from_stride[3];
        *reinterpret_cast<Stored*>(target + head * to_stride[2] + unit * to_stride[3]) =
            convert(from == nullptr ? Unit{} : *reinterpret_cast<const Unit*>(from + offset), head);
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

  template <bool MayQuantize = true>
  TILEWISE_INLINE void run(i64 task, int first = 0, int step = 1) const {
    const int entry = static_cast<int>(task / transfer_count / tokens);
    const int token = static_cast<int>(task / transfer_count % tokens);
    const Destination destination = destination_of(entry, token);
    const mask::KeyRow row = row_of(destination);
    if (!row.exists()) return;
    transfers[task % transfer_count].move<MayQuantize>({entry, token, destination.sequence, row}, first, step);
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
