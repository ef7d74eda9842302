#include "python/choosing.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <map>

#include "backend.h"
#include "python/convert.h"
#include "python/running.h"

namespace nb = nanobind;

namespace tilewise::python {
namespace {

// Contiguous tensors, named as the members that they become. One that is absent becomes null.
class Arrays {
 public:
  explicit Arrays(nb::dict tensors) : tensors_(std::move(tensors)) {}

  Tensor operator[](const char* name) const {
    return tensors_.contains(name) ? to_tensor(name, tensors_[name]) : Tensor{};
  }
  i64* longs(const char* name) const { return static_cast<i64*>((*this)[name].data); }
  int* ints(const char* name) const { return static_cast<int*>((*this)[name].data); }

 private:
  nb::dict tensors_;
};

void evict(int k, const nb::dict& tensors, std::uintptr_t stream, int threads) {
  const Arrays arrays(tensors);
  const Tensor ends = arrays["ends"];
  const mask::Evictions job{.by_rank = arrays.longs("by_rank"),
                            .run_begins = arrays.longs("run_begins"),
                            .run_ends = arrays.longs("run_ends"),
                            .ranks = arrays.ints("ranks"),
                            .ends = static_cast<int*>(ends.data),
                            .rows = ends.shape[0] * ends.shape[1],
                            .keys = static_cast<int>(ends.shape[2]),
                            .k = k};
  run_unlocked([&] { find_evictions(job, ends.device, resources_of(stream, threads)); });
}

void chunk(const std::vector<std::string>& names, std::array<int, 8> sizes, const nb::dict& tensors,
           std::uintptr_t stream, int threads) {
  using enum mask::Chunks::Step;
  static const std::map<std::string, mask::Chunks::Step> kSteps{
      {"cut_queries", cut_queries}, {"count_pairs", count_pairs}, {"place_pairs", place_pairs},
      {"find_lists", find_lists},   {"deal_slots", deal_slots},   {"fill_slots", fill_slots}};
  const Arrays arrays(tensors);
  const Tensor places = arrays["places"];
  const mask::Chunks job{.sizes = std::bit_cast<mask::Chunks::Sizes>(sizes),
                         .keys = arrays.ints("keys"),
                         .query_origins = arrays.longs("query_origins"),
                         .key_origins = arrays.longs("key_origins"),
                         .first_chunks = arrays.longs("first_chunks"),
                         .first_pairs = arrays.longs("first_pairs"),
                         .places = places.data,
                         .wide_places = places.dtype == DType::int64,
                         .order = arrays.longs("order"),
                         .first_in_lists = arrays.longs("first_in_lists"),
                         .first_queries = arrays.longs("first_queries"),
                         .first_slots = arrays.longs("first_slots"),
                         .tokens = arrays.longs("tokens"),
                         .ranges = arrays.ints("ranges"),
                         .slots_of_pairs = arrays.longs("slots_of_pairs")};
  run_unlocked([&] {
    for (const std::string& name : names)
      run_chunk_step(job, kSteps.at(name), places.device, resources_of(stream, threads));
  });
}

}  // namespace

void define_choosing(nb::module_& module) {
  module.def("find_evictions", evict);
  module.def("chunk_steps", chunk);
}

}  // namespace tilewise::python
