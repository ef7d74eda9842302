// Sequences and plans that own their storage, for checks and surveys. All tensors are on the CPU.
#pragma once

#include <vector>

#include "mask/plan.h"

namespace tilewise::mask {

class HostStorage {
 public:
  HostStorage() = default;
  HostStorage(const HostStorage&) = delete;
  HostStorage& operator=(const HostStorage&) = delete;

  // Returns lay_out(arena), for an arena of the size that it needs.
  template <class LayOut>
  auto hold(LayOut lay_out) {
    Arena counter;
    lay_out(counter);
    lines_.resize(counter.used() / sizeof(Line));
    Arena arena(lines_.data());
    return lay_out(arena);
  }

 private:
  struct alignas(Resources::kAlignment) Line {
    std::byte bytes[Resources::kAlignment];
  };

  std::vector<Line> lines_;
};

class HostSequences {
 public:
  HostSequences(const Shape& shape, const Layout& layout)
      : sequences_(storage_.hold([&](Arena& arena) { return sequences_of(shape, layout, arena); })) {
    if (sequences_.packed) sequences_.find_origins();
  }

  const Sequences* operator->() const { return &sequences_; }

 private:
  HostStorage storage_;
  Sequences sequences_;
};

// The mask's own forward plan if it has one, else a new one with tiles of 128 x 128.
class HostPlan {
 public:
  enum class Tiles : u8 { stored, unstored };  // the latter for one who only asks the program

  HostPlan(const Mask& mask, const Shape& shape, const Layout& layout, Tiles tiles) {
    if (auto stored = stored_plan(mask, shape, layout, Pass::forward)) {
      plan_ = *std::move(stored);
      return;
    }
    plan_ = storage_.hold(
        [&](Arena& arena) { return lay_out_plan(mask, shape, layout, Pass::forward, {128, 128}, arena); });
    if (tiles == Tiles::unstored) plan_.tiles.stored = false;
    if (plan_.needs_building) build_on_host(plan_, 1);
  }

  const Plan& operator*() const { return plan_; }
  const Plan* operator->() const { return &plan_; }

 private:
  HostStorage storage_;
  Plan plan_{};
};

}  // namespace tilewise::mask
