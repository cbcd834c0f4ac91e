// Tensors in memory from tutti_alloc.
#pragma once

#include <ATen/ATen.h>

namespace torch_tutti
{

at::Tensor shared_empty(at::IntArrayRef shape, at::ScalarType type, at::Device device);
void empty_cache();

} // namespace torch_tutti
