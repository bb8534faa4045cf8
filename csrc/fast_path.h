// The one way in which a call skips the matcher. While the engine is idle, a blocking call appends its entry,
// and moves its data at once if the next entries of the log are its members' and are alike.
//
// It is native since at four bytes the interpreter would add a fifth to an allreduce. Guarded by the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "cached_call.h"

namespace rondel {

class FastPath {
 public:
  // `engine` is the Engine of engine.py, which must drop this object when it closes.
  explicit FastPath(nb::object engine)
      : engine_(engine), acquire_(engine.attr("lock").attr("acquire")), release_(engine.attr("lock").attr("release")),
        profiler_(engine.attr("profiler_flag")[0]), profiling_(engine.attr("profiler_flag")[1]) {}

  // By (group, name, operation, the source's dtype, its shape): a CachedCall, the Call that stands for it in
  // reports, and the function of source and target that makes an ordinary Call.
  const nb::dict cached;
  // The Call that is on this path, or None. Engine.current reads it.
  nb::object current = nb::none();

  Log::Agreement run(nb::handle call, nb::handle head, nb::handle entry) {
    const auto attempt = [&] { return Log::Agreement(nb::cast<int>(engine_.attr(attempt_)(call, head, entry))); };
    return take(call, attempt, [&] { return nb::borrow(call); });
  }

  // Returns false, having done nothing, unless the call is cached and can take this path now.
  bool run_cached(nb::handle group, nb::handle name, nb::handle op, nb::handle source, nb::handle target) {
    if (PyDict_GetItem(profiler_.ptr(), profiling_.ptr()) == Py_True) return false;
    const nb::object found = cached.size() ? find(group, name, op, source) : nb::object();
    if (!found.is_valid()) return false;
    const auto rebuild = [&] { return item(found, 2)(source, target); };
    return repeat(*nb::inst_ptr<CachedCall>(item(found, 0)), item(found, 1), source, target, rebuild);
  }

  // The same for a send or recv, whose Call exists already.
  bool run_deferred(nb::handle call, CachedCall& native, nb::handle tensor) {
    return repeat(native, call, tensor, tensor, [&] { return nb::borrow(call); });
  }

 private:
  static nb::handle item(nb::handle tuple, size_t index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }

  template <class Rebuild>
  bool repeat(CachedCall& native, nb::handle record, nb::handle source, nb::handle target, Rebuild rebuild) {
    nb::object rebuilt;
    const Log::Agreement result =
        take(record, [&] { return native.attempt(source, target); }, [&] { return rebuilt = rebuild(); });
    if (result == Log::kAppended) engine_.attr("wait")(rebuilt);
    return result != Log::kNotAppended;
  }

  // If the others are late or make other calls, the engine adopts the call that `pending` returns.
  template <class Attempt, class Pending>
  Log::Agreement take(nb::handle record, Attempt attempt, Pending pending) {
    Log::Agreement result = Log::kNotAppended;
    acquire_();
    if (nb::getattr(engine_, idle_).is(Py_True) || engine_.attr(admits_)(record).is(Py_True)) {
      nb::setattr(record, age_, zero_);
      current = nb::borrow(record);
      try {
        result = attempt();
        if (result == Log::kAppended) engine_.attr("adopt")(pending());
      } catch (nb::python_error& error) {
        current = nb::none();
        release_();
        engine_.attr("abandon")(error.value());  // always raises
      }
      current = nb::none();
    }
    release_();
    return result;
  }

  nb::object find(nb::handle group, nb::handle name, nb::handle op, nb::handle source) {
    const nb::object dtype = nb::getattr(source, dtype_, nb::none()), shape = nb::getattr(source, shape_, nb::none());
    const auto last = [&](size_t index) { return item(last_key_, index); };
    if (last_.is_valid() && last(0).is(group) && last(1).is(name) && last(2).is(op) && last(3).is(dtype) &&
        last(4).equal(shape)) {
      return last_;
    }
    last_key_ = nb::make_tuple(group, name, op, dtype, shape);
    return last_ = nb::borrow(PyDict_GetItem(cached.ptr(), last_key_.ptr()));
  }

  const nb::object engine_, acquire_, release_, profiler_, profiling_, zero_ = nb::int_(0);
  const nb::object idle_ = intern("idle"), admits_ = intern("admits"), age_ = intern("age"),
                   attempt_ = intern("attempt"), dtype_ = intern("dtype"), shape_ = intern("shape");
  nb::object last_key_, last_;
};

}  // namespace rondel
