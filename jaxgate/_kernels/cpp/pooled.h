// A 3x3 convolution, and the 2x2 max pool that follows it. Channels must fill whole panels. `border` zeros
// lie above and to the left, and the rest of the padding follows from the size of the output.
//
// A pool's window lies within one of Winograd's tiles, so the full map is never written. `winners` says which of a
// window's pixels was kept: 0 to 3, row by row.
#pragma once

#include "direct.h"
#include "winograd.h"

inline ffi::Error pooled_conv(ffi::ThreadPool pool, Input input, Input kernel, Output output,
                              Output winners, int64_t border) {
  return winograd::value(pool, Images(input), Images(*output), kernel.typed_data(), {3, 1, border, border},
                         winners->typed_data());
}

// The gradient of the pool alone: each value goes to its winner, and the other three pixels get 0.
inline ffi::Error unpool(ffi::ThreadPool pool, Input pooled_grad, Input winners, Output full_grad) {
  Images y(pooled_grad), full(*full_grad);
  return run_tasks(pool, y.count, [&](Index image) {
    for (Index row = 0; row < full.height; ++row) {
      for (Index column = 0; column < full.width; ++column) {
        Index from = y.at(image, row / 2, column / 2), to = full.at(image, row, column);
        float place = row % 2 * 2 + column % 2;
        for (Index c = 0; c < y.channels; c += kWidth) {
          Panel grad = Panel::load(y.data + from + c), winner = Panel::load(winners.typed_data() + from + c);
          auto kept = [&](int i) { return winner.parts[i] == place ? grad.parts[i] : Vector{}; };
          Panel::from(kept).store(full.data + to + c);
        }
      }
    }
  });
}

// sum += grad * window over a run of tiles, for `Count` adjacent panels of one feature's windows.
template <int Count>
INLINE void add_windows(const float* pixels, const int32_t* windows, const float* grads, Index tiles,
                        Index features, Panel* sum) {
  Panel total[Count];
  UNROLLED
  for (int i = 0; i < Count; ++i) total[i] = sum[i];
  for (Index at = 0; at < tiles * features; at += features) {
    const float* window = pixels + windows[at];
    UNROLLED
    for (int i = 0; i < Count; ++i) total[i] += Panel::load(window + i * kWidth) * grads[at];
  }
  UNROLLED
  for (int i = 0; i < Count; ++i) sum[i] = total[i];
}

// The result is [features, 3, 3, channels]. Only the winners have a gradient, so a window takes 9 products.
// Winograd's form would take at least as many, and its transforms too.
inline ffi::Error pooled_conv_kernel_gradient(ffi::ThreadPool pool, Input input, Input pooled_grad,
                                              Input winners, Output kernel_grad, int64_t border) {
  Images x(input), y(pooled_grad);
  Images full = y;
  full.height *= 2, full.width *= 2;
  const direct::Padded padded = direct::padded_input(x, full, {3, 1, border, border});
  const Index skipped = padded.border - border;
  const Index chunk = direct::images_per_chunk(x), chunks = ceil_div(x.count, chunk);
  const Index features = y.channels, row_panels = 3 * x.panels();  // a window's row is contiguous
  const Index longest_run = std::max<Index>(16, 1536 / x.channels);  // its pixels stay in the first cache
  const Index down = padded.at(0, 1), places[4] = {0, x.channels, down, down + x.channels};
  Offsets corners = direct::grid(chunk, y.height, y.width, [&](Index n, Index i, Index j) {
    return padded.at(n, skipped + 2 * i, skipped + 2 * j);
  });
  SlicedSums sums(chunks, features * 3 * row_panels, kWidth);
  RETURN_IF_FAILED(run_tasks(pool, sums.slices, [&](Index slice) {
    std::vector<int32_t> windows(longest_run * features);
    Share mine(chunks, slice, sums.slices);
    for (Index first = mine.begin * chunk; first < mine.end * chunk; first += chunk) {
      Index count = std::min(chunk, x.count - first), runs = ceil_div(count * y.pixels(), longest_run);
      const float* pixels = padded.copy(first, count);
      for (Index index = 0; index < runs; ++index) {
        Share run(count * y.pixels(), index, runs);
        Index tiles = run.end - run.begin, start = y.at(first) + run.begin * features;
        const float* winner = winners.typed_data() + start;
        for (Index tile = 0; tile < tiles; ++tile)
          for (Index at = tile * features; at < (tile + 1) * features; ++at)
            windows[at] = corners[run.begin + tile] + places[int(winner[at])];
        Panel* sum = sums.of(slice, 0);
        for (Index panel = 0, step; panel < row_panels; panel += step) {
          step = LANES > 4 && panel + 6 <= row_panels ? 6 : 3;
          for (Index row = 0; row < 3; ++row) {
            for (Index f = 0; f < features; ++f) {
              const float *part = pixels + row * down + panel * kWidth, *grads = y.data + start + f;
              Panel* target = sum + (3 * f + row) * row_panels + panel;
              if (step == 6) add_windows<6>(part, &windows[f], grads, tiles, features, target);
              else add_windows<3>(part, &windows[f], grads, tiles, features, target);
            }
          }
        }
      }
    }
  }));
  const Panel* total = sums.total(0);
  for (Index i = 0; i < features * 3 * row_panels; ++i) total[i].store(kernel_grad->typed_data() + i * kWidth);
  return ffi::Error::Success();
}
