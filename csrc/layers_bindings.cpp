// The Python module rondel.cpu._layers.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>

#include "layers.h"

NB_MODULE(_layers, module) {
  using Released = nanobind::call_guard<nanobind::gil_scoped_release>;
  module.def("convolve", &rondel::layers::convolve, Released());
  module.def("convolve_backward", &rondel::layers::convolve_backward, Released());
  module.def("pool", &rondel::layers::pool, Released());
}
