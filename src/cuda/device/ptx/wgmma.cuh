// Hopper's warpgroup instructions: products of 64 x N sums that run asynchronously, and the sharing out of registers.
#pragma once

#include "core/float_types.h"

namespace tilewise::cuda::wgmma {

// In place of an Element, for products of float8. They sum 32 terms, and cannot transpose.
template <FloatType A, FloatType B>
struct Float8;

template <>
struct Float8<FloatType::e4m3, FloatType::e4m3> {
  static constexpr char kWarpgroupProduct[] = "k32.f32.e4m3.e4m3";
};

template <>
struct Float8<FloatType::e4m3, FloatType::e5m2> {
  static constexpr char kWarpgroupProduct[] = "k32.f32.e4m3.e5m2";
};

template <>
struct Float8<FloatType::e5m2, FloatType::e5m2> {
  static constexpr char kWarpgroupProduct[] = "k32.f32.e5m2.e5m2";
};

// An instruction's last operands: which of those in shared memory it transposes.
template <class Element, bool A, bool B>
struct Transposes {
  static constexpr char kOfBoth[] = {',', '0' + A, ',', '0' + B, 0};
  static constexpr char kOfB[] = {',', '0' + B, 0};
};

template <FloatType A, FloatType B>
struct Transposes<Float8<A, B>, false, false> {
  static constexpr char kOfBoth[] = " ", kOfB[] = " ";
};

// An asm statement must spell out every operand, hence the macros.
// clang-format off
#define TILEWISE_SUMS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                           "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define TILEWISE_SUMS_16 TILEWISE_SUMS_8(0), TILEWISE_SUMS_8(8)
#define TILEWISE_SUMS_32 TILEWISE_SUMS_16, TILEWISE_SUMS_8(16), TILEWISE_SUMS_8(24)
#define TILEWISE_SUMS_40 TILEWISE_SUMS_32, TILEWISE_SUMS_8(32)
#define TILEWISE_SUMS_48 TILEWISE_SUMS_40, TILEWISE_SUMS_8(40)
#define TILEWISE_SUMS_56 TILEWISE_SUMS_48, TILEWISE_SUMS_8(48)
#define TILEWISE_SUMS_64 TILEWISE_SUMS_56, TILEWISE_SUMS_8(56)
#define TILEWISE_SUMS_88 TILEWISE_SUMS_64, TILEWISE_SUMS_8(64), TILEWISE_SUMS_8(72), TILEWISE_SUMS_8(80)
#define TILEWISE_SUMS_96 TILEWISE_SUMS_88, TILEWISE_SUMS_8(88)
#define TILEWISE_SUMS_128 TILEWISE_SUMS_96, TILEWISE_SUMS_8(96), TILEWISE_SUMS_8(104), TILEWISE_SUMS_8(112), TILEWISE_SUMS_8(120)
#define TILEWISE_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define TILEWISE_NAMES_32 TILEWISE_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TILEWISE_NAMES_40 TILEWISE_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define TILEWISE_NAMES_48 TILEWISE_NAMES_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define TILEWISE_NAMES_56 TILEWISE_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define TILEWISE_NAMES_64 TILEWISE_NAMES_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define TILEWISE_NAMES_88 TILEWISE_NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
                                        ",%80,%81,%82,%83,%84,%85,%86,%87"
#define TILEWISE_NAMES_96 TILEWISE_NAMES_88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define TILEWISE_NAMES_128 TILEWISE_NAMES_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
                                        ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// d = a b, or d += a b. b is a descriptor of shared memory; a is one too, or four registers. R = N / 2 sums come first
// among the operands, and i1 to i7 number those that follow the first input, %R.
#define TILEWISE_DEFINE_MMA(N, R, i1, i2, i3, i4, i5, i6, i7)                                                   \
  template <class Element, bool TransposeA, bool TransposeB>                                                    \
  TILEWISE_INLINE void mma(float (&d)[R], u64 a, u64 b, bool add) {                                             \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #i3 ", 0;"                                              \
                 "wgmma.mma_async.sync.aligned.m64n" #N "%" #R " {" TILEWISE_NAMES_##R "},"                     \
                 "%" #i1 ", %" #i2 ", add, 1, 1 %" #i4 "; }"                                                    \
                 : TILEWISE_SUMS_##R                                                                            \
                 : "C"(Element::kWarpgroupProduct), "l"(a), "l"(b), "r"(int{add}),                              \
                   "C"(Transposes<Element, TransposeA, TransposeB>::kOfBoth));                                  \
  }                                                                                                             \
  template <class Element, bool TransposeB>                                                                     \
  TILEWISE_INLINE void mma(float (&d)[R], const u32* a, u64 b, bool add) {                                      \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #i6 ", 0;"                                              \
                 "wgmma.mma_async.sync.aligned.m64n" #N "%" #R " {" TILEWISE_NAMES_##R "},"                     \
                 "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", add, 1, 1 %" #i7 "; }"                    \
                 : TILEWISE_SUMS_##R                                                                            \
                 : "C"(Element::kWarpgroupProduct), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),         \
                   "r"(int{add}), "C"(Transposes<Element, false, TransposeB>::kOfB));                           \
  }

TILEWISE_DEFINE_MMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
TILEWISE_DEFINE_MMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
TILEWISE_DEFINE_MMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
TILEWISE_DEFINE_MMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
TILEWISE_DEFINE_MMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
TILEWISE_DEFINE_MMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
TILEWISE_DEFINE_MMA(176, 88, 89, 90, 91, 92, 93, 94, 95)
TILEWISE_DEFINE_MMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
TILEWISE_DEFINE_MMA(256, 128, 129, 130, 131, 132, 133, 134, 135)
// clang-format on

TILEWISE_INLINE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TILEWISE_INLINE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
TILEWISE_INLINE void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

template <int Count>
TILEWISE_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
TILEWISE_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace tilewise::cuda::wgmma
