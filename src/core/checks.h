// Checks of tensor arguments. Every message names the argument, what was given and what is expected.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "tilewise/attention.h"

namespace tilewise {

// The sizes that one axis may have, and how the documentation writes it, such as "H|Hkv|1".
struct Axis {
  // Up to three, without the heap: every call checks some twenty axes.
  class Sizes {
   public:
    Sizes(std::initializer_list<std::int64_t> sizes) {
      for (const std::int64_t size : sizes) add(size);
    }

    void add(std::int64_t size) { sizes_.at(count_++) = size; }
    auto begin() const { return sizes_.begin(); }
    auto end() const { return sizes_.begin() + count_; }

   private:
    std::array<std::int64_t, 3> sizes_{};
    int count_ = 0;
  };

  std::string_view name;
  Sizes sizes;
  std::optional<std::int64_t> or_at_least;

  Axis or_one() const {
    Axis wider = *this;
    wider.sizes.add(1);
    return wider;
  }
};

// NaN fails every comparison, so `is_valid` must say what is allowed, and not what is forbidden.
void check_number(std::string_view name, double value, bool is_valid, std::string_view expected);

void check_shape(std::string_view name, const Tensor& tensor, std::initializer_list<Axis> axes);
void check_dtype(std::string_view name, const Tensor& tensor, DType dtype);
void check_contiguous(std::string_view name, const Tensor& tensor);
void check_device(std::string_view name, const Tensor& tensor, Device device, std::string_view owner = "q");
void check_integers(std::string_view name, const Tensor& tensor, std::initializer_list<Axis> axes, Device device,
                    std::string_view owner = "q");

// The first axis of a mask's or a term's tensor that has an entry per token. Tokens that are packed are one batch
// entry, and over a cache only the queries are.
Axis batch_axis(const Shape& shape, const Layout& layout, bool has_queries);

// Of shapes and devices. With a cache, `keys` is still the second axis of k; see mask::with_most_keys.
Shape check_inputs(const Tensor& q, const Tensor& k, const Tensor& v, const Layout& layout);
double check_scale(std::optional<double> scale, const Shape& shape);
void check_outputs(const Problem& problem, const Outputs& outputs);
void check_gradients(const Problem& problem, const Outputs& outputs, const Gradients& gradients);
void check_resources(const Resources& resources, std::size_t needed_bytes);

}  // namespace tilewise
