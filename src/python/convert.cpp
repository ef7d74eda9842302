#include "python/convert.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <vector>

#include "core/text.h"
#include "python/dlpack.h"

namespace nb = nanobind;

namespace tilewise::python {
namespace {

// Python caches the look-up of an attribute only if its name is interned. These are never freed.
struct Attributes {
  static nb::handle intern(const char* name) { return PyUnicode_InternFromString(name); }

  nb::handle shape = intern("shape"), stride = intern("stride"), data_ptr = intern("data_ptr"), dtype = intern("dtype");
  nb::handle is_cuda = intern("is_cuda"), is_cpu = intern("is_cpu"), get_device = intern("get_device");
  nb::handle is_neg = intern("is_neg"), requires_grad = intern("requires_grad");
  nb::handle program = intern("program"), tensors = intern("tensors"), ints = intern("ints");
  nb::handle new_empty = intern("new_empty"), dtype_keyword = nb::make_tuple(dtype).release();
};

const Attributes& attributes() {
  static const Attributes names;
  return names;
}

constexpr int kDTypes = static_cast<int>(DType::float8_e5m2) + 1;

// PyTorch's dtypes are singletons that live as long as the interpreter.
nb::handle torch_dtype(DType dtype) {
  static std::array<nb::handle, kDTypes> known;
  nb::handle& found = known.at(static_cast<int>(dtype));
  if (!found.is_valid()) found = nb::module_::import_("torch").attr(concat(dtype).c_str());
  return found;
}

Device to_device(nb::handle tensor) {
  const Attributes& names = attributes();
  if (nb::cast<bool>(tensor.attr(names.is_cuda))) {
    return {Device::Kind::cuda, nb::cast<int>(tensor.attr(names.get_device)())};
  }
  return {nb::cast<bool>(tensor.attr(names.is_cpu)) ? Device::Kind::cpu : Device::Kind::other, 0};
}

// Replays the postfix program of a tilewise.Mask. Each word takes its operands from the front of the two lists.
class MaskReader {
 public:
  MaskReader(nb::handle mask, const Extent& extent)
      : tensors_(mask.attr(attributes().tensors)), ints_(mask.attr(attributes().ints)), extent_(extent) {}

  Mask read(std::string_view program) {
    while (!program.empty()) {
      const std::string_view word = program.substr(0, program.find(' '));
      stack_.push_back(apply(word));
      program.remove_prefix(std::min(word.size() + 1, program.size()));
    }
    return pop();
  }

 private:
  Mask apply(std::string_view word) {
    if (word == "&" || word == "|") {
      const Mask right = pop();
      return word == "&" ? pop() & right : pop() | right;
    }
    if (word == "~") return ~pop();
    if (word == "causal") return causal();
    if (word == "causal_top_left") return causal(Align::top_left);
    if (word == "window") return Mask(Mask::Window{next_int(), next_int()});
    if (word == "prefix") return prefix(next_int());
    if (word == "prefix_per_batch") return prefix(next_tensor("prefix: n"));
    if (word == "documents") return documents(next_tensor("documents: ids"));
    if (word == "documents_with_keys") {
      return Mask(Mask::Documents{next_tensor("documents: ids"), next_tensor("documents: key_ids")});
    }
    if (word == "column_ranges") return Mask(Mask::ColumnRanges{next_tensor("column_ranges: x"), next_int() != 0});
    if (word == "top_k_ranges") return read_top_k_ranges();
    if (word == "blocks") return Mask(Mask::Blocks{next_tensor("blocks: keep"), next_int(), next_int()});
    if (word == "head_windows") return head_windows(next_tensor("head_windows: sizes"));
    if (word == "dense") return dense(next_tensor("dense: keep"));
    if (word == "tree") return tree(next_tensor("tree: keep"));
    if (word == "bit_tiles") return read_bit_tiles();
    if (word == "plan") {
      return pop().with_analysis({next_tensor("mask's plan"), next_extent(), {next_tile(), next_tile()}});
    }
    throw ValueError(concat("mask has the unknown operation '", word, "'"));
  }

  // What was evaluated holds for one extent, also once its plan has been combined with another mask.
  void check_next_extent(std::string_view held) {
    if (const Extent planned = next_extent(); planned != extent_) {
      throw ValueError(concat("mask was planned for ", planned.queries, " queries and ", planned.keys,
                              " keys, and holds ", held, " for those; expected the same lengths, packing and offsets"));
    }
  }

  Mask read_bit_tiles() {
    check_next_extent("a function's values");
    return Mask(Mask::BitTiles{next_tensor("mask's function"), next_tensor("mask's function")});
  }

  Mask read_top_k_ranges() {
    const Tensor ranges = next_tensor("top_k: scores");
    // The ranks and three ints are for the gather, which is Python's.
    next_tensor("top_k: scores");
    for (int i = 0; i < 3; ++i) next_int();
    check_next_extent("the choice of top_k");
    return column_ranges(ranges, false);
  }

  Mask pop() {
    if (stack_.empty()) throw ValueError("mask has an operation without its operand");
    Mask top = std::move(stack_.back());
    stack_.pop_back();
    return top;
  }

  Tensor next_tensor(std::string_view name) { return to_tensor(name, tensors_[used_tensors_++]); }
  std::int64_t next_int() { return nb::cast<std::int64_t>(ints_[used_ints_++]); }
  TileShape next_tile() { return {static_cast<int>(next_int()), static_cast<int>(next_int())}; }

  // As Layout.extent writes it.
  Extent next_extent() {
    Extent extent{.queries = next_int(), .keys = next_int()};
    if (const std::int64_t sequences = next_int(); sequences >= 0) extent.sequences = sequences;
    if (const Offsets offsets{next_int(), next_int()}; offsets.query >= 0) extent.offsets = offsets;
    if (const std::int64_t lengths = next_int(); lengths >= 0) extent.lengths = lengths;
    return extent;
  }

  nb::object tensors_, ints_;
  Extent extent_;
  int used_tensors_ = 0;
  int used_ints_ = 0;
  std::vector<Mask> stack_;
};

}  // namespace

bool is_negated(nb::handle tensor) {
  PyObject* const self = tensor.ptr();
  const nb::object answer = nb::steal(PyObject_VectorcallMethod(attributes().is_neg.ptr(), &self, 1, nullptr));
  if (!answer.is_valid()) throw nb::python_error();
  return answer.is(Py_True);
}

bool requires_gradient(nb::handle tensor) { return nb::getattr(tensor, attributes().requires_grad).is(Py_True); }

DType to_dtype(std::string_view name, nb::handle dtype) {
  for (int i = 0; i < kDTypes; ++i) {
    if (const auto candidate = static_cast<DType>(i); torch_dtype(candidate).is(dtype)) return candidate;
  }
  throw TypeError(concat(name, " has dtype ", nb::str(dtype).c_str(),
                         "; expected float32, bfloat16, float16, float8_e4m3fn, float8_e5m2 or float64 for values, "
                         "bool or integers for masks"));
}

Tensor to_tensor(std::string_view name, nb::handle tensor) {
  if (is_negated(tensor)) {
    throw ViewError(concat(name, " is a negated view, such as z.conj().imag; expected an ordinary tensor"));
  }
  if (const auto view = view_by_dlpack(tensor)) return *view;
  const Attributes& names = attributes();
  const auto shape = nb::borrow<nb::tuple>(tensor.attr(names.shape));
  if (shape.size() > Tensor::kMaxRank) {
    throw ValueError(concat(name, " has ", shape.size(), " dims; expected at most ", Tensor::kMaxRank));
  }
  const auto strides = nb::borrow<nb::tuple>(tensor.attr(names.stride)());
  Tensor view{.data = address_of(tensor),
              .dtype = to_dtype(name, tensor.attr(names.dtype)),
              .device = to_device(tensor),
              .rank = static_cast<int>(shape.size())};
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = nb::cast<std::int64_t>(shape[axis]);
    view.strides[axis] = nb::cast<std::int64_t>(strides[axis]);
  }
  if (view.data == nullptr && view.elements() != 0 && view.device.kind != Device::Kind::other) {
    throw ValueError(concat(name, " has no memory of its own; expected an ordinary tensor"));
  }
  return view;
}

std::optional<Tensor> to_optional_tensor(std::string_view name, nb::handle tensor) {
  if (tensor.is_none()) return std::nullopt;
  return to_tensor(name, tensor);
}

nb::object new_empty(nb::handle like, std::span<const std::int64_t> shape, std::optional<DType> dtype) {
  // PyTorch parses separate sizes a microsecond faster than a tuple.
  std::array<nb::object, Tensor::kMaxRank> sizes;
  std::array<PyObject*, Tensor::kMaxRank + 2> arguments{like.ptr()};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    sizes.at(axis) = nb::int_(shape[axis]);
    arguments.at(axis + 1) = sizes[axis].ptr();
  }
  if (dtype) arguments.at(shape.size() + 1) = torch_dtype(*dtype).ptr();
  const Attributes& names = attributes();
  PyObject* tensor = PyObject_VectorcallMethod(names.new_empty.ptr(), arguments.data(), shape.size() + 1,
                                               dtype ? names.dtype_keyword.ptr() : nullptr);
  if (tensor == nullptr) throw nb::python_error();
  return nb::steal(tensor);
}

void* address_of(nb::handle tensor) {
  if (const auto view = view_by_dlpack(tensor)) return view->data;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives the address as an int
  return reinterpret_cast<void*>(nb::cast<std::uintptr_t>(tensor.attr(attributes().data_ptr)()));
}

Layout to_layout(const nb::tuple& layout) {
  const nb::object cu_seqlens = layout[0];
  const nb::object offsets = layout[1];
  Layout result;
  Cache cache{to_optional_tensor("kv_lengths", layout[2]), to_optional_tensor("page_table", layout[3]), {}};
  if (nb::len(cu_seqlens) == 2) {
    result.packing = {to_tensor("cu_seqlens_q", cu_seqlens[0]), to_tensor("cu_seqlens_k", cu_seqlens[1])};
  } else if (nb::len(cu_seqlens) == 1) {
    cache.cu_seqlens_q = to_tensor("cu_seqlens_q", cu_seqlens[0]);
  }
  if (cache.lengths || cache.page_table || cache.cu_seqlens_q) result.cache = cache;
  result.indices = to_optional_tensor("kv_indices", layout[4]);
  if (nb::len(offsets) != 0) result.offsets = {nb::cast<std::int64_t>(offsets[0]), nb::cast<std::int64_t>(offsets[1])};
  return result;
}

Shape to_shape(nb::handle shape) {
  const auto size = [&](int axis) { return nb::cast<int>(shape[axis]); };
  return {.batch = size(0),
          .heads = size(1),
          .kv_heads = size(2),
          .queries = size(3),
          .keys = size(4),
          .pages = size(5),
          .page_size = size(6)};
}

ScoreTerms to_terms(nb::handle terms) {
  if (terms.is_none()) return {};
  const auto tensor = [&](const char* name) { return to_optional_tensor(name, terms.attr(name)); };
  const auto number = [&](const char* name) { return nb::cast<std::optional<double>>(terms.attr(name)); };
  ScoreTerms result{.bias = tensor("bias"),
                    .softcap = number("softcap"),
                    .alibi_slopes = tensor("alibi_slopes"),
                    .sinks = tensor("sinks"),
                    .skip_threshold = number("skip_threshold")};
  if (const nb::object alpha = terms.attr("alpha"); !alpha.is_none()) {
    const bool is_identity = nb::cast<std::string_view>(terms.attr("gate_activation")) == "identity";
    result.gate = {to_tensor("gate: alpha", alpha), to_tensor("gate: delta", terms.attr("delta")),
                   is_identity ? Gate::Activation::identity : Gate::Activation::logsigmoid, number("gate_threshold")};
  }
  if (const auto seed = tensor("dropout_seed")) result.dropout = {nb::cast<double>(terms.attr("dropout")), *seed};
  return result;
}

std::optional<Factor> to_factor(std::string_view name, nb::handle factor) {
  if (factor.is_none()) return std::nullopt;
  if (nb::isinstance<nb::float_>(factor)) return nb::cast<double>(factor);
  return to_tensor(name, factor);
}

Precision to_precision(nb::handle precision) {
  if (precision.is_none()) return {};
  const nb::object out_dtype = precision[4];
  return {.out_dtype = out_dtype.is_none() ? std::nullopt : std::optional(to_dtype("out_dtype", out_dtype)),
          .q_descale = to_factor("descale: q", precision[0]),
          .k_descale = to_factor("descale: k", precision[1]),
          .v_descale = to_factor("descale: v", precision[2]),
          .out_scale = to_factor("out_scale", precision[3])};
}

Mask to_mask(nb::handle mask, const Extent& extent) {
  if (mask.is_none()) return {};
  const nb::object program = mask.attr(attributes().program);
  return MaskReader(mask, extent).read(nb::cast<std::string_view>(program));
}

Mask to_mask(nb::handle mask, const Tensor& q, const Tensor& k, const Layout& layout) {
  const int rows = static_cast<int>(k.shape[1]);
  return to_mask(mask, Extent::of({.queries = static_cast<int>(q.shape[1]), .keys = rows, .page_size = rows}, layout));
}

}  // namespace tilewise::python
