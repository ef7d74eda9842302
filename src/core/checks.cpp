#include "core/checks.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <limits>

#include "core/portable.h"
#include "core/text.h"

namespace tilewise {
namespace {

void check_input(std::string_view name, const Tensor& tensor, std::string_view layout, const Tensor& q) {
  if (tensor.rank != 4) throw ValueError(concat(name, " has shape ", shape_of(tensor), "; expected ", layout));
  check_device(name, tensor, q.device);
  for (const std::int64_t size : tensor.shape) {
    if (size < 0 || size > kMaxLength) {
      throw ValueError(concat(name, " has shape ", shape_of(tensor), "; expected sizes from 0 to ", kMaxLength));
    }
  }
  if (tensor.shape[3] == 0) {
    throw ValueError(concat(name, " has shape ", shape_of(tensor), "; expected a head dim of at least 1"));
  }
}

// For a tensor [B, S, H, D] on the device of the inputs.
void check_tokens(std::string_view name, const Tensor& tensor, const Problem& problem, DType dtype, const Axis& length,
                  const Axis& heads, const Axis& dim) {
  check_shape(name, tensor, {{"B", {problem.shape().batch}}, length, heads, dim});
  check_dtype(name, tensor, dtype);
  check_device(name, tensor, problem.device());
}

void check_rows(std::string_view name, const Tensor& tensor, const Problem& problem, std::initializer_list<Axis> axes) {
  check_shape(name, tensor, axes);
  check_dtype(name, tensor, DType::float32);
  check_device(name, tensor, problem.device());
  check_contiguous(name, tensor);
}

void check_like_out(std::string_view name, const Tensor& tensor, const Problem& problem) {
  const Shape& shape = problem.shape();
  check_tokens(name, tensor, problem, problem.out_dtype(), {"Sq", {shape.queries}}, {"H", {shape.heads}},
               {"Dv", {shape.value_dim}});
}

void check_like_lse(std::string_view name, const Tensor& tensor, const Problem& problem) {
  const Shape& shape = problem.shape();
  check_rows(name, tensor, problem, {{"B", {shape.batch}}, {"H", {shape.heads}}, {"Sq", {shape.queries}}});
}

}  // namespace

void check_number(std::string_view name, double value, bool is_valid, std::string_view expected) {
  if (is_valid) return;
  std::array<char, 32> digits{};
  std::snprintf(digits.data(), digits.size(), "%.9g", value);
  throw ValueError(concat(name, " is ", digits.data(), "; expected ", expected));
}

void check_shape(std::string_view name, const Tensor& tensor, std::initializer_list<Axis> axes) {
  const auto allows = [](const Axis& axis, std::int64_t size) {
    return std::find(axis.sizes.begin(), axis.sizes.end(), size) != axis.sizes.end() ||
           (axis.or_at_least && size >= *axis.or_at_least && size <= kMaxLength);
  };
  if (tensor.rank == std::ssize(axes) && std::equal(axes.begin(), axes.end(), tensor.shape.begin(), allows)) return;

  std::string names;
  std::string sizes;
  for (const Axis& axis : axes) {
    const char* separator = names.empty() ? "" : ", ";
    names += concat(separator, axis.name);
    for (const std::int64_t size : axis.sizes) {
      sizes += concat(separator, size);
      separator = "|";
    }
    if (const auto least = axis.or_at_least) sizes += concat(separator, *least, " or more");
  }
  throw ValueError(concat(name, " has shape ", shape_of(tensor), "; expected [", names, "] = [", sizes, "]"));
}

void check_dtype(std::string_view name, const Tensor& tensor, DType dtype) {
  if (tensor.dtype != dtype) throw TypeError(concat(name, " has dtype ", tensor.dtype, "; expected ", dtype));
}

void check_contiguous(std::string_view name, const Tensor& tensor) {
  if (!tensor.is_contiguous()) throw ValueError(concat(name, " has gaps or is transposed; expected it contiguous"));
}

void check_device(std::string_view name, const Tensor& tensor, Device device, std::string_view owner) {
  if (tensor.device != device) {
    throw ValueError(concat(name, " is on ", tensor.device, "; expected it on ", owner, "'s device, ", device));
  }
}

void check_integers(std::string_view name, const Tensor& tensor, std::initializer_list<Axis> axes, Device device,
                    std::string_view owner) {
  if (!is_integer(tensor.dtype)) throw TypeError(concat(name, " has dtype ", tensor.dtype, "; expected integers"));
  check_shape(name, tensor, axes);
  check_device(name, tensor, device, owner);
}

Axis batch_axis(const Shape& shape, const Layout& layout, bool has_queries) {
  if (layout.packing || (has_queries && layout.cu_seqlens_q() != nullptr)) return {"1", {1}};
  return {"B|1", {layout.sequences(shape), 1}};
}

Shape check_inputs(const Tensor& q, const Tensor& k, const Tensor& v, const Layout& layout) {
  check_input("q", q, "[B, Sq, H, D]", q);
  const bool paged = layout.is_paged();
  check_input("k", k, paged ? "[pages, page_size, Hkv, D]" : "[B, Sk, Hkv, D]", q);
  check_input("v", v, paged ? "[pages, page_size, Hkv, Dv]" : "[B, Sk, Hkv, Dv]", q);
  const Shape shape{.batch = static_cast<int>(q.shape[0]),
                    .heads = static_cast<int>(q.shape[2]),
                    .kv_heads = static_cast<int>(k.shape[2]),
                    .queries = static_cast<int>(q.shape[1]),
                    .keys = static_cast<int>(k.shape[1]),
                    .head_dim = static_cast<int>(q.shape[3]),
                    .value_dim = static_cast<int>(v.shape[3]),
                    .pages = layout.cache ? static_cast<int>(k.shape[0]) : 0,
                    .page_size = layout.cache ? static_cast<int>(k.shape[1]) : 0};
  const Axis batch{paged ? "pages" : "B", {layout.cache ? shape.pages : shape.batch}};
  const Axis keys{paged ? "page_size" : "Sk", {shape.keys}};
  const Axis kv_heads{"Hkv", {shape.kv_heads}};
  check_shape("k", k, {batch, keys, kv_heads, {"D", {shape.head_dim}}});
  check_shape("v", v, {batch, keys, kv_heads, {"Dv", {shape.value_dim}}});
  if (shape.group() * shape.kv_heads != shape.heads) {
    throw ValueError(concat("k has ", shape.kv_heads, " heads; expected a divisor of q's ", shape.heads,
                            " (the layout is [batch, length, heads, head dim])"));
  }
  return shape;
}

double check_scale(std::optional<double> scale, const Shape& shape) {
  if (!scale) return 1 / std::sqrt(shape.head_dim);
  // Kernels hold scale * log2(e) in a float.
  if (!(std::abs(*scale) <= std::numeric_limits<float>::max() / 2)) {
    throw ValueError(concat("scale is ", std::to_string(*scale), "; expected a finite number within +-1.7e38"));
  }
  return *scale;
}

void check_outputs(const Problem& problem, const Outputs& outputs) {
  const Shape& shape = problem.shape();
  check_like_out("out", outputs.out, problem);
  check_like_lse("lse", outputs.lse, problem);
  if (outputs.normalizers) {
    check_rows("normalizers", *outputs.normalizers, problem,
               {{"B", {shape.batch}}, {"H", {shape.heads}}, {"Sq", {shape.queries}}, {"2", {2}}});
  }
  if (const auto& counts = outputs.tile_counts) {
    check_shape("tile_counts", *counts, {{"4", {4}}});
    check_dtype("tile_counts", *counts, DType::int64);
    check_device("tile_counts", *counts, problem.device());
    check_contiguous("tile_counts", *counts);
  }
}

void check_gradients(const Problem& problem, const Outputs& outputs, const Gradients& gradients) {
  if (!outputs.normalizers) throw ValueError("normalizers is absent; expected those that forward wrote");
  check_outputs(problem, outputs);
  check_like_out("d_out", gradients.d_out, problem);
  if (gradients.d_lse) check_like_lse("d_lse", *gradients.d_lse, problem);

  const Shape& shape = problem.shape();
  const Axis keys{"Sk", {problem.k().shape[1]}};
  const Axis kv_heads{"Hkv", {shape.kv_heads}};
  const Axis head_dim{"D", {shape.head_dim}};
  check_tokens("dq", gradients.dq, problem, problem.dtype(), {"Sq", {shape.queries}}, {"H", {shape.heads}}, head_dim);
  check_tokens("dk", gradients.dk, problem, problem.dtype(), keys, kv_heads, head_dim);
  check_tokens("dv", gradients.dv, problem, problem.dtype(), keys, kv_heads, {"Dv", {shape.value_dim}});
}

void check_resources(const Resources& resources, std::size_t needed_bytes) {
  if (resources.threads < 1) throw ValueError(concat("threads is ", resources.threads, "; expected at least 1"));
  const std::size_t given_bytes = resources.workspace == nullptr ? 0 : resources.workspace_bytes;
  if (given_bytes < needed_bytes) {
    throw ValueError(concat("workspace has ", given_bytes, " bytes; expected at least ", needed_bytes));
  }
  if (reinterpret_cast<std::uintptr_t>(resources.workspace) % Resources::kAlignment != 0) {
    throw ValueError(concat("workspace is misaligned; expected an address divisible by ", Resources::kAlignment));
  }
}

}  // namespace tilewise
