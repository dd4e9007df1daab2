// NHWC convolutions with a square HWIO kernel, padded by half its size, and their two gradients.
#pragma once

#include "direct.h"
#include "winograd.h"

// With few tiles, transforming the weights costs more than it saves.
inline bool suits_winograd(const Images& x, const Images& y, Index size, Index stride) {
  return size == 3 && stride == 1 && x.channels % kWidth == 0 && y.channels % kWidth == 0 &&
         std::min(x.height, x.width) >= 2 && winograd::count_tiles(x) >= 48;
}

inline ffi::Error conv(ffi::ThreadPool pool, Input input, Input kernel, Output output, int64_t stride) {
  Images x(input), y(*output);
  Index size = kernel.dimensions()[0];
  return suits_winograd(x, y, size, stride) ? winograd::value(pool, x, y, kernel.typed_data())
                                            : direct::value(pool, x, y, kernel.typed_data(), size, stride);
}

inline ffi::Error conv_input_gradient(ffi::ThreadPool pool, Input output_grad, Input kernel,
                                      Output input_grad, int64_t stride) {
  Images x(*input_grad), y(output_grad);
  Index size = kernel.dimensions()[0];
  return suits_winograd(x, y, size, stride)
             ? winograd::input_gradient(pool, x, y, kernel.typed_data())
             : direct::input_gradient(pool, x, y, kernel.typed_data(), size, stride);
}

inline ffi::Error conv_kernel_gradient(ffi::ThreadPool pool, Input input, Input output_grad,
                                       Output kernel_grad, int64_t stride) {
  Images x(input), y(output_grad);
  Index size = kernel_grad->dimensions()[0];
  return suits_winograd(x, y, size, stride)
             ? winograd::kernel_gradient(pool, x, y, kernel_grad->typed_data())
             : direct::kernel_gradient(pool, x, y, kernel_grad->typed_data(), size, stride);
}
