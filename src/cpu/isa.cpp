#include "cpu/isa.h"

#include <cstdlib>
#include <fstream>
#include <string>
#include <string_view>

#include "core/text.h"
#include "tilewise/error.h"

namespace tilewise::cpu {
namespace {

struct Isa {
  std::string_view name;
  const Kernels* kernels;
  bool (*supported)();
};

// Widest first. Not every compiler can ask for F16C, but every CPU with AVX2 has it.
constexpr Isa kIsas[] = {
#ifdef TILEWISE_X86_KERNELS
    {"avx512", &avx512::kKernels, []() -> bool { return __builtin_cpu_supports("avx512f"); }},
    {"avx2", &avx2::kKernels, [] { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }},
#endif
    {"baseline", &baseline::kKernels, [] { return true; }}};

const Isa& choose_isa() {
  const char* variable = std::getenv("TILEWISE_CPU_ISA");
  const std::string_view wanted = variable == nullptr ? "" : variable;
  std::string others;
  for (const Isa& isa : kIsas) {
    if (!isa.supported()) continue;
    if (wanted.empty() || wanted == isa.name) return isa;
    others += concat(others.empty() ? "" : ", ", isa.name);
  }
  throw ValueError(concat("TILEWISE_CPU_ISA is \"", wanted, "\"; expected one that this CPU supports: ", others));
}

// AArch64 has only a part number.
std::string read_processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const std::size_t colon = line.find(": ");
    if (colon == std::string::npos) continue;
    if (line.starts_with("model name")) return line.substr(colon + 2);
    if (line.starts_with("CPU part")) return concat("CPU part ", line.substr(colon + 2));
  }
  return "CPU";
}

}  // namespace

const Kernels& choose_kernels() { return *choose_isa().kernels; }

std::string_view chosen_isa() { return choose_isa().name; }

const std::string& processor_name() {
  static const std::string name = read_processor_name();
  return name;
}

}  // namespace tilewise::cpu
