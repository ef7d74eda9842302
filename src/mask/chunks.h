// Cuts the queries into chunks, and lists the keys that each chunk sees in consecutive slots. Read by NVRTC too.
//
// The chunks are packed sequences, and so are their slots. An entry is a head, or a group of heads that see the same
// keys. A chunk has as many slots as the entry that needs most; in the others, filler takes the rest.
//
// There is a pair for each key and each chunk that sees it, and a list is the pairs of one chunk and entry. It starts
// with the keys that the chunk's first row sees, best first, and the others follow as they arrive. So most tiles are
// full or empty, and no later token moves a key to another slot, which would change how earlier rows round.
#pragma once

#include "mask/geometry.h"

namespace tilewise::mask {

struct Chunks {
  // The caller, who has a scan and a sort, sums `first_pairs` after `count_pairs` and sorts `places` after
  // `place_pairs`.
  enum class Step : u8 { cut_queries, count_pairs, place_pairs, find_lists, deal_slots, fill_slots };

  // What the host knows without reading a tensor.
  struct Sizes {
    int sequences, tokens, entries;
    int ranks;        // more than any
    int chunk;        // the queries in each, except the last of a sequence
    int chunks;       // at most, in all sequences
    int slots;        // at most, in all chunks
    int least_slots;  // of a chunk, unless its sequence has fewer keys
  };

  Sizes sizes;
  // [3, tokens, entries]: where the rows of its sequence that see each key end and begin, and its rank. Of two keys
  // that one row sees, the one with the lower rank stays no shorter.
  const int* keys;
  const i64 *query_origins, *key_origins;  // [sequences + 1]

  i64* first_chunks;  // [sequences + 1]
  i64* first_pairs;   // [tokens * entries + 1], key by key
  void* places;       // [pairs]: a pair's list and its place there; int if that fits, since it sorts faster, else i64
  bool wide_places;
  const i64* order;     // [pairs]: the pair that each sorted place came from
  i64* first_in_lists;  // [lists + 1], among the sorted

  i64 *first_queries, *first_slots;  // [chunks + 1]
  i64* tokens;                       // [slots, entries]: the key in each slot
  int* ranges;                       // [entries, slots, 2]: as column ranges, within the chunk
  i64* slots_of_pairs;               // [pairs]: indices into `tokens`; 0 for the pairs that are spare

  // These two are one task for a whole team. In the others, each thread has a task.
  TILEWISE_INLINE static bool takes_team(Step step) { return step == Step::cut_queries || step == Step::deal_slots; }

  TILEWISE_INLINE i64 tasks(Step step) const {
    return takes_team(step)            ? 1
           : step == Step::count_pairs ? all_keys()
           : step == Step::find_lists  ? lists() + 1
                                       : pairs();
  }

  template <class Team = Alone>
  TILEWISE_INLINE void run(Step step, i64 task) const {
    switch (step) {
      case Step::cut_queries: return cut_queries<Team>();
      case Step::count_pairs: return count_pairs(task);
      case Step::place_pairs: return place_pair(task);
      case Step::find_lists: return find_list(task);
      case Step::deal_slots: return deal_slots<Team>();
      case Step::fill_slots: return fill_slot(task);
    }
  }

 private:
  struct Pair {
    i64 key;    // an index into [tokens, entries]
    int chunk;  // within its sequence
    Interval rows;
  };

  TILEWISE_INLINE i64 all_keys() const { return i64{sizes.tokens} * sizes.entries; }
  TILEWISE_INLINE i64 pairs() const { return i64{sizes.slots} * sizes.entries; }
  TILEWISE_INLINE i64 lists() const { return i64{sizes.chunks} * sizes.entries; }
  TILEWISE_INLINE i64 places_per_list() const { return i64{sizes.ranks} + sizes.chunk; }
  TILEWISE_INLINE Interval rows_seeing(i64 key) const { return {keys[all_keys() + key], keys[key]}; }

  // How many of `count` rising values are below `limit`.
  template <class T>
  TILEWISE_INLINE static i64 count_below(const T* values, i64 count, i64 limit) {
    i64 low = 0;
    for (i64 high = count; low < high;) {
      const i64 middle = (low + high) / 2;
      if (values[middle] < limit) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // Which of `count` intervals with these starts holds `index`. The last takes all that lies beyond.
  TILEWISE_INLINE static i64 holder_of(const i64* starts, i64 count, i64 index) {
    return count_below(starts + 1, count - 1, index + 1);
  }

  // Lays `count` intervals end to end.
  template <class Team, class LengthOf>
  TILEWISE_INLINE static void find_starts(i64* starts, int count, LengthOf length_of) {
    const auto add = [](i64 a, i64 b) { return a + b; };
    i64 total = 0;
    for (int first = 0; first <= count; first += Team::kSize) {
      const int own = first + Team::rank();
      const i64 length = own < count ? length_of(own) : 0;
      const i64 end = total + Team::scan(length, add);
      if (own <= count) starts[own] = end - length;
      total += Team::reduce(length, add);
    }
  }

  template <class Team>
  TILEWISE_INLINE void cut_queries() const {
    find_starts<Team>(first_chunks, sizes.sequences, [&](int sequence) {
      return ceil_div<i64>(query_origins[sequence + 1] - query_origins[sequence], sizes.chunk);
    });
  }

  TILEWISE_INLINE void count_pairs(i64 key) const {
    const Interval rows = rows_seeing(key);
    if (key == 0) first_pairs[0] = 0;
    first_pairs[key + 1] = rows.begin < rows.end ? ceil_div(rows.end, sizes.chunk) - rows.begin / sizes.chunk : 0;
  }

  TILEWISE_INLINE Pair pair_at(i64 index) const {
    const i64 key = holder_of(first_pairs, all_keys(), index);
    const Interval rows = rows_seeing(key);
    const int chunk = rows.begin / sizes.chunk + static_cast<int>(index - first_pairs[key]);
    const int first_row = chunk * sizes.chunk;
    return {key, chunk, {max(rows.begin - first_row, 0), min(rows.end - first_row, sizes.chunk)}};
  }

  TILEWISE_INLINE void place_pair(i64 index) const {
    i64 place = lists() * places_per_list();
    if (index < first_pairs[all_keys()]) {
      const auto [key, chunk, rows] = pair_at(index);
      const i64 sequence = holder_of(key_origins, sizes.sequences, key / sizes.entries);
      const i64 list = (first_chunks[sequence] + chunk) * sizes.entries + key % sizes.entries;
      place = list * places_per_list() + (rows.begin > 0 ? sizes.ranks + rows.begin : keys[2 * all_keys() + key]);
    }
    if (wide_places) {
      static_cast<i64*>(places)[index] = place;
    } else {
      static_cast<int*>(places)[index] = static_cast<int>(place);
    }
    slots_of_pairs[index] = 0;
  }

  TILEWISE_INLINE void find_list(i64 list) const {
    first_in_lists[list] = wide_places
                               ? count_below(static_cast<const i64*>(places), pairs(), list * places_per_list())
                               : count_below(static_cast<const int*>(places), pairs(), list * places_per_list());
  }

  TILEWISE_INLINE i64 sequence_of(i64 chunk) const { return holder_of(first_chunks, sizes.sequences, chunk); }
  TILEWISE_INLINE i64 length_of(i64 list) const { return first_in_lists[list + 1] - first_in_lists[list]; }

  template <class Team>
  TILEWISE_INLINE void deal_slots() const {
    for (int chunk = Team::rank(); chunk <= sizes.chunks; chunk += Team::kSize) {
      const i64 sequence = sequence_of(chunk);
      first_queries[chunk] =
          min(query_origins[sequence] + (chunk - first_chunks[sequence]) * sizes.chunk, query_origins[sizes.sequences]);
    }
    find_starts<Team>(first_slots, sizes.chunks, [&](i64 chunk) -> i64 {
      if (chunk >= first_chunks[sizes.sequences]) return 0;
      const i64 sequence = sequence_of(chunk);
      i64 slots = min<i64>(key_origins[sequence + 1] - key_origins[sequence], sizes.least_slots);
      for (int entry = 0; entry < sizes.entries; ++entry) slots = max(slots, length_of(chunk * sizes.entries + entry));
      return slots;
    });
  }

  // Filler repeats the first key of its list or else of its sequence, so it brings in no NaN from elsewhere.
  TILEWISE_INLINE void fill_slot(i64 index) const {
    const i64 slot = index / sizes.entries;
    const i64 entry = index % sizes.entries;
    const i64 chunk = holder_of(first_slots, sizes.chunks, slot);
    const i64 list = chunk * sizes.entries + entry;
    const i64 place = slot - first_slots[chunk];
    const bool is_used = place < length_of(list);
    Pair pair{.key = min<i64>(key_origins[sequence_of(chunk)], sizes.tokens - 1) * sizes.entries};
    if (length_of(list) > 0) {
      const i64 source = order[first_in_lists[list] + (is_used ? place : 0)];
      pair = pair_at(source);
      if (is_used) slots_of_pairs[source] = index;
    }
    tokens[index] = pair.key / sizes.entries;
    int* const range = ranges + 2 * (entry * sizes.slots + slot);
    range[0] = is_used ? pair.rows.end : 0;
    range[1] = is_used ? pair.rows.begin : 0;
  }
};

}  // namespace tilewise::mask
