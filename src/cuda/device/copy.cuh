// Copies between any two layouts, and converts to a 16-bit type on the way.
#pragma once

#include "cuda/device/ptx/warp.cuh"

namespace tilewise::cuda {

constexpr int kRun = Strided::kRun;

// Consecutive columns of a row, as unsigned integers of the tensor's width.
template <class Bits>
class Run {
 public:
  TILEWISE_INLINE Run(const Strided& of, int batch, int token, int head, int column)
      : first_(static_cast<Bits*>(of.data) + batch * of.batch_stride + token * of.token_stride + head * of.head_stride +
               column * of.column_stride),
        stride_(of.column_stride),
        count_(of.columns - column),
        is_vector_(of.has_vectors && count_ > 0) {}

  // Columns that the tensor lacks are zero.
  TILEWISE_INLINE void load(u32 (&to)[kRun]) const {
    Vector vector;
    if (is_vector_) {
      vector = *reinterpret_cast<const Vector*>(first_);
    } else {
      for_each([&](int i) { vector.bits[i] = i < count_ ? first_[i * stride_] : 0; });
    }
    for_each([&](int i) { to[i] = vector.bits[i]; });
  }

  TILEWISE_INLINE void store(const u32 (&from)[kRun]) const {
    Vector vector;
    for_each([&](int i) { vector.bits[i] = from[i]; });
    if (is_vector_) {
      *reinterpret_cast<Vector*>(first_) = vector;
    } else {
      for_each([&](int i) {
        if (i < count_) first_[i * stride_] = vector.bits[i];
      });
    }
  }

 private:
  struct alignas(min<int>(kRun * sizeof(Bits), sizeof(uint4))) Vector {
    Bits bits[kRun];
  };

  template <class F>
  TILEWISE_INLINE static void for_each(F f) {
    TILEWISE_UNROLL
    for (int i = 0; i < kRun; ++i) f(i);
  }

  Bits* first_;
  i64 stride_;
  int count_;
  bool is_vector_;
};

TILEWISE_INLINE u32 convert(u32 bits, FloatType from, FloatType to) {
  const float value = is_float8(from)              ? widen_float8(bits, from)
                      : from == FloatType::float32 ? float_with_bits(bits)
                                                   : widen(bits, from);
  return to == FloatType::bfloat16 ? BFloat16::pack(value, 0) : Float16::pack(value, 0);
}

// A block takes whole rows of `to`, and a thread one run.
extern "C" __global__ __launch_bounds__(kHelperThreads) void copy_rows(const __grid_constant__ Strided from,
                                                                       const __grid_constant__ Strided to) {
  const u32 runs = ceil_div(to.columns, kRun);
  const u32 rows_per_block = kHelperThreads / runs;
  const i64 row = i64{blockIdx.x} * rows_per_block + threadIdx.x / runs;
  if (threadIdx.x >= rows_per_block * runs || row >= to.rows()) return;
  const auto with_run = [&](const Strided& of, auto f) {
    const int head = row % to.heads, token = row / to.heads % to.tokens, batch = row / to.heads / to.tokens;
    const int column = threadIdx.x % runs * kRun;
    if (bytes_of(of.type) == 1) return f(Run<u8>(of, batch, token, head, column));
    if (bytes_of(of.type) == 2) return f(Run<u16>(of, batch, token, head, column));
    f(Run<u32>(of, batch, token, head, column));
  };

  u32 bits[kRun];
  with_run(from, [&](auto run) { run.load(bits); });
  if (from.type != to.type) {
    TILEWISE_UNROLL
    for (u32& each : bits) each = convert(each, from.type, to.type);
  }
  with_run(to, [&](auto run) { run.store(bits); });
}

}  // namespace tilewise::cuda
