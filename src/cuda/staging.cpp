#include "cuda/staging.h"

#include <climits>
#include <memory>
#include <numeric>

#include "cuda/module.h"
#include "cuda/variant.h"
#include "precision/lower.h"

namespace tilewise::cuda {
namespace {

constexpr i64 kMaxStride = (i64{1} << 40) / sizeof(u16) - 1;  // TMA's
constexpr i64 kWrapStride = (i64{1} << 34) / sizeof(u16);     // kPackedSpan of these make 2^64 bytes

constexpr int kVectorBytes = kVectorColumns * sizeof(u16);

Strided strided_of(const Tensor& tensor) {
  const FloatType type = precision::float_type_of(tensor.dtype);
  const int vector = kVectorBytes / bytes_of(type);
  // The stride of an axis with one entry means nothing, and may be anything.
  const auto stride = [&](int axis) { return tensor.shape[axis] == 1 ? vector : tensor.strides[axis]; };
  const auto size = [&](int axis) { return static_cast<int>(tensor.shape[axis]); };
  // Pages of one token need no finer step than their own.
  const i64 token_stride = size(1) == 1 && stride(0) > 0 && stride(0) < kWrapStride ? stride(0) : stride(1);
  const bool has_vectors = reinterpret_cast<std::uintptr_t>(tensor.data) % kVectorBytes == 0 && stride(3) == 1 &&
                           (stride(0) | token_stride | stride(2)) % vector == 0 &&
                           size(3) % max(vector, Strided::kRun) == 0;
  return {tensor.data, type,    has_vectors, stride(0), token_stride, stride(2),
          stride(3),   size(0), size(1),     size(2),   size(3)};
}

// Only for one that has vectors.
Rows rows_of(const Strided& tensor) {
  const auto words = [&](i64 stride) { return stride * bytes_of(tensor.type) / 2; };
  return {static_cast<u16*>(tensor.data),
          words(tensor.batch_stride),
          words(tensor.token_stride),
          words(tensor.head_stride),
          tensor.batch,
          tensor.tokens,
          tensor.heads,
          words_of(tensor.columns, tensor.type)};
}

bool is_usable(const Strided& tensor) {
  const Rows rows = rows_of(tensor);
  const auto fits = [](i64 stride) { return stride > 0 && stride <= kMaxStride; };
  return tensor.rows() > 0 && tensor.has_vectors && fits(rows.batch_stride) && fits(rows.token_stride) &&
         rows.token_stride < kWrapStride && fits(rows.head_stride);
}

void copy(const Stream& stream, const Strided& from, const Strided& to) {
  const i64 blocks = ceil_div<i64>(to.rows(), kHelperThreads / ceil_div(to.columns, Strided::kRun));
  Module(stream, copy_source()).launch("copy_rows", {blocks, kHelperThreads}, &from, &to);
}

Strided without_gaps(Strided tensor, FloatType type) {
  tensor.type = type;
  tensor.has_vectors = true;
  tensor.columns = round_up(tensor.columns, max(kVectorBytes / bytes_of(type), Strided::kRun));
  tensor.column_stride = 1;
  tensor.head_stride = tensor.columns;
  tensor.token_stride = tensor.head_stride * max(1, tensor.heads);
  tensor.batch_stride = tensor.token_stride * max(1, tensor.tokens);
  return tensor;
}

// See `encode`.
struct EndAxis {
  i64 stride, size;
};

// One step serves both pages and tokens. It reaches a page further than there are, for the packed padding.
struct CacheAxis : EndAxis {
  explicit CacheAxis(const Rows& rows) {
    const i64 page_stride = rows.batch > 1 ? rows.batch_stride : 0;
    stride = std::gcd(page_stride, rows.token_stride);
    const i64 page = min<i64>(page_stride / stride, INT_MAX);
    const i64 token = rows.token_stride / stride;
    size = page * rows.batch + token * rows.tokens + 1;
    steps = {static_cast<int>(page), static_cast<int>(token)};
  }

  CacheSteps steps{};
};

// The axes are (column, token, head, batch, wrap). TMA checks each coordinate against its own axis alone, and that lets
// it stop at the end of a packed or cached sequence, where it would otherwise read NaNs. The token axis is then
// kPackedSpan long, and a run of tokens is addressed as its last ones. In place of the batch, an `end` axis moves that
// end to the run's. The wrap axis takes kPackedSpan tokens off again, by overflowing the 64-bit address.
TensorMap encode(const Rows& rows, int box_tokens, int tile_columns, std::optional<EndAxis> end) {
  const auto size = [](i64 count) { return static_cast<cuuint64_t>(max<i64>(1, count)); };
  const auto bytes = [](i64 stride) { return static_cast<cuuint64_t>(stride) * sizeof(u16); };
  const std::array sizes{size(rows.columns), size(end ? kPackedSpan : rows.tokens), size(rows.heads),
                         size(end ? end->size : rows.batch), size(end ? kPackedSpan + 1 : 1)};
  const std::array strides{bytes(rows.token_stride), bytes(rows.head_stride),
                           bytes(end ? end->stride : rows.batch_stride), bytes(kWrapStride - rows.token_stride)};
  const cuuint32_t panel_columns = tma_panel_columns(tile_columns);
  const std::array<cuuint32_t, 5> box{panel_columns, static_cast<cuuint32_t>(box_tokens), 1, 1, 1};
  const auto swizzle = panel_columns == kPanelColumns ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  const std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};

  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap) && alignof(TensorMap) >= alignof(CUtensorMap));
  TensorMap map{};
  driver().check(driver().encode_tensor_map(reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                            sizes.size(), rows.data, sizes.data(), strides.data(), box.data(),
                                            steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                 "describing a tensor for TMA");
  return map;
}

}  // namespace

Rows Staging::output(const Tensor& tensor) { return stage(tensor, precision::float_type_of(tensor.dtype), outputs_); }

Rows Staging::stage(const Tensor& tensor, FloatType type, std::vector<Staged>& list) {
  const Strided original = strided_of(tensor);
  if (original.type == type && is_usable(original)) return rows_of(original);

  // An empty tensor gets one row, which is never touched: a tensor map needs an address.
  Strided stand_in = without_gaps(original, type);
  stand_in.data = workspace_.take<u16>(max<i64>(1, original.rows()) * words_of(stand_in.columns, type));
  if (original.rows() > 0 && original.columns > 0) list.push_back({original, stand_in});
  return rows_of(stand_in);
}

void Staging::copy_inputs(const Stream& stream) const {
  for (const Staged& input : inputs_) copy(stream, input.original, input.stand_in);
}

void Staging::copy_outputs(const Stream& stream) const {
  for (const Staged& output : outputs_) copy(stream, output.stand_in, output.original);
}

float* take_whole_lines(Arena& workspace, i64 floats) {
  constexpr std::size_t kLineBytes = 128;
  const std::size_t bytes = floats * sizeof(float);
  std::size_t room = bytes + kLineBytes;
  void* start = workspace.take<std::byte>(static_cast<i64>(room));
  return static_cast<float*>(std::align(kLineBytes, bytes, start, room));
}

Rows bias_rows(Tensor bias) {
  for (const int axis : {0, 1}) {
    if (bias.strides[axis] == 0) bias.shape[axis] = 1;
  }
  std::swap(bias.shape[1], bias.shape[2]);
  std::swap(bias.strides[1], bias.strides[2]);
  return rows_of(strided_of(bias));
}

TensorMap tensor_map(const Rows& rows, int tile_tokens, int tile_columns, bool packed) {
  const EndAxis tokens{rows.token_stride, rows.tokens + 1};
  return encode(rows, tile_tokens, tile_columns, packed ? std::optional(tokens) : std::nullopt);
}

std::optional<CacheSteps> cache_steps(const Tensor& tensor) {
  const Strided given = strided_of(tensor);
  const CacheAxis axis(rows_of(is_usable(given) ? given : without_gaps(given, given.type)));
  return axis.size <= INT_MAX ? std::optional(axis.steps) : std::nullopt;
}

std::pair<TensorMap, CacheSteps> cache_map(const Rows& rows, int box_keys, int tile_columns) {
  const CacheAxis axis(rows);
  return {encode(rows, box_keys, tile_columns, axis), axis.steps};
}

}  // namespace tilewise::cuda
