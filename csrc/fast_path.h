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
      : engine_(engine), acquire_(engine.attr("lock").attr("acquire")), release_(engine.attr("lock").attr("release")) {}

  // A CachedCall by (group, name, operation, dtype, shape). The last two are the source's.
  const nb::dict cached;
  // The Call that is on this path, or None. Engine.current reads it.
  nb::object current = nb::none();

  Log::Agreement run(nb::handle call, nb::handle head, nb::handle entry) {
    const auto attempt = [&] { return Log::Agreement(nb::cast<int>(engine_.attr(attempt_)(call, head, entry))); };
    return take(call, attempt, [&] { return nb::borrow(call); });
  }

  // Returns false, having done nothing, unless the call is cached and can take this path now.
  bool run_cached(nb::handle group, nb::handle name, nb::handle op, nb::handle source, nb::handle target) {
    const nb::object found = cached.size() ? find(group, name, op, source) : nb::object();
    if (!found.is_valid()) return false;
    CachedCall& call = *nb::inst_ptr<CachedCall>(found);
    nb::object rebuilt;
    const Log::Agreement result = take(
        call.record, [&] { return call.attempt(source, target); }, [&] { return rebuilt = call.rebuild(source, target); });
    if (result == Log::kAppended) engine_.attr("wait")(rebuilt);
    return result != Log::kNotAppended;
  }

 private:
  // If the others are late or make other calls, the engine adopts the call that `pending` returns.
  template <class Attempt, class Pending>
  Log::Agreement take(nb::handle record, Attempt attempt, Pending pending) {
    Log::Agreement result = Log::kNotAppended;
    acquire_();
    if (nb::getattr(engine_, idle_).is(Py_True)) {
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
    const auto last = [&](size_t index) { return nb::handle(PyTuple_GET_ITEM(last_key_.ptr(), index)); };
    if (last_.is_valid() && last(0).is(group) && last(1).is(name) && last(2).is(op) && last(3).is(dtype) &&
        last(4).equal(shape)) {
      return last_;
    }
    last_key_ = nb::make_tuple(group, name, op, dtype, shape);
    return last_ = nb::borrow(PyDict_GetItem(cached.ptr(), last_key_.ptr()));
  }

  const nb::object engine_, acquire_, release_, zero_ = nb::int_(0);
  const nb::object idle_ = intern("idle"), age_ = intern("age"),
                   attempt_ = intern("attempt"), dtype_ = intern("dtype"), shape_ = intern("shape");
  nb::object last_key_, last_;
};

}  // namespace rondel
