// NHWC convolutions with a square HWIO kernel, and their two gradients.
#pragma once

#include "direct.h"
#include "winograd.h"

inline bool suits_winograd(const Images& x, const Images& y, Window w) {
  return w.size == 3 && w.stride == 1 && x.channels % kWidth == 0 && y.channels % kWidth == 0 &&
         std::min(y.height, y.width) >= 2 && y.count * winograd::Tiling(y, 2).per_image() >= winograd::kFewestTiles;
}

inline ffi::Error conv(ffi::ThreadPool pool, Input input, Input kernel, Output output, int64_t stride,
                       int64_t top, int64_t left) {
  Images x(input), y(*output);
  Window w{kernel.dimensions()[0], stride, top, left};
  return suits_winograd(x, y, w) ? winograd::value(pool, x, y, kernel.typed_data(), w)
                                 : direct::value(pool, x, y, kernel.typed_data(), w);
}

inline ffi::Error conv_input_gradient(ffi::ThreadPool pool, Input kernel, Input output_grad,
                                      Output input_grad, int64_t stride, int64_t top, int64_t left) {
  Images x(*input_grad), y(output_grad);
  Window w{kernel.dimensions()[0], stride, top, left};
  return suits_winograd(x, y, w) ? winograd::input_gradient(pool, x, y, kernel.typed_data(), w)
                                 : direct::input_gradient(pool, x, y, kernel.typed_data(), w);
}

inline ffi::Error conv_kernel_gradient(ffi::ThreadPool pool, Input input, Input output_grad,
                                       Output kernel_grad, int64_t stride, int64_t top, int64_t left) {
  Images x(input), y(output_grad);
  Window w{kernel_grad->dimensions()[0], stride, top, left};
  return suits_winograd(x, y, w) ? winograd::kernel_gradient(pool, x, y, kernel_grad->typed_data(), w)
                                 : direct::kernel_gradient(pool, x, y, kernel_grad->typed_data(), w);
}
