// Small kernels that between them run every emulated instruction and built-in, except __trap. NVRTC compiles them for
// a GPU, and the host's compiler for the emulator.
#include "cuda/device/ptx/atomic.cuh"
#include "cuda/device/ptx/float8.cuh"
#include "cuda/device/ptx/mma.cuh"
#include "cuda/device/ptx/numbers.cuh"
#include "cuda/device/ptx/shared.cuh"

#ifdef TILEWISE_EXPORT_KERNEL
#define TILEWISE_PROBE(name)                         \
  extern "C" void name(const Words* in, Words* out); \
  TILEWISE_EXPORT_KERNEL(name)                       \
  extern "C" void name(const Words* in, Words* out)
#else
#define TILEWISE_PROBE(name) extern "C" __global__ void name(const Words* in, Words* out)
#endif

namespace tilewise::cuda {

// As in probe_test.cpp. Each thread has its own words of input, and of output, which start as zeros.
constexpr int kThreads = 128, kWords = 16;
using Words = u32[kWords];

constexpr u32 kAllLanes = ~0U;

TILEWISE_INLINE u32 own() { return blockIdx.x * blockDim.x + threadIdx.x; }

TILEWISE_INLINE Words* shared_words() { return shared_memory<Words[kThreads]>(); }

template <class F>
TILEWISE_INLINE void map_floats(const Words* in, Words* out, F f) {
  for (int i = 0; i < kWords; ++i) {
    out[own()][i] = __float_as_uint(f(__uint_as_float(in[own()][i]), __uint_as_float(in[own()][i ^ 1])));
  }
}

// ---- Threads

TILEWISE_PROBE(places) {
  const long long start = clock64();
  const u32 found[] = {threadIdx.x,
                       blockIdx.x,
                       blockDim.x,
                       gridDim.x,
                       shared_address(shared_words()) % 1024,
                       shared_address(shared_words() + in[own()][0] % kThreads) - shared_address(shared_words()),
                       clock64() >= start};
  memcpy(out[own()], found, sizeof found);
}

// Most lanes and distances are out of range.
TILEWISE_PROBE(shuffles) {
  const Words& x = in[own()];
  const u64 wide = __shfl_sync(kAllLanes, u64{x[0]} << 32 | x[1], static_cast<int>(x[2]));
  const u32 found[] = {__shfl_sync(kAllLanes, x[0], 7),
                       __shfl_sync(kAllLanes, x[0], static_cast<int>(threadIdx.x % 32) - 4),
                       __shfl_sync(kAllLanes, x[0], static_cast<int>(x[1])),
                       __shfl_xor_sync(kAllLanes, x[0], 1),
                       __shfl_xor_sync(kAllLanes, x[0], 22),
                       __shfl_xor_sync(kAllLanes, x[0], static_cast<int>(x[1] % 64)),
                       __float_as_uint(__shfl_xor_sync(kAllLanes, __uint_as_float(x[0]), 16)),
                       static_cast<u32>(wide),
                       static_cast<u32>(wide >> 32)};
  memcpy(out[own()], found, sizeof found);
}

TILEWISE_PROBE(votes) {
  const Words& x = in[own()];
  out[own()][0] = __ballot_sync(kAllLanes, static_cast<int>(x[0] & 4));
  for (int i = 1; i < 8; ++i) out[own()][i] = __any_sync(kAllLanes, x[i] % 48 == 0);
  shared_words()[threadIdx.x][0] = x[8];
  __syncwarp();
  out[own()][8] = shared_words()[threadIdx.x ^ 21][0];
  if (x[9] % 4 == 0) return;
  out[own()][9] = __ballot_sync(kAllLanes, static_cast<int>(x[10] & 1));
}

TILEWISE_PROBE(barriers) {
  __shared__ u32 words[kThreads];
  const Words& x = in[own()];
  words[threadIdx.x] = x[0];
  __syncthreads();
  out[own()][0] = words[x[1] % kThreads];
  out[own()][1] = __syncthreads_count(static_cast<int>(x[2] & 6));
  for (int i = 2; i < 10; ++i) out[own()][i] = __syncthreads_or(x[i] % 200 == 0);
  if (threadIdx.x / 32 == 1) return;
  out[own()][10] = __syncthreads_count(1);
}

// In each pair of warps, one hands words to the other through one slot.
TILEWISE_PROBE(named_barriers) {
  const int pair = static_cast<int>(threadIdx.x / 64);
  const NamedBarrier filled{1 + pair, 64}, emptied{14 + pair, 64};
  u32& slot = shared_words()[threadIdx.x & ~32U][0];
  for (int i = 0; i < 8; ++i) {
    if ((threadIdx.x & 32) == 0) {
      slot = in[own()][i];
      filled.arrive();
      emptied.sync();
    } else {
      filled.sync();
      out[own()][i] = slot;
      emptied.arrive();
    }
  }
  NamedBarrier{0, kThreads}.sync();
  out[own()][8] = shared_words()[(threadIdx.x ^ 64) & ~32U][0];
}

// ---- Shared memory

TILEWISE_PROBE(matrices) {
  const u32 first = shared_address(shared_words());
  for (int i = 0; i < kWords; ++i)
    store_shared((first + threadIdx.x * sizeof(Words) + 4 * i) ^ (threadIdx.x % 8 * 16 & 48), in[own()][i]);
  __syncthreads();
  const u32 row = first + in[own()][0] % (kThreads * sizeof(Words) / 16) * 16;
  load_matrices<false>(out[own()], row);
  load_matrices<true>(out[own()] + 4, row);
  memcpy(out[own()] + 8, shared_words()[threadIdx.x], 32);
}

template <class Source>
TILEWISE_INLINE void copy_some(const Words* in, Words* out, Source source) {
  memcpy(shared_words()[threadIdx.x], in[own()], sizeof(Words));
  for (int i = 0; i < 12; i += 4) {
    const bool exist = in[own()][i] % 3 != 0;
    start_copy(shared_address(shared_words()[threadIdx.x] + i), source(in[own() ^ 5] + i + 4, exist), exist);
  }
  finish_copies();
  __syncthreads();
  memcpy(out[own()], shared_words()[threadIdx.x ^ 64], sizeof(Words));
}

TILEWISE_PROBE(copies) {
  copy_some(in, out, [](const u32* words, bool) { return words; });
}

TILEWISE_PROBE(copies_from_nowhere) {
  copy_some(in, out, [](const u32* words, bool exist) { return exist ? words : nullptr; });
}

// ---- Numbers

// The words are a[4], b[2] and sum[4].
template <class Element>
TILEWISE_INLINE void multiply(const Words* in, Words* out) {
  float sum[4];
  memcpy(sum, in[own()] + 6, sizeof sum);
  mma<Element>(sum, in[own()], in[own()] + 4);
  memcpy(out[own()], sum, sizeof sum);
}

TILEWISE_PROBE(mma_bfloat16) { multiply<BFloat16>(in, out); }
TILEWISE_PROBE(mma_float16) { multiply<Float16>(in, out); }

template <class Element>
TILEWISE_INLINE void pack_pairs(const Words* in, Words* out) {
  for (int i = 0; i < kWords; ++i) {
    out[own()][i] = Element::pack(__uint_as_float(in[own()][i]), __uint_as_float(in[own()][i ^ 1]));
    pin_register(out[own()][i]);
  }
}

TILEWISE_PROBE(pack_bfloat16) { pack_pairs<BFloat16>(in, out); }
TILEWISE_PROBE(pack_float16) { pack_pairs<Float16>(in, out); }

template <class Element>
TILEWISE_INLINE void unpack_pairs(const Words* in, Words* out) {
  for (int i = 0; i < kWords; i += 2) *reinterpret_cast<float2*>(out[own()] + i) = Element::unpack(in[own()][i]);
}

TILEWISE_PROBE(unpack_bfloat16) { unpack_pairs<BFloat16>(in, out); }
TILEWISE_PROBE(unpack_float16) { unpack_pairs<Float16>(in, out); }

// The emulator converts float8 as GPUs before Ada do, so these also hold that code to the instructions.
template <FloatType Type>
TILEWISE_INLINE void round_trip(const Words* in, Words* out) {
  map_floats(in, out, [](float x, float y) { return widen_float8(pack_float8<Type>(y, x) >> 8, Type); });
}

TILEWISE_PROBE(pack_e4m3_pairs) { round_trip<FloatType::e4m3>(in, out); }
TILEWISE_PROBE(pack_e5m2_pairs) { round_trip<FloatType::e5m2>(in, out); }

template <FloatType Type>
TILEWISE_INLINE void widen_fours(const Words* in, Words* out) {
  for (int i = 0; i < kWords; ++i) {
    const float2 pair = Float16::unpack(to_float16<Type>(in[own()][i / 4], i / 2 % 2));
    out[own()][i] = __float_as_uint((i % 2 == 0 ? pair.x : pair.y) * kWidenedUnit<Type>);
  }
}

TILEWISE_PROBE(widen_e4m3) { widen_fours<FloatType::e4m3>(in, out); }
TILEWISE_PROBE(widen_e5m2) { widen_fours<FloatType::e5m2>(in, out); }

TILEWISE_PROBE(byte_permutations) {
  const Words& x = in[own()];
  for (int i = 0; i < kWords; ++i) out[own()][i] = __byte_perm(x[0], x[1], x[i] & 0x7777);
}

TILEWISE_PROBE(exponentials) {
  map_floats(in, out, [](float x, float) { return fast_exp2(x); });
}

TILEWISE_PROBE(logarithms) {
  map_floats(in, out, [](float x, float) { return __logf(x); });
}

TILEWISE_PROBE(binary_logarithms) {
  map_floats(in, out, [](float x, float) { return fast_log2(x); });
}

TILEWISE_PROBE(reciprocals) {
  map_floats(in, out, [](float x, float) { return fast_reciprocal(x); });
}

TILEWISE_PROBE(hyperbolic_tangents) {
  map_floats(in, out, [](float x, float) { return fast_tanh(x); });
}

TILEWISE_PROBE(quotients) {
  map_floats(in, out, [](float x, float y) { return __fdividef(x, y); });
}

TILEWISE_PROBE(maxima) {
  map_floats(in, out, [](float x, float y) { return fmaxf(fmaxf(x, -fabsf(y)), -infinity()); });
}

TILEWISE_PROBE(maxima_with_nan) {
  map_floats(in, out, [](float x, float y) { return fminf(max_or_nan(x, y > 0.5F ? __int_as_float(-1) : y), 7); });
}

TILEWISE_PROBE(bits) {
  const Words& x = in[own()];
  const auto sparse = static_cast<int>((u64{x[3]} << x[4] % 40 & ~0U) >> x[5] % 32);
  const u32 found[] = {select_bits(x[0], x[1], x[2]),           __funnelshift_l(x[0], x[1], x[2]),
                       __funnelshift_lc(x[0], x[1], x[2] % 48), __funnelshift_lc(x[0], x[1], x[2]),
                       static_cast<u32>(__popc(x[0])),          static_cast<u32>(__ffs(sparse)),
                       static_cast<u32>(__clz(sparse)),         __float_as_uint(__int_as_float(sparse))};
  memcpy(out[own()], found, sizeof found);
}

// ---- Global memory

// What an atomic returns is kept only for a thread's own word, where the order of the threads cannot change it.
TILEWISE_PROBE(atomics) {
  const Words& x = in[own()];
  Words& y = out[own()];
  auto* const signed_y = reinterpret_cast<int*>(y);
  for (int i = 0; i < 5; ++i) y[i] = x[0];
  y[5] = atomicAdd(y, x[1]);
  y[6] = atomicAdd(signed_y + 1, static_cast<int>(x[1]));
  y[7] = atomicMax(y + 2, x[1]);
  y[8] = atomicMax(signed_y + 3, static_cast<int>(x[1]));
  y[9] = fetch_max_acquire(y + 4, x[1]);

  Words& common = out[x[2] % 4];
  atomicAdd(common + 10, x[3]);
  atomicMax(reinterpret_cast<int*>(common + 11), static_cast<int>(x[3]));
  add_atomically(reinterpret_cast<float*>(common + 12), static_cast<float>(x[3] % 1000));

  add_atomically_if(x[4] % 2 == 0, reinterpret_cast<float*>(common + 13), static_cast<float>(__ldg(x + 3) % 1000));
}

TILEWISE_PROBE(float_sums) {
  for (int i = 0; i < kWords; ++i) {
    out[own()][i] = in[own()][i];
    add_atomically(reinterpret_cast<float*>(out[own()] + i), __uint_as_float(in[own()][i ^ 1]));
  }
}

// Blocks draw turns, and in that order fold their turn's input into the same words.
TILEWISE_PROBE(turns) {
  __shared__ u32 turn;
  u32* const drawn = out[0] + 1;
  u32* const ended = out[0] + 2;
  if (threadIdx.x == 0) turn = atomicAdd(drawn, 1U);
  __syncthreads();
  while (load_acquire(ended) != turn) {
  }
  out[threadIdx.x][0] = out[threadIdx.x][0] * 31 + in[turn * kThreads + threadIdx.x][0];
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) store_release(ended, turn + 1);
}

}  // namespace tilewise::cuda
