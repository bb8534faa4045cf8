// The usual allreduce as one call from Python: at four bytes, the interpreter would cost more than the work.
// Tensors are read through their Python attributes, so nothing here depends on torch's binary interface.
#pragma once

#include <nanobind/nanobind.h>

#include "collectives.h"
#include "log.h"

namespace rondel {

namespace nb = nanobind;

// An allreduce with everything but the addresses worked out beforehand.
struct Shortcut {
  Log& log;
  Group& group;
  Reduction how;
  std::string entry;  // one that only shortcuts append, so it also says that a small operand is staged
  size_t bytes;
  Seconds patience;
};

// Guarded by the GIL.
class Shortcuts {
 public:
  // `general` and `adopt` take the arguments of `allreduce`; shortcut.py describes them.
  Shortcuts(nb::object engine, nb::object general, nb::object adopt)
      : engine_(engine),
        general_(general),
        adopt_(adopt),
        acquire_(engine.attr("lock").attr("acquire")),
        release_(engine.attr("lock").attr("release")) {}

  // A Shortcut or None, by (name, op, dtype, shape).
  const nb::dict known;

  void allreduce(nb::handle group, nb::handle name, nb::handle source, nb::handle target, nb::handle op) {
    char* const from = address(source);
    char* const to = target.is(source) ? from : address(target);
    const nb::object found = from && to ? find(name, op, get(source, dtype_), get(source, shape_)) : nb::none();
    Log::Met met = Log::kFull;
    nb::object call;
    if (found.is_valid() && !found.is_none()) {
      acquire_();
      try {
        if (get(engine_, quiet_).is(Py_True)) met = run(*nb::inst_ptr<Shortcut>(found), from, to);
        if (met == Log::kAppended) call = adopt_(group, name, source, target, op);
      } catch (nb::python_error& error) {
        release_();
        engine_.attr("abandon")(error.value());
        throw;
      }
      release_();
    }
    if (met == Log::kAppended) engine_.attr("wait")(call);
    if (met == Log::kFull) general_(group, name, source, target, op, !found.is_valid());
  }

 private:
  static nb::object intern(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }
  static nb::object get(nb::handle object, nb::handle name) { return nb::getattr(object, name, nb::none()); }

  static nb::object call(nb::handle object, nb::handle method) {
    PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), method.ptr());
    if (!result) PyErr_Clear();  // not a dense tensor, as the general path will say
    return nb::steal(result);
  }

  char* address(nb::handle tensor) const {
    if (!get(tensor, is_cpu_).is(Py_True) || !call(tensor, is_contiguous_).is(Py_True)) return nullptr;
    if (!call(tensor, is_neg_).is(Py_False)) return nullptr;
    const nb::object pointer = call(tensor, data_ptr_);
    return pointer.is_valid() ? reinterpret_cast<char*>(nb::cast<uintptr_t>(pointer)) : nullptr;
  }

  nb::object find(nb::handle name, nb::handle op, const nb::object& dtype, const nb::object& shape) {
    const auto last = [&](size_t index) { return nb::handle(PyTuple_GET_ITEM(last_key_.ptr(), index)); };
    if (last_.is_valid() && last(0).is(name) && last(1).is(op) && last(2).is(dtype) && last(3).equal(shape)) {
      return last_;
    }
    last_key_ = nb::make_tuple(name, op, dtype, shape);
    return last_ = nb::borrow(PyDict_GetItem(known.ptr(), last_key_.ptr()));
  }

  static Log::Met run(Shortcut& shortcut, char* from, char* to) {
    nb::gil_scoped_release released;
    auto& [log, group, how, entry, bytes, patience] = shortcut;
    const Operand operand{from, to, bytes};
    const bool staged = group.can_stage(bytes);
    if (staged) group.stage(operand);
    const Log::Met met = log.meet(entry, entry.size(), group.size(), patience, nullptr);
    if (met == Log::kAgreed) staged ? group.allreduce_staged(operand, how) : group.allreduce(&operand, 1, how);
    return met;
  }

  const nb::object engine_, general_, adopt_, acquire_, release_;
  const nb::object is_cpu_ = intern("is_cpu"), is_contiguous_ = intern("is_contiguous"),
                   data_ptr_ = intern("data_ptr"), dtype_ = intern("dtype"), shape_ = intern("shape"),
                   is_neg_ = intern("is_neg"), quiet_ = intern("quiet");
  nb::object last_key_, last_;
};

}  // namespace rondel
