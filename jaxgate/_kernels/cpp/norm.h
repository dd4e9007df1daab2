// The sums that batch norm and its gradient need, for each example and channel of [examples, pixels,
// channels].
#pragma once

#include "threads.h"

// Short runs are summed first, so that rounding grows slowly with the size of the image.
template <class Terms>
INLINE void sum_pixels(Index pixels, Panel& first, Panel& second, Terms add_terms) {
  constexpr Index kRun = 64;
  first = second = Panel::all(0);
  for (Index start = 0; start < pixels; start += kRun) {
    Panel first_run = Panel::all(0), second_run = Panel::all(0);
    for (Index i = start; i < std::min(start + kRun, pixels); ++i) add_terms(i, first_run, second_run);
    first += first_run, second += second_run;
  }
}

// Calls `work` with where a panel of channels starts in x and in the results, and with its width.
template <class Work>
ffi::Error for_each_panel(ffi::ThreadPool& pool, const Input& x, Work work) {
  Index pixels = x.dimensions()[1], channels = x.dimensions()[2];
  return run_tasks(pool, x.dimensions()[0], [&](Index example) {
    for (Index c = 0; c < channels; c += kWidth)
      work(example * pixels * channels + c, example * channels + c, channels - c);
  });
}

// The example's rounded mean, and the sums of x - mean and of its square. The second pass reads the cache.
inline ffi::Error moments(ffi::ThreadPool pool, Input x, Output means, Output firsts, Output seconds) {
  Index pixels = x.dimensions()[1], channels = x.dimensions()[2];
  return for_each_panel(pool, x, [&](Index start, Index result, Index width) {
    const float* values = x.typed_data() + start;
    Panel first, second;
    sum_pixels(pixels, first, second,
               [&](Index i, Panel& sum, Panel&) { sum += Panel::load(values + i * channels, width); });
    Panel mean = first / float(pixels);
    sum_pixels(pixels, first, second, [&](Index i, Panel& sum, Panel& squares) {
      Panel centred = Panel::load(values + i * channels, width) - mean;
      sum += centred, squares += centred * centred;
    });
    mean.store(means->typed_data() + result, width);
    first.store(firsts->typed_data() + result, width);
    second.store(seconds->typed_data() + result, width);
  });
}

// The gradients of (x - shift) * multiplier + bias for its multiplier and bias.
inline ffi::Error affine_gradients(ffi::ThreadPool pool, Input x, Input shifts, Input grad,
                                   Output multiplier_grad, Output bias_grad) {
  Index pixels = x.dimensions()[1], channels = x.dimensions()[2];
  return for_each_panel(pool, x, [&](Index start, Index result, Index width) {
    const float *values = x.typed_data() + start, *grads = grad.typed_data() + start;
    Panel shift = Panel::load(shifts.typed_data() + result, width), plain, weighted;
    sum_pixels(pixels, plain, weighted, [&](Index i, Panel& sum, Panel& products) {
      Panel term = Panel::load(grads + i * channels, width);
      sum += term, products += term * (Panel::load(values + i * channels, width) - shift);
    });
    weighted.store(multiplier_grad->typed_data() + result, width);
    plain.store(bias_grad->typed_data() + result, width);
  });
}
