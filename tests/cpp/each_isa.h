// A suite whose tests run on each instruction set that this CPU has. cpu_test.cpp instantiates it.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <string>

namespace tilewise {

class IsaChoice {
 public:
  explicit IsaChoice(const char* name) { setenv("TILEWISE_CPU_ISA", name, 1); }
  ~IsaChoice() { unsetenv("TILEWISE_CPU_ISA"); }
};

inline bool cpu_has(const std::string& isa) {
#ifdef __x86_64__
  if (isa == "avx2") return __builtin_cpu_supports("avx2");
  if (isa == "avx512") return __builtin_cpu_supports("avx512f");
#endif
  return isa == "baseline";
}

class Cpu : public testing::TestWithParam<const char*> {
  void SetUp() override {
    if (!cpu_has(GetParam())) GTEST_SKIP() << "this CPU lacks " << GetParam();
  }

  IsaChoice choice_{GetParam()};
};

}  // namespace tilewise
