// 3x3 kernels at stride 1 by Winograd's F(2x2, 3x3): 16 products for a tile of four pixels, and not 36.
//
// With d a 4x4 patch and g the kernel, the tile is A^T [(G g G^T) * (B^T d B)] A (Lavin and Gray,
// arXiv 1509.09308). Larger tiles save more, and lose a digit. Channels must fill whole panels.
#pragma once

#include <array>

#include "images.h"

namespace winograd {

constexpr Index kPoints = 16;

template <size_t N>
using Line = std::array<Panel, N>;

// The three matrices and two transposes, each applied to a line of values.
INLINE Line<4> b_transposed(const Line<4>& d) { return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}; }
INLINE Line<2> a_transposed(const Line<4>& m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }
INLINE Line<4> a(const Line<2>& y) { return {y[0], y[0] + y[1], y[0] - y[1], y[1] * -1.0f}; }
INLINE Line<4> g(const Line<3>& w) {
  return {w[0], (w[0] + w[2] + w[1]) * 0.5f, (w[0] + w[2] - w[1]) * 0.5f, w[2]};
}
INLINE Line<3> g_transposed(const Line<4>& u) {
  return {u[0] + (u[1] + u[2]) * 0.5f, (u[1] - u[2]) * 0.5f, u[3] + (u[1] + u[2]) * 0.5f};
}

// Applies a matrix down the columns of a square, and then along its rows.
template <size_t In, size_t Out, Line<Out> (*Apply)(const Line<In>&), class Read, class Write>
INLINE void transform(Read read, Write write) {
  Line<Out> columns[In];
  Line<In> line;
  UNROLLED
  for (size_t j = 0; j < In; ++j) {
    UNROLLED
    for (size_t i = 0; i < In; ++i) line[i] = read(i, j);
    columns[j] = Apply(line);
  }
  UNROLLED
  for (size_t i = 0; i < Out; ++i) {
    UNROLLED
    for (size_t j = 0; j < In; ++j) line[j] = columns[j][i];
    Line<Out> row = Apply(line);
    UNROLLED
    for (size_t j = 0; j < Out; ++j) write(i, j, row[j]);
  }
}

inline Index count_tiles(const Images& images) {
  return images.count * ceil_div(images.height, 2) * ceil_div(images.width, 2);
}

// Calls work(tile, pixel) for a run of tiles. pixel(i, j) lies in a square of Size, or is `outside` the
// image.
template <int Size, class Work>
INLINE void for_each_tile(Images images, Index first, Index count, float* outside, Work work) {
  constexpr int kBorder = Size / 2 - 1;
  Index rows = ceil_div(images.height, 2), columns = ceil_div(images.width, 2);
  Index image = first / columns / rows, row = first / columns % rows, column = first % columns;
  Index across = images.channels, down = images.width * across;
  for (Index tile = 0; tile < count; ++tile) {
    Index top = 2 * row - kBorder, left = 2 * column - kBorder, corner = images.at(image, top, left);
    auto inside = [&](int i, int j) ALWAYS {
      return size_t(top + i) < size_t(images.height) && size_t(left + j) < size_t(images.width);
    };
    auto pixel = [&](int i, int j) ALWAYS { return images.data + (corner + i * down + j * across); };
    if (inside(0, 0) && inside(Size - 1, Size - 1)) work(tile, pixel);
    else work(tile, [&](int i, int j) ALWAYS { return inside(i, j) ? pixel(i, j) : outside; });
    if (++column == columns) column = 0, ++row;
    if (row == rows) row = 0, ++image;
  }
}

// Fetches a sixteenth of the next run's pixels, so that memory is read while the products are summed.
INLINE void prefetch(const Images& images, Index next, Index count, Index point) {
  Index start = (4 * next + 2 * images.width) * images.channels, length = count * images.channels / 4;
  Index end = std::min(start + (point + 1) * length, images.at(images.count));
  for (Index at = start + point * length; at < end; at += kWidth) __builtin_prefetch(images.data + at, 0, 2);
}

// B^T d B for a run of tiles, laid out as [tile, point, channel].
struct Patches {
  Images x;
  Index panels = x.panels();
  Index pitch = kPoints * panels + 1;  // the spare panel keeps tiles out of each other's cache sets
  Offsets channels = strided(x.channels, 1), tiles;
  Floats zeros = Floats(x.channels);

  Patches(Images x, Index most_tiles) : x(x), tiles(strided(most_tiles, pitch * kWidth)) {}

  const float* compute(Index first, Index count) {
    const Index panels = this->panels, pitch = this->pitch;
    Panel* result = scratch<Patches>(count * pitch);
    for_each_tile<4>(x, first, count, zeros.data(), [&](Index tile, auto pixel) ALWAYS {
      for (Index p = 0; p < panels; ++p) {
        Panel* target = result + tile * pitch + p;
        transform<4, 4, b_transposed>(
            [&](int i, int j) ALWAYS { return Panel::load(pixel(i, j) + p * kWidth); },
            [&](int i, int j, Panel v) ALWAYS { target[(4 * i + j) * panels] = v; });
      }
    });
    return floats(result);
  }
};

struct OutputSide;  // names the scratch memory for the transformed outputs of the panels in hand

// Where weight (row, column, input channel, output channel) lies. The input gradient reads them flipped.
struct Weights {
  const float* data;
  Index tap, input, output;
};

inline ffi::Error convolve(ffi::ThreadPool& pool, Images x, Images y, Weights weights) {
  const Index run =
      x.channels > 64 ? 96 : 24;  // tiles: few stay in the cache, and many repay reading wide weights
  std::vector<Panels> packed(y.panels());
  RETURN_IF_FAILED(run_tasks(pool, y.panels(), [&](Index panel) {
    packed[panel].resize(kPoints * x.channels);
    for (Index c = 0; c < x.channels; ++c) {
      const float* first = weights.data + c * weights.input + panel * kWidth * weights.output;
      Panel taps[9];
      for (int i = 0; i < 9; ++i) taps[i] = Panel::gather(first + i * weights.tap, weights.output, kWidth);
      transform<3, 4, g>([&](int i, int j) { return taps[3 * i + j]; },
                         [&](int i, int j, Panel v) { packed[panel][(4 * i + j) * x.channels + c] = v; });
    }
  }));
  Patches patches(x, run);
  Index tiles = count_tiles(y), runs = ceil_div(tiles, run);
  Offsets product_rows = strided(run, (kPoints + 1) * kWidth);
  const Index panel_pitch = run * (kPoints + 1);
  auto convolve_runs = [&](Index, Share my_runs, Share my_panels) {
    Panel* products = scratch<OutputSide>(kTilePanels * panel_pitch);
    Floats discarded(y.channels);
    for (Index first = my_runs.begin * run; first < my_runs.end * run; first += run) {
      Index count = std::min(run, tiles - first);
      const float* points = patches.compute(first, count);
      for (Index panel = my_panels.begin; panel < my_panels.end; panel += kTilePanels) {
        Index together = std::min(kTilePanels, my_panels.end - panel);
        for (Index point = 0; point < kPoints; ++point) {
          if (panel == my_panels.begin)
            prefetch(x, first + run, run, point), prefetch(y, first + run, run, point);
          Matrix left{points + point * x.channels, patches.tiles.data(), patches.channels.data(), count,
                      x.channels};
          multiply_together(left, together, [&](Index n) {
            return Product{packed[panel + n].data() + point * x.channels,
                           {floats(products + n * panel_pitch + point), product_rows.data()}};
          });
        }
        for (Index n = 0; n < together; ++n) {
          for_each_tile<2>(y, first, count, discarded.data(), [&](Index tile, auto pixel) ALWAYS {
            const Panel* source = products + n * panel_pitch + tile * (kPoints + 1);
            transform<4, 2, a_transposed>([&](int i, int j) ALWAYS { return source[4 * i + j]; },
                                          [&](int i, int j, Panel v)
                                              ALWAYS { v.store(pixel(i, j) + (panel + n) * kWidth); });
          });
        }
      }
    }
  };
  return share_out(pool, std::min(runs, 4 * kTasks), runs, y.panels(), convolve_runs);
}

inline ffi::Error value(ffi::ThreadPool& pool, Images x, Images y, const float* kernel) {
  return convolve(pool, x, y, {kernel, x.channels * y.channels, y.channels, 1});
}

inline ffi::Error input_gradient(ffi::ThreadPool& pool, Images x, Images y, const float* kernel) {
  Index tap = x.channels * y.channels;
  return convolve(pool, y, x, {kernel + 8 * tap, -tap, 1, y.channels});
}

// G^T [the sum over tiles of (B^T d B) * (A dy A^T)] G
inline ffi::Error kernel_gradient(ffi::ThreadPool& pool, Images x, Images y, float* kernel) {
  constexpr Index kRun = 48, kPointPitch = kRun + 1, kPanelPitch = kPoints * kPointPitch;
  Patches patches(x, kRun);
  Index tiles = count_tiles(y), runs = ceil_div(tiles, kRun), panels = y.panels();
  Offsets sum_rows = strided(x.channels, kWidth);
  Floats zeros(y.channels);
  SlicedSums sums(runs, kPoints * x.channels, y.channels);
  auto add_runs = [&](Index slice, Share my_runs, Share my_panels) {
    Panel* grads = scratch<OutputSide>(kTilePanels * kPanelPitch);
    for (Index first = my_runs.begin * kRun; first < my_runs.end * kRun; first += kRun) {
      Index count = std::min(kRun, tiles - first);
      const float* points = patches.compute(first, count);
      for (Index panel = my_panels.begin; panel < my_panels.end; panel += kTilePanels) {
        Index together = std::min(kTilePanels, my_panels.end - panel);
        Panel* sum[kTilePanels];
        for (Index n = 0; n < together; ++n) {
          sum[n] = sums.of(slice, panel + n);
          for_each_tile<2>(y, first, count, zeros.data(), [&](Index tile, auto pixel) ALWAYS {
            Panel* target = grads + n * kPanelPitch + tile;
            transform<2, 4, a>([&](int i, int j)
                                   ALWAYS { return Panel::load(pixel(i, j) + (panel + n) * kWidth); },
                               [&](int i, int j, Panel v) ALWAYS { target[(4 * i + j) * kPointPitch] = v; });
          });
        }
        for (Index point = 0; point < kPoints; ++point) {
          if (panel == my_panels.begin)
            prefetch(x, first + kRun, kRun, point), prefetch(y, first + kRun, kRun, point);
          Matrix left{points + point * x.channels, patches.channels.data(), patches.tiles.data(), x.channels,
                      count};
          multiply_together(left, together, [&](Index n) {
            return Product{grads + n * kPanelPitch + point * kPointPitch,
                           {floats(sum[n] + point * x.channels), sum_rows.data(), kWidth, true}};
          });
        }
      }
    }
  };
  RETURN_IF_FAILED(share_out(pool, sums.slices, runs, panels, add_runs));
  return run_tasks(pool, panels, [&](Index panel) {
    const Panel* total = sums.total(panel);
    for (Index c = 0; c < x.channels; ++c)
      transform<4, 3, g_transposed>(
          [&](int i, int j) { return total[(4 * i + j) * x.channels + c]; },
          [&](int i, int j, Panel v) {
            v.store(kernel + ((3 * i + j) * x.channels + c) * y.channels + panel * kWidth);
          });
  });
}

}  // namespace winograd
