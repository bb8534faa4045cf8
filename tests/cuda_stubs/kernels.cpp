// Gives CUDA operators their values. Each first runs its own host code, with its checks, allocations and
// launches, which the stub runtime only counts. Then the CPU's kernel computes on the same memory.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <set>

extern "C" void stub_catch_up(void*, int), stub_run_dry(bool);
extern "C" bool stub_is_idle();

namespace {
using at::Tensor;
using Names = std::set<std::string>;

// These compute nothing on the device, or only with memcpy.
const Names PLAIN = {"as_strided", "is_set_to", "_reshape_alias", "resize_", "set_", "unfold", "view_as_complex",
                     "view_as_real", "view", "record_stream", "_local_scalar_dense", "is_pinned", "_resize_output_"};
// Their host code needs a library of CUDA's, or what their kernels compute.
const Names CPU_ONLY = {"addmm", "mm", "bmm", "baddbmm", "addmv", "dot", "vdot", "convolution", "convolution_backward",
                        "nonzero", "masked_select", "index", "_index_put_impl_", "equal", "_unique2", "bincount",
                        "embedding_dense_backward", "repeat_interleave", "_to_sparse"};
const c10::DispatchKeySet BELOW(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
thread_local bool nested;

struct Nested {
  Nested() { stub_run_dry(nested = true); }
  ~Nested() { stub_run_dry(nested = false); }
  c10::impl::ExcludeDispatchKeyGuard plain{c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  c10::DataPtr data(tensor.storage().mutable_data(), c10::kCPU);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(data), c10::GetAllocator(c10::kCPU), true);
  c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj()), alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor on_device(const Tensor& tensor, c10::Device device) {
  if (tensor.is_sparse()) return stub_run_dry(nested = false), tensor.to(device);
  Tensor copy = at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(device));
  return on_host(copy).copy_(tensor), copy;
}

c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

void kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & BELOW;
  if (nested || stub_is_idle() || keys.highestPriorityTypeId() != c10::DispatchKey::CUDA)
    return op.redispatchBoxed(keys, stack);
  const std::string name = op.operator_name().name.substr(strlen("aten::"));
  const size_t count = op.schema().arguments().size();
  Nested inside;
  if (!CPU_ONLY.contains(name)) {
    torch::jit::Stack dry(stack->end() - count, stack->end());
    try {
      op.redispatchBoxed(keys, &dry);
    } catch (const c10::Error& error) {  // some kernels are compiled when they are first used
      if (!strstr(error.what_without_backtrace(), "NVRTC")) throw;
    }
  }
  std::map<c10::TensorImpl*, Tensor> aliases, originals;
  c10::Device device = c10::kCUDA;
  for (auto value = stack->end() - count; value != stack->end(); ++value)
    *value = map_tensors(*value, [&](const Tensor& tensor) {
      Tensor& alias = aliases[tensor.unsafeGetTensorImpl()];
      if (!alias.defined()) alias = on_host(tensor);
      if (tensor.is_cuda()) {
        device = tensor.device();
        stub_catch_up(c10::cuda::getCurrentCUDAStream(device.index()).stream(), device.index());
      }
      return originals[alias.unsafeGetTensorImpl()] = tensor, alias;
    });
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (auto value = stack->end() - op.schema().returns().size(); value != stack->end(); ++value)
    *value = map_tensors(*value, [&](const Tensor& tensor) {
      auto known = originals.find(tensor.unsafeGetTensorImpl());
      return known == originals.end() ? on_device(tensor, device) : known->second;
    });
}
}  // namespace

extern "C" void install() {
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  for (const auto& full : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(full);
    if (!op || !full.name.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect)) continue;
    const std::string name = full.name.substr(strlen("aten::"));
    bool computes = op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) || name == "copy_" || CPU_ONLY.contains(name);
    if (computes && !PLAIN.contains(name))
      library.impl(c10::toString(full).c_str(), torch::CppFunction::makeFromBoxedFunction<kernel>());
  }
}
