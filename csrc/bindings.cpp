// The Python module. It sees addresses and sizes, never torch. _core.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "collectives.h"
#include "fast_path.h"
#include "int8.h"
#include "log.h"
#include "lossless.h"

using namespace rondel;

namespace {

using Address = uintptr_t;
using Spans = std::vector<std::pair<Address, size_t>>;
using Released = nb::call_guard<nb::gil_scoped_release>;

char* pointer(Address address) { return reinterpret_cast<char*>(address); }
std::string_view view(const nb::bytes& text) { return {text.c_str(), text.size()}; }
nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

std::vector<Span> spans(const Spans& given) {
  std::vector<Span> result;
  for (const auto& [address, bytes] : given) result.push_back({pointer(address), bytes});
  return result;
}

nb::object agree(Log& log, const nb::bytes& entry, size_t head, size_t members, double patience) {
  std::vector<Entry> entries;
  Log::Agreement met;
  {
    nb::gil_scoped_release released;
    met = log.agree(view(entry), head, members, Seconds(patience), &entries);
  }
  if (met != Log::kAgreed) return nb::int_(static_cast<int>(met));
  nb::dict notes;
  for (const Entry& each : entries) notes[nb::int_(each.rank)] = to_bytes(each.text);
  return notes;
}

PyObject* run_cached(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  if (count != 5) return PyErr_Format(PyExc_TypeError, "expected five arguments");
  try {
    return PyBool_FromLong(nb::inst_ptr<FastPath>(self)->run_cached(args[0], args[1], args[2], args[3], args[4]));
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // a rank that is dying need not tidy up
  module.def("instructions", instructions);
  module.def("segment_bytes", Segment::bytes);
  module.def("fingerprint", [](const Spans& given) {
    uint64_t result = 0;
    for (const Span& span : spans(given)) result = fingerprint(span.data, span.bytes, result);
    return result;
  }, Released());
  module.def("all_finite", [](Address values, size_t count) {
    return all_finite(reinterpret_cast<uint32_t*>(values), count);
  });
  module.def("int8_encode", [](Address values, Address blocks, size_t count, std::string_view widest) {
    int8::encode(reinterpret_cast<float*>(values), reinterpret_cast<int8::Block*>(blocks), count, widest);
  }, Released());
  module.def("int8_decode", [](Address blocks, size_t rows, size_t stride, float factor, Address target, size_t count,
                               std::string_view widest) {
    int8::decode(reinterpret_cast<int8::Block*>(blocks), rows, stride, factor, reinterpret_cast<float*>(target), count,
                 widest);
  }, Released());
  module.def("lossless_capacity", lossless::capacity);
  module.def("lossless_pack", [](Address values, size_t count, Address packed) {
    return lossless::pack(reinterpret_cast<uint32_t*>(values), count, reinterpret_cast<uint8_t*>(packed));
  }, Released());
  module.def("lossless_unpack", [](Address packed, size_t count, Address values) {
    lossless::unpack(reinterpret_cast<uint8_t*>(packed), count, reinterpret_cast<uint32_t*>(values));
  }, Released());

  nb::class_<Segment>(module, "Segment").def(nb::init<int, int, int, double>());

  nb::class_<Reduction>(module, "Reduction")
      .def(nb::init<std::string_view, std::string_view, double, double, int64_t, std::string_view>())
      .def("combine", [](const Reduction& how, const std::vector<std::tuple<Address, Address, Address, size_t>>& given) {
        for (const auto& [first, second, target, bytes] : given) {
          const char* sources[] = {pointer(first), pointer(second)};
          how.kernel(how, sources, 2, pointer(target), bytes / how.item_bytes);
        }
      }, Released());

  nb::class_<Log>(module, "Log")
      .def(nb::init<Segment&>(), nb::keep_alive<1, 2>())
      .def("append", [](Log& log, const nb::bytes& entry) { return log.append(view(entry)); })
      .def("read", [](Log& log) -> nb::object {
        const auto entry = log.read();
        if (!entry) return nb::none();
        return nb::make_tuple(entry->rank, to_bytes(entry->text));
      })
      .def("position", &Log::position)
      .def("wait", [](Log& log, uint64_t at, double limit, bool spin) { return log.wait(at, Seconds(limit), spin); },
           Released())
      .def("agree", agree)
      .def("wake", &Log::wake)
      .def("await_wakeup", [](Log& log, double limit) { return log.await_wakeup(Seconds(limit)); }, Released())
      .def("leave", &Log::leave);

  nb::class_<Stage>(module, "Stage")
      .def("__init__", [](Stage* stage, Segment& segment, nb::callable tick) {
        new (stage) Stage(segment, [tick](int rank) {
          nb::gil_scoped_acquire held;
          tick(rank);
        });
      }, nb::keep_alive<1, 2>());

  nb::class_<Communicator>(module, "Communicator")
      .def(nb::init<Stage&, std::vector<int>>(), nb::keep_alive<1, 2>())
      .def("allreduce", [](Communicator& group, const std::vector<std::tuple<Address, Address, size_t>>& given,
                           const Reduction& how) {
        std::vector<Operand> operands;
        for (const auto& [source, target, bytes] : given) operands.push_back({pointer(source), pointer(target), bytes});
        group.allreduce(operands.data(), operands.size(), how);
      }, Released())
      .def("reducescatter", [](Communicator& group, const Spans& sources, Address target, size_t bytes,
                               const Reduction& how) {
        group.reducescatter(spans(sources), {pointer(target), bytes}, how);
      }, Released())
      .def("broadcast", [](Communicator& group, Address data, size_t bytes, size_t root) {
        group.broadcast({pointer(data), bytes}, root);
      }, Released())
      .def("exchange", [](Communicator& group, const Spans& sources, const Spans& targets, size_t longest) {
        group.exchange(spans(sources), spans(targets), longest);
      }, Released());

  nb::class_<CachedCall>(module, "CachedCall")
      .def(nb::init<Log&, Communicator&, const nb::bytes&, double, size_t, size_t>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>())
      .def("reduce_with", &CachedCall::reduce_with)
      .def("broadcast_from", &CachedCall::broadcast_from);

  // A plain method: nanobind's dispatch of arguments that may be None costs a tenth of the whole call.
  static PyMethodDef plain{"run_cached", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(run_cached)),
                           METH_FASTCALL, nullptr};
  nb::class_<FastPath>(module, "FastPath")
      .def(nb::init<nb::object>())
      .def_ro("cached", &FastPath::cached)
      .def_ro("current", &FastPath::current)
      .def("run", [](FastPath& path, nb::handle call, nb::handle head, nb::handle entry) {
        return static_cast<int>(path.run(call, head, entry));
      })
      .def("run_deferred", &FastPath::run_deferred)
      .def_prop_ro("run_cached", [](nb::handle self) { return nb::steal(PyCFunction_New(&plain, self.ptr())); });
}
