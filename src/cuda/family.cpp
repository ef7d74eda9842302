#include "cuda/family.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "core/environment.h"

namespace tilewise::cuda {
namespace {

constexpr const char* kVariable = "TILEWISE_CUDA_KERNELS";

// Fastest first.
constexpr std::array<std::pair<std::string_view, Family>, 3> kFamilies{
    {{"sm90", Family::sm90}, {"sm80", Family::sm80}, {"sm86", Family::sm86}}};

bool runs_on(Family family, Machine machine) {
  // Blackwell has no wgmma.
  return (family == Family::sm90 ? machine.capability == 90 : machine.capability >= 80) &&
         machine.shared_bytes >= shared_bytes_of(family);
}

std::optional<Family> named_family() {
  const std::string_view value = environment(kVariable);
  if (value.empty() || value == "auto") return std::nullopt;
  for (const auto& [name, family] : kFamilies) {
    if (name == value) return family;
  }
  throw ValueError(concat(kVariable, " is '", value, "'; expected auto, sm90, sm80 or sm86"));
}

}  // namespace

Machine typical_machine(int capability) {
  const bool is_large = capability >= 90 && capability < 120;
  const int kilobytes = is_large ? 227 : capability == 80 || capability == 87 ? 163 : capability > 80 ? 99 : 64;
  return {.capability = capability, .multiprocessors = 128, .l2_bytes = 40 << 20, .shared_bytes = kilobytes << 10};
}

std::string_view name_of(Family family) {
  return std::ranges::find(kFamilies, family, [](const auto& named) { return named.second; })->first;
}

std::optional<std::string> family_refusal(Machine machine) {
  const std::optional<Family> named = named_family();
  if (runs_on(named.value_or(Family::sm86), machine)) return std::nullopt;
  const std::string has = concat("has compute capability ", machine.capability / 10, ".", machine.capability % 10,
                                 " and ", machine.shared_bytes >> 10, " KB of shared memory a block");
  if (runs_on(Family::sm86, machine)) {
    return concat(has, ", and cannot run the ", environment(kVariable), " kernels; unset ", kVariable);
  }
  return concat(has, "; the GPU kernels need 8.0 (Ampere) or later and 99 KB, so use a newer GPU, the CPU or ",
                "backend=\"reference\"");
}

Family family_for(Machine machine) {
  if (const std::optional<Family> named = named_family()) return *named;
  for (const auto& [name, family] : kFamilies) {
    if (runs_on(family, machine)) return family;
  }
  return Family::sm86;
}

}  // namespace tilewise::cuda
