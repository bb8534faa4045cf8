// A collective that has been made before, with everything but the tensors' addresses worked out. At four
// bytes, doing that again in the interpreter would cost more than the collective. See cached_calls.py.
//
// Tensors are read through their Python attributes, so nothing here depends on torch's binary interface.
#pragma once

#include <nanobind/nanobind.h>

#include "collectives.h"
#include "log.h"

namespace rondel {

namespace nb = nanobind;

inline nb::object intern(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

class CachedCall {
 public:
  // An even alltoall, or an allgather if the target is the larger.
  CachedCall(Log& log, Communicator& group, const nb::bytes& entry, double patience, size_t source_bytes,
             size_t target_bytes)
      : log_(log),
        group_(group),
        entry_(entry.c_str(), entry.size()),
        patience_(patience),
        source_bytes_(source_bytes),
        target_bytes_(target_bytes) {}

  // Makes it an allreduce, or a reducescatter if the target is the smaller.
  void reduce_with(const Reduction& how) { how_ = how; }
  // Makes it a broadcast in place. A send or recv is one between two ranks.
  void broadcast_from(size_t root) { root_ = root; }

  // Agrees on the call and moves the data. Appends nothing for tensors that need the general path.
  Log::Agreement attempt(nb::handle source, nb::handle target) {
    char* const from = address(source);
    char* const to = target.is(source) ? from : address(target);
    if (!from || !to || !can_write(from, to)) return Log::kNotAppended;
    nb::gil_scoped_release released;
    if (how_ && source_bytes_ == target_bytes_) return allreduce({from, to, source_bytes_});
    const Log::Agreement result = agree();
    if (result == Log::kAgreed) move(from, to);
    return result;
  }

 private:
  static nb::object call(nb::handle object, nb::handle method) {
    PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), method.ptr());
    if (!result) PyErr_Clear();  // not a dense tensor, as the general path will say
    return nb::steal(result);
  }

  // Null unless the tensor's memory is on the CPU and holds its values in order.
  char* address(nb::handle tensor) const {
    if (!nb::getattr(tensor, is_cpu_, nb::none()).is(Py_True)) return nullptr;
    if (!call(tensor, is_contiguous_).is(Py_True) || !call(tensor, is_neg_).is(Py_False)) return nullptr;
    const nb::object pointer = call(tensor, data_ptr_);
    return pointer.is_valid() ? static_cast<char*>(PyLong_AsVoidPtr(pointer.ptr())) : nullptr;
  }

  // The two may share memory only in the usual in-place layout.
  bool can_write(const char* from, const char* to) const {
    const size_t own_part = group_.index() * std::min(source_bytes_, target_bytes_);
    return from + own_part * (source_bytes_ > target_bytes_) == to + own_part * (source_bytes_ < target_bytes_) ||
           from + source_bytes_ <= to || to + target_bytes_ <= from;
  }

  Log::Agreement agree() { return log_.agree(entry_, entry_.size(), group_.size(), patience_, nullptr); }

  // Only cached calls append this entry, so agreeing on it also shows that all have staged a small operand.
  Log::Agreement allreduce(const Operand& operand) {
    const bool staged = group_.can_stage(operand.bytes);
    if (staged) group_.stage(operand);
    const Log::Agreement result = agree();
    if (result == Log::kAgreed) staged ? group_.allreduce_staged(operand, *how_) : group_.allreduce(&operand, 1, *how_);
    return result;
  }

  void move(char* from, char* to) {
    if (root_) return group_.broadcast({to, target_bytes_}, *root_);
    const size_t part = std::max(source_bytes_, target_bytes_) / group_.size();
    std::vector<Span> sources, targets;
    for (size_t at = 0; at < source_bytes_; at += part) sources.push_back({from + at, part});
    for (size_t at = 0; at < target_bytes_; at += part) targets.push_back({to + at, part});
    how_ ? group_.reducescatter(sources, targets[0], *how_) : group_.exchange(sources, targets, part);
  }

  Log& log_;
  Communicator& group_;
  const std::string entry_;
  const Seconds patience_;
  const size_t source_bytes_, target_bytes_;
  std::optional<Reduction> how_;
  std::optional<size_t> root_;
  const nb::object is_cpu_ = intern("is_cpu"), is_contiguous_ = intern("is_contiguous"), is_neg_ = intern("is_neg"),
                   data_ptr_ = intern("data_ptr");
};

}  // namespace rondel
