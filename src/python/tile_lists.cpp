#include "python/tile_lists.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include "backend.h"
#include "python/convert.h"
#include "python/running.h"

namespace nb = nanobind;

namespace tilewise::python {
namespace {

// Builds the plans of one or both passes on the device of `like`, and lists them there.
class TileLister {
 public:
  TileLister(nb::handle given_mask, nb::handle given_shape, const nb::tuple& given_layout,
             const std::vector<std::array<int, 2>>& given_tiles, nb::handle like, std::uintptr_t stream, int threads)
      : device_(to_tensor("like", like).device), resources_(resources_of(stream, threads)) {
    if (const auto reason = refusal(device_)) throw UnsupportedError(*reason);
    const Shape shape = to_shape(given_shape);
    const Layout layout = to_layout(given_layout);
    const Mask mask = to_mask(given_mask, Extent::of(shape, layout));
    std::vector<TileShape> tiles;
    tiles.reserve(given_tiles.size());
    for (const auto [queries, keys] : given_tiles) tiles.push_back({queries, keys});

    Arena counter;
    mask::lay_out_stored_plans(mask, shape, layout, tiles, counter);
    const Workspace storage(like, counter.used(), stream, threads);
    Arena arena(storage.resources.workspace);
    storage_ = storage.tensor;
    plans_ = mask::lay_out_stored_plans(mask, shape, layout, tiles, arena);
    run_unlocked([&] { backend_of(device_).build(plans_, device_, resources_); });
  }

  std::array<i64, 4> strips_shape(int pass) const {
    const mask::TileMap& map = plans_.at(pass).tiles;
    return {map.batches, map.entries, map.strips, sizeof(mask::ListedStrip) / sizeof(i64)};
  }

  std::array<u64, 2> most(int pass) const {
    const auto [tiles, bitmaps] = mask::TileLists{.map = plans_.at(pass).tiles}.most(plans_.at(pass).program);
    return {tiles, bitmaps};
  }

  void count(int pass, nb::handle strips, nb::handle totals) const {
    run(pass, mask::TileLists::Step::count,
        {.map = plans_.at(pass).tiles,
         .strips = static_cast<mask::ListedStrip*>(address_of(strips)),
         .totals = static_cast<mask::TileLists::Sizes*>(address_of(totals))});
  }

  void fill(int pass, nb::handle strips, nb::handle tiles, nb::handle bitmaps) const {
    run(pass, mask::TileLists::Step::fill,
        {.map = plans_.at(pass).tiles,
         .strips = static_cast<mask::ListedStrip*>(address_of(strips)),
         .capacity = {nb::len(tiles), nb::len(bitmaps)},
         .tiles = static_cast<int*>(address_of(tiles)),
         .bitmaps = static_cast<u32*>(address_of(bitmaps))});
  }

 private:
  void run(int pass, mask::TileLists::Step step, const mask::TileLists& lists) const {
    run_unlocked([&] { backend_of(device_).list(lists, step, plans_.at(pass).program, device_, resources_); });
  }

  Device device_;
  Resources resources_;
  nb::object storage_;
  std::vector<mask::Plan> plans_;
};

}  // namespace

void define_tile_lists(nb::module_& module) {
  // The mask and the layout own the tensors that it views.
  nb::class_<TileLister>(module, "TileLister")
      .def(nb::init<nb::handle, nb::handle, const nb::tuple&, const std::vector<std::array<int, 2>>&, nb::handle,
                    std::uintptr_t, int>(),
           nb::arg("mask").none(), nb::arg("shape"), nb::arg("layout"), nb::arg("tiles"), nb::arg("like"),
           nb::arg("stream"), nb::arg("threads"), nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>())
      .def("strips_shape", &TileLister::strips_shape)
      .def("most", &TileLister::most)
      .def("count", &TileLister::count)
      .def("fill", &TileLister::fill);
}

}  // namespace tilewise::python
