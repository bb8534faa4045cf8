// The Python module. It sees addresses and sizes, never torch. _core.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "collectives.h"
#include "log.h"
#include "shortcuts.h"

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

nb::object meet(Log& log, const nb::bytes& entry, size_t head, size_t members, double patience) {
  std::vector<Entry> entries;
  Log::Met met;
  {
    nb::gil_scoped_release released;
    met = log.meet(view(entry), head, members, Seconds(patience), &entries);
  }
  if (met != Log::kAgreed) return nb::int_(static_cast<int>(met));
  nb::dict notes;
  for (const Entry& each : entries) notes[nb::int_(each.rank)] = to_bytes(each.text);
  return notes;
}

PyObject* take_shortcut(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  if (count != 5) return PyErr_Format(PyExc_TypeError, "expected five arguments");
  try {
    nb::inst_ptr<Shortcuts>(self)->allreduce(args[0], args[1], args[2], args[3], args[4]);
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  Py_RETURN_NONE;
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

  nb::class_<Segment>(module, "Segment").def(nb::init<int, int, int, double>());

  nb::class_<Reduction>(module, "Reduction")
      .def(nb::init<std::string_view, std::string_view, double, double, int64_t, std::string_view>());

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
      .def("meet", meet)
      .def("summon", &Log::summon)
      .def("await_summons", [](Log& log, double limit) { return log.await_summons(Seconds(limit)); }, Released())
      .def("leave", &Log::leave);

  nb::class_<Stage>(module, "Stage")
      .def("__init__", [](Stage* stage, Segment& segment, nb::callable tick) {
        new (stage) Stage(segment, [tick](int rank) {
          nb::gil_scoped_acquire held;
          tick(rank);
        });
      }, nb::keep_alive<1, 2>());

  nb::class_<Group>(module, "Group")
      .def(nb::init<Stage&, std::vector<int>>(), nb::keep_alive<1, 2>())
      .def("allreduce", [](Group& group, const std::vector<std::tuple<Address, Address, size_t>>& given,
                           const Reduction& how) {
        std::vector<Operand> operands;
        for (const auto& [source, target, bytes] : given) operands.push_back({pointer(source), pointer(target), bytes});
        group.allreduce(operands.data(), operands.size(), how);
      }, Released())
      .def("reducescatter", [](Group& group, const Spans& sources, Address target, size_t bytes, const Reduction& how) {
        group.reducescatter(spans(sources), {pointer(target), bytes}, how);
      }, Released())
      .def("exchange", [](Group& group, const Spans& sources, const Spans& targets, size_t longest) {
        group.exchange(spans(sources), spans(targets), longest);
      }, Released());

  nb::class_<Shortcut>(module, "Shortcut")
      .def("__init__", [](Shortcut* self, Log& log, Group& group, const Reduction& how, const nb::bytes& entry,
                          size_t bytes, double patience) {
        new (self) Shortcut{log, group, how, std::string(view(entry)), bytes, Seconds(patience)};
      }, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());

  // A plain method: nanobind's dispatch of arguments that may be None costs a tenth of the whole call.
  static PyMethodDef allreduce{"allreduce", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(take_shortcut)),
                               METH_FASTCALL, nullptr};
  nb::class_<Shortcuts>(module, "Shortcuts")
      .def(nb::init<nb::object, nb::object, nb::object>())
      .def_ro("known", &Shortcuts::known)
      .def_prop_ro("allreduce", [](nb::handle self) { return nb::steal(PyCFunction_New(&allreduce, self.ptr())); });
}
