// Convolution and max pooling of contiguous float32 tensors, on one thread. These see addresses and sizes, never torch,
// and trust them: src/rondel/cpu/native.py checks the arguments, and _layers.pyi describes them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace rondel::layers {

using Address = uintptr_t;
using Pair = std::array<long, 2>;    // vertical, horizontal
using Shape = std::array<long, 4>;   // samples, channels, height, width
using Window = std::array<Pair, 3>;  // size, stride, padding
template <size_t kCount>
using Tensors = std::array<Address, kCount>;

void convolve(Tensors<4> tensors, Shape before, Shape after, Window window, int lanes);
void convolve_backward(Tensors<5> tensors, Shape before, Shape after, Window window, int lanes);
void pool(Tensors<3> tensors, Shape before, Shape after, Window window, int lanes);

}  // namespace rondel::layers
