// Any square kernel and stride, as a product of the image's windows and the weights.
#pragma once

#include "images.h"

namespace direct {

constexpr Index kPixelsPerChunk = 256;

inline Index images_per_chunk(const Images& images) {
  return std::max<Index>(1, kPixelsPerChunk / images.pixels());
}

// A few images at a time, copied into the cache with a border of zeros.
struct Padded {
  Images source;
  Index border;

  Index at(Index image, Index y = 0, Index x = 0) const {
    return ((image * (source.height + 2 * border) + y) * (source.width + 2 * border) + x) * source.channels;
  }

  const float* copy(Index first, Index count) const {
    if (!border) return source.data + source.at(first);
    float *data = floats(scratch<Padded>(ceil_div(at(count), kWidth))), *written = data;
    for (Index image = 0; image < count; ++image) {
      for (Index y = 0; y < source.height; ++y) {
        float* row = data + at(image, y + border, border);
        std::fill(written, row, 0.0f);
        written = std::copy_n(source.data + source.at(first + image, y), source.width * source.channels, row);
      }
    }
    std::fill(written, data + at(count), 0.0f);
    return data;
  }
};

// The input, with a border wide enough for every window.
inline Padded padded_input(const Images& x, const Images& y, Window w) {
  Index bottom = (y.height - 1) * w.stride + w.size - w.top - x.height;
  Index right = (y.width - 1) * w.stride + w.size - w.left - x.width;
  return {x, std::max({w.top, w.left, bottom, right})};
}

template <class Offset>
Offsets grid(Index outer, Index middle, Index inner, Offset offset) {
  Offsets offsets;
  offsets.reserve(outer * middle * inner);
  for (Index a = 0; a < outer; ++a)
    for (Index b = 0; b < middle; ++b)
      for (Index c = 0; c < inner; ++c) offsets.push_back(offset(a, b, c));
  return offsets;
}

// Output pixels of a chunk that all use the same taps of the kernel.
struct Pass {
  Offsets windows, taps, outputs;
  Offsets weights;  // where each tap's weight for output channel 0 lies in the kernel
};

inline ffi::Error run_passes(ffi::ThreadPool& pool, const Padded& input, const Images& output, Index chunk,
                             const std::vector<Pass>& passes, const float* kernel, Index channel_stride) {
  Index panels = output.panels(), chunks = ceil_div(output.count, chunk);
  std::vector<Panels> packed(passes.size() * panels);
  RETURN_IF_FAILED(run_tasks(pool, packed.size(), [&](Index task) {
    Index channel = task % panels * kWidth;
    packed[task].reserve(passes[task / panels].weights.size());
    for (Index weight : passes[task / panels].weights) {
      const float* first = kernel + weight + channel * channel_stride;
      packed[task].push_back(Panel::gather(first, channel_stride, output.channels - channel));
    }
  }));
  return share_out(pool, chunks, chunks, packed.size(), [&](Index index, Share, Share mine) {
    Index first = index * chunk, count = std::min(chunk, output.count - first);
    const float* padded = input.copy(first, count);
    for (Index i = mine.begin; i < mine.end;) {
      const Pass& pass = passes[i / panels];
      Index panel = i % panels, pixels = pass.windows.size() / chunk * count;
      Index together = std::min({kTilePanels, mine.end - i, panels - panel});  // all of one pass
      Matrix left{padded, pass.windows.data(), pass.taps.data(), pixels, Index(pass.taps.size())};
      multiply_together(left, together, [&](Index n) {
        Index channel = (panel + n) * kWidth;
        return Product{
            packed[i + n].data(),
            {output.data + output.at(first) + channel, pass.outputs.data(), output.channels - channel}};
      });
      i += together;
    }
  });
}

inline Pass forward_pass(const Padded& x, const Images& y, Index chunk, Window w) {
  Pass pass;
  pass.windows = grid(chunk, y.height, y.width, [&](Index n, Index i, Index j) {
    return x.at(n, i * w.stride + x.border - w.top, j * w.stride + x.border - w.left);
  });
  pass.taps =
      grid(w.size, w.size, x.source.channels, [&](Index i, Index j, Index c) { return x.at(0, i, j) + c; });
  pass.outputs = strided(pass.windows.size(), y.channels);
  pass.weights = strided(pass.taps.size(), y.channels);
  return pass;
}

inline ffi::Error value(ffi::ThreadPool& pool, Images x, Images y, const float* kernel, Window w) {
  Padded input = padded_input(x, y, w);
  Index chunk = images_per_chunk(y);
  return run_passes(pool, input, y, chunk, {forward_pass(input, y, chunk, w)}, kernel, 1);
}

// Each position within a stride-by-stride cell is reached by its own taps.
inline ffi::Error input_gradient(ffi::ThreadPool& pool, Images x, Images y, const float* kernel, Window w) {
  const Index size = w.size, stride = w.stride, chunk = images_per_chunk(y);
  const Index border = std::max({(size - 1 - w.top) / stride, (size - 1 - w.left) / stride, Index(0),
                                 (x.height - 1 + w.top) / stride + 1 - y.height,
                                 (x.width - 1 + w.left) / stride + 1 - y.width});
  Padded input{y, border};
  std::vector<Pass> passes;
  for (Index top = 0; top < stride; ++top) {
    for (Index left = 0; left < stride; ++left) {
      Index rows = ceil_div(x.height - top, stride), columns = ceil_div(x.width - left, stride);
      Pass& pass = passes.emplace_back();
      pass.windows = grid(chunk, rows, columns,
                          [&](Index n, Index i, Index j) { return input.at(n, i + border, j + border); });
      pass.outputs = grid(chunk, rows, columns, [&](Index n, Index i, Index j) {
        return x.at(n, top + i * stride, left + j * stride);
      });
      for (Index i = (top + w.top) % stride; i < size; i += stride) {
        for (Index j = (left + w.left) % stride; j < size; j += stride) {
          for (Index c = 0; c < y.channels; ++c) {
            pass.taps.push_back(input.at(0, (top + w.top - i) / stride, (left + w.left - j) / stride) + c);
            pass.weights.push_back((i * size + j) * x.channels * y.channels + c);
          }
        }
      }
    }
  }
  return run_passes(pool, input, x, chunk, passes, kernel, y.channels);
}

inline ffi::Error kernel_gradient(ffi::ThreadPool& pool, Images x, Images y, float* kernel, Window w) {
  Padded input = padded_input(x, y, w);
  Index chunk = images_per_chunk(y), chunks = ceil_div(y.count, chunk), panels = y.panels();
  Pass pass = forward_pass(input, y, chunk, w);
  Index taps = pass.taps.size();
  Offsets panel_rows = strided(taps, kWidth);
  SlicedSums sums(chunks, taps, y.channels);
  auto add_chunk = [&](Index slice, Index first, Share my_panels) {
    Index count = std::min(chunk, y.count - first);
    const float* padded = input.copy(first, count);
    Panel grads[kTilePanels][kPixelsPerChunk];
    for (Index start = 0; start < count * y.pixels(); start += kPixelsPerChunk) {
      Index pixels = std::min(kPixelsPerChunk, count * y.pixels() - start);
      Matrix left{padded, pass.taps.data(), pass.windows.data() + start, taps, pixels};
      for (Index panel = my_panels.begin; panel < my_panels.end; panel += kTilePanels) {
        multiply_together(left, std::min(kTilePanels, my_panels.end - panel), [&](Index n) {
          Index channel = (panel + n) * kWidth;
          const float* grad = y.data + y.at(first) + start * y.channels + channel;
          for (Index i = 0; i < pixels; ++i)
            grads[n][i] = Panel::load(grad + i * y.channels, y.channels - channel);
          return Product{grads[n], {floats(sums.of(slice, panel + n)), panel_rows.data(), kWidth, true}};
        });
      }
    }
  };
  RETURN_IF_FAILED(
      share_out(pool, sums.slices, chunks, panels, [&](Index slice, Share mine, Share my_panels) {
        for (Index i = mine.begin; i < mine.end; ++i) add_chunk(slice, i * chunk, my_panels);
      }));
  return run_tasks(pool, panels, [&](Index panel) {
    const Panel* total = sums.total(panel);
    for (Index tap = 0; tap < taps; ++tap)
      total[tap].store(kernel + tap * y.channels + panel * kWidth, y.channels - panel * kWidth);
  });
}

}  // namespace direct
