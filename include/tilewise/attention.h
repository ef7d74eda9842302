// Attention on the device that holds the tensors. The caller supplies every output, the workspace and the stream;
// no call allocates device memory or waits for a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "tilewise/error.h"
#include "tilewise/layout.h"
#include "tilewise/mask.h"
#include "tilewise/precision.h"
#include "tilewise/scores.h"
#include "tilewise/tensor.h"

namespace tilewise {

struct Options {
  Mask mask;
  std::optional<double> scale;  // D^-0.5 if absent
  Layout layout;

  // Gradients have the same bits in every run, and a sequence's output does not depend on the rest of the batch.
  bool deterministic = false;

  ScoreTerms terms;
  Precision precision;
};

// The inputs of one call. The constructor checks them, and throws ValueError or TypeError.
class Problem {
 public:
  // q [B, Sq, H, D], k [B, Sk, Hkv, D], v [B, Sk, Hkv, Dv]
  Problem(const Tensor& q, const Tensor& k, const Tensor& v, Options options = {});

  const Tensor& q() const { return q_; }
  const Tensor& k() const { return k_; }
  const Tensor& v() const { return v_; }
  const Mask& mask() const { return mask_; }
  const Layout& layout() const { return layout_; }
  const ScoreTerms& terms() const { return terms_; }
  const Precision& precision() const { return precision_; }
  bool deterministic() const { return deterministic_; }
  const Shape& shape() const { return shape_; }
  double scale() const { return scale_; }
  DType dtype() const { return q_.dtype; }
  DType out_dtype() const { return precision_.out_dtype.value_or(is_float8(dtype()) ? DType::bfloat16 : dtype()); }
  bool has_float8() const { return is_float8(k_.dtype); }
  Device device() const { return q_.device; }

  // The same problem, with the key axes of the bias and of an unpaged cache's k, v and delta cut to Shape::keys.
  Problem without_spare_keys() const;

 private:
  Tensor q_, k_, v_;
  Mask mask_;
  Layout layout_;
  ScoreTerms terms_;
  Precision precision_;
  bool deterministic_;
  Shape shape_;
  double scale_;
};

struct Outputs {
  Tensor out;  // [B, Sq, H, Dv], of the problem's out_dtype
  Tensor lse;  // [B, H, Sq], float32, contiguous: the natural log of each row's sum

  // [B, H, Sq, 2], float32, contiguous; only `backward` needs it. Each row's (pivot, remainder), such that
  //   weight = exp(|scale| * (sign(scale) * q . k - pivot) - remainder),
  // or (0, -inf) if it sees no key. This is lse in two parts: beside a huge logit, one float loses the remainder.
  // With a bias, softcap, ALiBi or a gate, weight = exp(score - pivot - remainder). A sink is part of the remainder.
  std::optional<Tensor> normalizers;

  // int64 [4], contiguous: `forward` writes a TileCounts here.
  std::optional<Tensor> tile_counts;
};

struct Gradients {
  Tensor d_out;                 // read; like out
  std::optional<Tensor> d_lse;  // read; like lse
  Tensor dq, dk, dv;            // written; shaped and typed like q, k and v

  // Written if given; contiguous, and shaped and typed like their terms.
  std::optional<Tensor> d_bias, d_sinks, d_alpha, d_delta;
};

struct Resources {
  static constexpr std::size_t kAlignment = 64;

  void* workspace = nullptr;  // on the problem's device, aligned to kAlignment; its contents do not matter
  std::size_t workspace_bytes = 0;
  void* stream = nullptr;  // a CUstream or cudaStream_t
  int threads = 1;         // on the CPU
};

// Why no kernel serves this device or problem, or nothing if one does. The calls below throw it as UnsupportedError.
std::optional<std::string> refusal(Device device);
std::optional<std::string> refusal(const Problem& problem);

// Why this problem has no backward pass on any device, or nothing if it has one.
std::optional<std::string> backward_refusal(const Problem& problem);

std::size_t forward_workspace_bytes(const Problem& problem, const Outputs& outputs, int threads = 1);
void forward(const Problem& problem, const Outputs& outputs, const Resources& resources);

// `outputs` are those that `forward` wrote, with normalizers. Over a cache, each gradient has the whole shape of its
// tensor, however long the key axis, and is zero past each length.
std::size_t backward_workspace_bytes(const Problem& problem, const Outputs& outputs, const Gradients& gradients,
                                     int threads = 1);
void backward(const Problem& problem, const Outputs& outputs, const Gradients& gradients, const Resources& resources);

// Analyses the problem's mask into the workspace, for both passes, and returns a mask that spares later calls that
// step. The workspace, the mask's tensors and a cache's lengths must stay unchanged for as long as the result is used,
// and those calls must have the same layout. A plan holds no page table and no indices, and a call with indices does
// without its analysis.
std::size_t plan_bytes(const Problem& problem);
Mask plan(const Problem& problem, const Resources& resources);

// The part of Problem's checks that concerns the mask and the layout. Index values are checked only on the CPU: on a
// GPU that would mean waiting for it, so kernels clamp them instead. With a cache, `shape` needs its pages and
// page_size, and its `keys` may be the capacity or what Problem::shape has; only the latter knows of the bias.
void check_mask(const Mask& mask, const Shape& shape, Device device, const Layout& layout = {});

}  // namespace tilewise
