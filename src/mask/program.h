// A mask as kernels hold it: a postfix program over leaves, and its one evaluator. Read by NVRTC too.
//
// A program type has `leaves` and `for_each_op`. On the host the opcodes are data (Program, in plan.h). For NVRTC they
// are template arguments (FixedProgram), so the switches and the stack below fold into straight-line code.
//
// Each kind of leaf answers two questions:
//
//   cover(slice, rect)                         what a rectangle may hold
//   column<Words>(slice, key, first_query)     which of 32 * Words queries see one key
//
// `key` lies inside the slice and `first_query` is a multiple of 32. Bits past the last query may hold anything. A leaf
// may also have `digest`, which planning runs first, to put its tensor into a form that makes the answers cheap.
#pragma once

#include "mask/leaves/bands.h"
#include "mask/leaves/tables.h"
#include "mask/leaves/tokens.h"

namespace tilewise::mask {

enum class Op : u8 {
  band,
  prefix,
  head_windows,
  key_ranges,
  ids,
  blocks,
  bit_tiles,
  dense,
  kept_blocks,
  both,
  either,
  invert
};

constexpr int kMaxLeaves = 32;  // of a caller's mask; a leaf for a gate or indices comes once those are combined

TILEWISE_INLINE constexpr bool is_leaf(Op op) { return op < Op::both; }

union Leaf {
  Band band;
  Prefix prefix;
  HeadWindows head_windows;
  KeyRanges key_ranges;
  Ids ids;
  Blocks blocks;
  BitTiles bit_tiles;
  Dense dense;
  KeptBlocks kept_blocks;

  template <class Ask>
  TILEWISE_INLINE auto visit(Op op, Ask ask) const {
    switch (op) {
      case Op::band: return ask(band);
      case Op::prefix: return ask(prefix);
      case Op::head_windows: return ask(head_windows);
      case Op::key_ranges: return ask(key_ranges);
      case Op::ids: return ask(ids);
      case Op::blocks: return ask(blocks);
      case Op::bit_tiles: return ask(bit_tiles);
      case Op::kept_blocks: return ask(kept_blocks);
      default: return ask(dense);
    }
  }
};

template <Op... Ops>
struct FixedProgram {
  Leaf leaves[(0 + ... + (is_leaf(Ops) ? 1 : 0))];

  template <Op Value>
  struct Constant {
    constexpr operator Op() const { return Value; }  // NOLINT(google-explicit-constructor)
  };

  template <class Step>
  TILEWISE_INLINE void for_each_op(Step step) const {
    (step(Constant<Ops>{}), ...);
  }
};

// Asks every leaf one question and combines the answers, which have &, | and ~.
template <class Answer, class Program, class Ask>
TILEWISE_INLINE Answer evaluate(const Program& program, Ask ask) {
  Answer stack[kMaxLeaves];
  int depth = 0;
  int leaf = 0;
  program.for_each_op([&](auto opcode) {
    const Op op = opcode;
    if (is_leaf(op)) {
      stack[depth++] = program.leaves[leaf++].visit(op, ask);
    } else if (op == Op::invert) {
      stack[depth - 1] = ~stack[depth - 1];
    } else {
      --depth;
      stack[depth - 1] = op == Op::both ? stack[depth - 1] & stack[depth] : stack[depth - 1] | stack[depth];
    }
  });
  return stack[0];
}

// Does share `first` of `step` equal shares of the leaves' digests.
template <class Team = Alone, class Program>
TILEWISE_INLINE void digest(const Program& program, i64 first, i64 step) {
  int leaf = 0;
  program.for_each_op([&](auto opcode) {
    if (!is_leaf(opcode)) return;
    program.leaves[leaf++].visit(opcode, [&](const auto& kind) {
      if constexpr (requires { kind.digest(Team{}, first, step); }) kind.digest(Team{}, first, step);
    });
  });
}

template <class Program>
TILEWISE_INLINE Cover cover(const Program& program, Slice slice, Rect rect) {
  return evaluate<Cover>(program, [&](const auto& leaf) { return leaf.cover(slice, rect); });
}

TILEWISE_INLINE bool has_columns(Slice slice, int first_query) { return first_query < slice.queries && slice.keys > 0; }

// Which of the 32 * Words queries from `first_query` (a multiple of 32) on see `key`. Nothing outside the slice is
// visible.
template <int Words, class Program>
TILEWISE_INLINE Bits<Words> column(const Program& program, Slice slice, int key, int first_query) {
  if (!has_columns(slice, first_query)) return {};
  // Without a branch on the key, the loads for several keys can be in flight together.
  const int safe_key = min(key, slice.keys - 1);
  const auto ask = [&](const auto& leaf) { return leaf.template column<Words>(slice, safe_key, first_query); };
  return evaluate<Bits<Words>>(program, ask) & Bits<Words>::of({0, slice.queries}, first_query) &
         Bits<Words>::all(key < slice.keys);
}

// What a rectangle really holds, for when `cover` cannot tell.
template <class Team = Alone, class Program>
TILEWISE_INLINE Cover inspect(const Program& program, Slice slice, Rect rect) {
  constexpr int kWords = 4;
  Cover found{false, false};
  for (int query = rect.queries.begin & -kWordBits; query < rect.queries.end; query += kWords * kWordBits) {
    const auto inside = Bits<kWords>::of(rect.queries, query);
    for (int key = rect.keys.begin; key < rect.keys.end && !found.mixed(); key += Team::kSize) {
      const auto visible = column<kWords>(program, slice, min(key + Team::rank(), rect.keys.end - 1), query);
      const Cover own{(inside & visible).any(), (inside & ~visible).any()};
      found = Cover::join(found, Team::reduce(own, Cover::join));
    }
  }
  return found;
}

}  // namespace tilewise::mask
