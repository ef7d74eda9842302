// Writes to a cache, on the CPU and the GPU: append_kv, and the gradients of keys past a length.
#include <gtest/gtest.h>

#include <cstring>
#include <deque>
#include <limits>
#include <random>
#include <vector>

#include "cache/spare_keys.h"
#include "cache/transfer.h"
#include "case.h"
#include "float8_values.h"
#include "stand_ins/gpus.h"
#include "tables.h"
#include "tilewise/cache.h"

namespace tilewise::emulator {
namespace {

u8* element_of(const Tensor& tensor, Index at) {
  i64 offset = 0;
  for (int axis = 0; axis < 4; ++axis) offset += at[axis] * tensor.strides[axis];
  return static_cast<u8*>(tensor.data) + offset * static_cast<i64>(size_of(tensor.dtype));
}

// One append with random layouts, and plain loops that do the same to a copy of the caches.
class RandomAppend {
 public:
  RandomAppend(unsigned seed, Device device, bool unchecked) : engine_(seed), device_(device) {
    counts_.assign(sequences_, pick(0, 3));
    for (int& count : counts_) count = packed_ ? pick(0, 3) : count;
    origins_ = Table::sums(counts_);
    table_.values = shuffled(0, sequences_ * pages_each_, engine_);
    for (int b = 0; b < sequences_; ++b) lengths_.values[b] = pick(0, capacity() - counts_[b]);
    if (!unchecked) return;
    constexpr int kBad[] = {-1, -2, 40, std::numeric_limits<int>::max(), std::numeric_limits<int>::min()};
    lengths_.values[pick(0, sequences_ - 1)] = pick(0, 1) == 0 ? capacity() - 1 : kBad[pick(0, 4)];
    for (int& page : table_.values) page = pick(0, 3) == 0 ? kBad[pick(0, 4)] : page;
    are_origins_bad_ = packed_ && pick(0, 2) == 0;
  }

  void check() {
    const int heads = pick(1, 3);
    const int tokens = packed_ ? origins_.values.back() + pick(0, 2) : counts_[0];
    const Side k = draw_side(tokens, heads), v = draw_side(tokens, heads);
    Cache cache{lengths_.tensor(device_)};
    if (paged_) cache.page_table = table_.tensor(device_);
    if (packed_) cache.cu_seqlens_q = origins_.tensor(device_);
    if (are_origins_bad_) origins_.values[pick(0, sequences_)] = pick(-9, 20);
    append_kv(k.cache, v.cache, k.tokens, v.tokens, cache, {.threads = 2}, k.descale.factor(), v.descale.factor());
    if (are_origins_bad_) return;  // only the sanitizers can then tell
    append_by_loops(k);
    append_by_loops(v);
    EXPECT_EQ(memory_[0], memory_[1]);
    EXPECT_EQ(memory_[3], memory_[4]);
  }

 private:
  struct Side {
    Tensor cache, copy, tokens;
    FactorValues descale;
  };

  int pick(int lowest, int highest) { return lowest + static_cast<int>(engine_() % (highest - lowest + 1)); }
  int capacity() const { return page_size_ * pages_each_; }

  // Random bytes in an allocation of exactly the tensor's size, after `lead` elements.
  Tensor draw(Index shape, DType dtype, int lead, int gap, bool columns_first) {
    Tensor tensor = Tensor::contiguous(nullptr, dtype, {shape[0], shape[1], shape[2], shape[3]}, device_);
    i64 size = 1;
    i64 last = 0;
    for (const int axis : columns_first ? Index{1, 3, 2, 0} : Index{3, 2, 1, 0}) {
      tensor.strides[axis] = size;
      last += max(shape[axis] - 1, 0) * size;
      size = size * shape[axis] + gap;
    }
    auto& bytes = memory_.emplace_back((lead + last + 1) * size_of(dtype));
    for (u8& byte : bytes) byte = static_cast<u8>(engine_());
    tensor.data = bytes.data() + lead * size_of(dtype);
    return tensor;
  }

  Side draw_side(int tokens, int heads) {
    const DType dtype = pick(0, 1) == 0 ? static_cast<DType>(pick(0, 3)) : kFloat8DTypes[pick(0, 1)];
    const bool quantizes = is_float8(dtype) && pick(0, 2) != 0;
    const int columns = std::array{1, 3, 4, 8, 24, 400}.at(pick(0, 5));
    const auto any = [&](int first, int second, DType of) {
      const auto rarely = [&](int most) { return pick(0, 4) == 0 ? pick(1, most) : 0; };
      const Index oddities{rarely(4), rarely(4), rarely(1)};
      return draw({first, second, heads, columns}, of, oddities[0], oddities[1], oddities[2] != 0);
    };
    const Tensor cache = paged_ ? any(sequences_ * pages_each_, page_size_, dtype) : any(sequences_, capacity(), dtype);
    Tensor copy = cache;
    const i64 lead = static_cast<u8*>(cache.data) - memory_.back().data();
    copy.data = memory_.emplace_back(memory_.back()).data() + lead;
    const Tensor source = any(packed_ ? 1 : sequences_, tokens, quantizes ? kDTypes[pick(0, 2)] : dtype);
    if (!quantizes) return {cache, copy, source, {{}, {}}};
    // Most random bits would saturate, or round to zero.
    std::normal_distribution<double> normal;
    for (std::size_t at = 0; at < memory_.back().size(); at += size_of(source.dtype)) {
      write_element(&memory_.back()[at], source.dtype, normal(engine_));
    }
    const FactorChoice descale{static_cast<FactorChoice::Form>(pick(1, 4)), 0.007};
    return {cache, copy, source, {{.batch = sequences_, .kv_heads = heads, .device = device_}, descale}};
  }

  void append_by_loops(const Side& side) const {
    const Tensor &cache = side.copy, &tokens = side.tokens;
    for (int b = 0; b < sequences_; ++b) {
      const int length = lengths_.values[b];
      for (int i = 0; length >= 0 && i < min(counts_[b], capacity() - length); ++i) {
        const int page = paged_ ? table_.values[b * pages_each_ + (length + i) / page_size_] : b;
        if (page < 0 || page >= cache.shape[0]) continue;
        for (int element = 0; element < cache.shape[2] * cache.shape[3]; ++element) {
          const int head = static_cast<int>(element / cache.shape[3]),
                    column = static_cast<int>(element % cache.shape[3]);
          u8* to = element_of(cache, {page, paged_ ? (length + i) % page_size_ : length + i, head, column});
          const u8* from = element_of(tokens, {packed_ ? 0 : b, packed_ ? origins_.values[b] + i : i, head, column});
          if (tokens.dtype == cache.dtype) {
            std::memcpy(to, from, size_of(cache.dtype));
          } else {
            *to = encode(static_cast<float>(read_element(from, tokens.dtype) / side.descale.at(b, head)), cache.dtype);
          }
        }
      }
    }
  }

  std::mt19937 engine_;
  Device device_;
  bool paged_ = pick(0, 1) == 0, packed_ = pick(0, 1) == 0, are_origins_bad_ = false;
  int sequences_ = pick(1, 4), page_size_ = pick(1, 3), pages_each_ = pick(3, 4);
  std::vector<int> counts_;
  Table origins_, lengths_ = Table::zeros<1>({sequences_}), table_ = Table::zeros<2>({sequences_, pages_each_});
  std::deque<std::vector<u8>> memory_;
};

class Writes : public testing::TestWithParam<Device> {};

INSTANTIATE_TEST_SUITE_P(, Writes, testing::Values(Device{}, kSm80),
                         [](const auto& test) { return test.index == 0 ? "cpu" : "gpu"; });

TEST_P(Writes, AppendChangesOnlyTheNewSlots) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    RandomAppend(seed, GetParam(), GetParam() == kSm80 && seed % 2 == 0).check();
  }
}

// The quotients lie on and beside every boundary, where a product with the reciprocal would round some the other way.
// k moves in vectors, and v element by element.
TEST_P(Writes, AppendRoundsTheQuotientToFloat8) {
  constexpr float kDescale = 7;
  for (const DType dtype : kFloat8DTypes) {
    const std::vector<float> quotients = rounding_boundaries(dtype);
    const Index shape{1, 1, 1, round_up(static_cast<int>(quotients.size()), 8)};
    Array tokens(shape, DType::float32, Strides::contiguous, GetParam());
    tokens.fill([&](Index at) { return quotients[at[3] % quotients.size()] * kDescale; });
    const Array k(shape, dtype, Strides::contiguous, GetParam()), v(shape, dtype, Strides::unaligned, GetParam());
    const Table lengths = Table::list({0});
    append_kv(k.tensor(), v.tensor(), tokens.tensor(), tokens.tensor(), {lengths.tensor(GetParam())}, {}, kDescale,
              kDescale);
    const std::vector<double> given = tokens.values();
    for (int i = 0; i < shape[3]; ++i) {
      const unsigned expected = encode(static_cast<float>(given[i]) / kDescale, dtype);
      for (const Array* cache : {&k, &v}) ASSERT_EQ(*element_of(cache->tensor(), {0, 0, 0, i}), expected) << given[i];
    }
  }
}

TEST_P(Writes, AppendTakesValuesThatAreAViewOfTheKeys) {
  Array cache({1, 3, 1, 24}, DType::bfloat16, Strides::contiguous, GetParam());
  Array token({1, 1, 1, 24}, DType::bfloat16, Strides::contiguous, GetParam());
  cache.fill([](Index) { return -1; });
  token.fill([](Index at) { return at[3]; });
  const auto values_of = [](Tensor keys) {
    keys.shape[3] = 16;
    return keys;
  };
  const Table lengths = Table::list({1});
  append_kv(cache.tensor(), values_of(cache.tensor()), token.tensor(), values_of(token.tensor()),
            {lengths.tensor(GetParam())}, {});
  const std::vector<double> found = cache.values();
  for (int i = 0; i < 72; ++i) EXPECT_EQ(found[i], i / 24 == 1 ? i - 24 : -1);
}

// With room for 9 keys, a bias of 12 and a mask of 6.
TEST_P(Writes, GradientsAreZeroPastEachLengthOnAnyKeyAxis) {
  const Device device = GetParam();
  const auto array = [&](Index shape, Strides strides = Strides::contiguous) {
    return Array(shape, DType::float16, strides, device);
  };
  const Array q = array({2, 3, 4, 8}), dk = array({2, 9, 2, 8}, Strides::gaps),
              dv = array({2, 9, 2, 8}, Strides::dims_first);
  const Array d_bias = array({2, 4, 3, 12}), d_delta = array({2, 9, 2, 1}), alpha = array({2, 3, 4, 1});
  const Table lengths = Table::list({2, 5}), keep = Table::zeros<4>({1, 1, 1, 3});
  const Problem problem(q.tensor(), dk.tensor(), dv.tensor(),
                        {.mask = blocks(keep.tensor(device), 3, 2),
                         .layout = {.cache = Cache{lengths.tensor(device)}},
                         .terms = {.bias = d_bias.tensor(), .gate = Gate{alpha.rows(), d_delta.rows()}}});
  const Outputs outputs;
  const Gradients gradients{.dk = dk.tensor(), .dv = dv.tensor(), .d_bias = d_bias.tensor(), .d_delta = d_delta.rows()};
  const Workspace workspace(1024);
  Arena arena(workspace.resources().workspace);
  const cache::SpareKeys spare_keys({problem, outputs, &gradients}, arena);

  // What a back end does: of dk and dv it writes only the keys inside each length.
  const Gradients& cut = *spare_keys.cut().gradients;
  const auto value_at = [&](Index at, int key_axis) {
    return at[key_axis] < lengths.values[at[0]] ? 1 + at[0] + 2 * at[1] + 32 * at[2] + 128 * at[3] : 0;
  };
  const std::array<std::tuple<const Array*, Tensor, int>, 4> all{{{&dk, cut.dk, 1},
                                                                  {&dv, cut.dv, 1},
                                                                  {&d_bias, cut.d_bias.value_or(Tensor{}), 3},
                                                                  {&d_delta, cut.d_delta.value_or(Tensor{}), 1}}};
  for (const auto& [whole, part, key_axis] : all) {
    ASSERT_EQ(part.shape[key_axis], 6);
    const bool is_term = whole == &d_bias || whole == &d_delta;
    EXPECT_TRUE(!is_term || part.is_contiguous());
    for (i64 position = 0; position < whole->tensor().elements(); ++position) {
      const Index at = whole->index(position);
      if (at[key_axis] >= (is_term ? 6 : lengths.values[at[0]])) continue;
      const std::uint16_t bits = encode(value_at(at, key_axis), DType::float16);
      std::memcpy(element_of(part, at), &bits, sizeof(bits));
    }
  }
  spare_keys.complete({});
  for (const auto& [whole, part, key_axis] : all) {
    const std::vector<double> found = whole->values();
    for (std::size_t i = 0; i < found.size(); ++i) ASSERT_EQ(found[i], value_at(whole->index(i), key_axis)) << i;
  }
}

TEST(Transfers, MoveTheWidestUnitThatBothLayoutsAllow) {
  const auto unit_bytes = [](int columns, Strides strides, DType of_tokens = DType::float16,
                             DType of_cache = DType::float16) {
    const Array from({2, 1, 2, columns}, of_tokens, strides, kSm80),
        to({2, 4, 2, columns}, of_cache, Strides::heads_first, kSm80);
    return cache::transfer_of(&from.tensor(), to.tensor()).unit_bytes;
  };
  EXPECT_EQ(unit_bytes(128, Strides::contiguous), 16);
  EXPECT_EQ(unit_bytes(12, Strides::contiguous), 8);
  EXPECT_EQ(unit_bytes(128, Strides::unaligned), 2);
  EXPECT_EQ(unit_bytes(128, Strides::dims_first), 2);
  constexpr DType kFloat8 = DType::float8_e4m3fn;
  EXPECT_EQ(unit_bytes(128, Strides::contiguous, kFloat8, kFloat8), 16);
  EXPECT_EQ(unit_bytes(128, Strides::contiguous, DType::bfloat16, kFloat8), 8);
  EXPECT_EQ(unit_bytes(12, Strides::contiguous, DType::bfloat16, kFloat8), 1);
}

}  // namespace
}  // namespace tilewise::emulator
