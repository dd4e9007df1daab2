// 3x3 kernels at stride 1 by Winograd's method (Lavin and Gray, arXiv 1509.09308).
//
// With d a patch and g the kernel, a tile of the output is A^T [(G g G^T) * (B^T d B)] A. A 2x2 tile takes
// 16 products and not 36, and a 4x4 tile takes 36 and not 144. Channels must fill whole panels.
#pragma once

#include <array>

#include "images.h"

namespace winograd {

template <size_t N>
using Line = std::array<Panel, N>;

// For each size of tile: the three matrices and two transposes, each applied to a line of values.
struct Small {
  static constexpr int kTile = 2, kPatch = 4, kPoints = 16;

  static INLINE Line<4> b_transposed(const Line<4>& d) {
    return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
  }
  static INLINE Line<2> a_transposed(const Line<4>& m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }
  static INLINE Line<4> a(const Line<2>& y) { return {y[0], y[0] + y[1], y[0] - y[1], y[1] * -1.0f}; }
  static INLINE Line<4> g(const Line<3>& w) {
    return {w[0], (w[0] + w[2] + w[1]) * 0.5f, (w[0] + w[2] - w[1]) * 0.5f, w[2]};
  }
  static INLINE Line<3> g_transposed(const Line<4>& u) {
    return {u[0] + (u[1] + u[2]) * 0.5f, (u[1] - u[2]) * 0.5f, u[3] + (u[1] + u[2]) * 0.5f};
  }
};

// It interpolates at 0, p, -p, q, -q and infinity. The paper's p = 1 and q = 2 would round worse.
struct Large {
  static constexpr int kTile = 4, kPatch = 6, kPoints = 36;
  static constexpr float p = 0.625f, q = 1.5f, pp = p * p, qq = q * q;
  static constexpr float at_0 = 1 / (pp * qq), at_p = 0.5f / (pp * (pp - qq)), at_q = 0.5f / (qq * (qq - pp));

  static INLINE Line<6> b_transposed(const Line<6>& d) {
    Panel p_even = d[4] - d[2] * qq, p_odd = d[3] - d[1] * qq;
    Panel q_even = d[4] - d[2] * pp, q_odd = d[3] - d[1] * pp;
    return {p_even - (d[2] - d[0] * qq) * pp, p_even + p_odd * p, p_even - p_odd * p,
            q_even + q_odd * q, q_even - q_odd * q, d[5] - d[3] * qq - p_odd * pp};
  }
  static INLINE Line<4> a_transposed(const Line<6>& m) {
    Panel p_sum = m[1] + m[2], p_gap = m[1] - m[2], q_sum = m[3] + m[4], q_gap = m[3] - m[4];
    return {m[0] + p_sum + q_sum, p_gap * p + q_gap * q, p_sum * pp + q_sum * qq,
            m[5] + p_gap * (pp * p) + q_gap * (qq * q)};
  }
  static INLINE Line<6> a(const Line<4>& y) {
    Panel p_even = y[0] + y[2] * pp, p_odd = y[1] + y[3] * pp;
    Panel q_even = y[0] + y[2] * qq, q_odd = y[1] + y[3] * qq;
    return {y[0], p_even + p_odd * p, p_even - p_odd * p, q_even + q_odd * q, q_even - q_odd * q, y[3]};
  }
  static INLINE Line<6> g(const Line<3>& w) {
    Panel p_even = (w[0] + w[2] * pp) * at_p, p_odd = w[1] * (p * at_p);
    Panel q_even = (w[0] + w[2] * qq) * at_q, q_odd = w[1] * (q * at_q);
    return {w[0] * at_0, p_even + p_odd, p_even - p_odd, q_even + q_odd, q_even - q_odd, w[2]};
  }
  static INLINE Line<3> g_transposed(const Line<6>& u) {
    Panel p_sum = (u[1] + u[2]) * at_p, q_sum = (u[3] + u[4]) * at_q;
    return {u[0] * at_0 + p_sum + q_sum, (u[1] - u[2]) * (p * at_p) + (u[3] - u[4]) * (q * at_q),
            u[5] + p_sum * pp + q_sum * qq};
  }
};

// Applies a matrix down the columns of a square, and then along its rows.
template <size_t In, size_t Out, Line<Out> (*Apply)(const Line<In>&), class Read, class Write>
INLINE void transform(Read read, Write write) {
  Panel half[Out][In];
  for (size_t j = 0; j < In; ++j) {
    Line<In> line;
    UNROLLED
    for (size_t i = 0; i < In; ++i) line[i] = read(i, j);
    Line<Out> column = Apply(line);
    UNROLLED
    for (size_t i = 0; i < Out; ++i) half[i][j] = column[i];
  }
  for (size_t i = 0; i < Out; ++i) {
    Line<In> line;
    UNROLLED
    for (size_t j = 0; j < In; ++j) line[j] = half[i][j];
    Line<Out> row = Apply(line);
    UNROLLED
    for (size_t j = 0; j < Out; ++j) write(i, j, row[j]);
  }
}

// The tiles of each image.
struct Tiling {
  Index rows, columns;

  Tiling(const Images& y, Index tile) : rows(ceil_div(y.height, tile)), columns(ceil_div(y.width, tile)) {}
  Index per_image() const { return rows * columns; }
};

// The square of pixels that each tile has in some images. They lie `step` apart, from (-top, -left).
template <int Size>
struct Squares {
  Images images;
  Tiling tiling;
  Index step = Size, top = 0, left = 0;

  // Calls work(tile, pixels) for a run of tiles. Where a square leaves the image, its pixel is `outside`.
  template <class Work>
  INLINE void for_each(Index first, Index count, float* outside, Work work) const {
    const Images x = images;
    const Index rows = tiling.rows, columns = tiling.columns;
    Index image = first / columns / rows, row = first / columns % rows, column = first % columns;
    for (Index tile = 0; tile < count; ++tile) {
      Index y0 = step * row - top, x0 = step * column - left;
      float* pixels[Size][Size];
      for (Index i = 0; i < Size; ++i) {
        Index start = x.at(image, y0 + i, x0);
        size_t width = size_t(y0 + i) < size_t(x.height) ? x.width : 0;
        UNROLLED
        for (Index j = 0; j < Size; ++j)
          pixels[i][j] = size_t(x0 + j) < width ? x.data + (start + j * x.channels) : outside;
      }
      work(tile, pixels);
      if (++column == columns) column = 0, ++row;
      if (row == rows) row = 0, ++image;
    }
  }

  // Fetches a part of the next run's pixels, so that memory is read while the products are summed.
  INLINE void prefetch(Index next, Index count, Index part, Index parts) const {
    Index per_image = tiling.per_image(), per_tile = images.at(1) / per_image;
    Index start = next * per_tile + (per_image > count ? images.at(0, step) : 0);
    Index length = ceil_div(count * per_tile, parts);
    Index end = std::min(start + (part + 1) * length, images.at(images.count));
    for (Index at = start + part * length; at < end; at += kWidth) __builtin_prefetch(images.data + at, 0, 2);
  }
};

struct InputSide;   // names the scratch memory for the transformed patches
struct OutputSide;  // and that for the transformed outputs of the panels in hand

// B^T d B for a run of tiles, laid out as [tile, point, channel].
template <class Form>
struct Patches {
  Squares<Form::kPatch> squares;
  Index panels = squares.images.panels();
  Index pitch = Form::kPoints * panels + 1;  // the spare panel keeps tiles out of each other's cache sets
  Offsets channels = strided(squares.images.channels, 1), tiles;
  Floats zeros = Floats(squares.images.channels);

  Patches(Images x, Tiling tiling, Index top, Index left, Index most_tiles)
      : squares{x, tiling, Form::kTile, top, left}, tiles(strided(most_tiles, pitch * kWidth)) {}

  __attribute__((noinline)) const float* compute(Index first, Index count) {
    const Index panels = this->panels, pitch = this->pitch;
    Panel* result = scratch<InputSide>(count * pitch);
    squares.for_each(first, count, zeros.data(), [&](Index tile, auto& pixels) ALWAYS {
      for (Index p = 0; p < panels; ++p) {
        Panel* target = result + tile * pitch + p;
        transform<Form::kPatch, Form::kPatch, Form::b_transposed>(
            [&](int i, int j) ALWAYS { return Panel::load(pixels[i][j] + p * kWidth); },
            [&](int i, int j, Panel v) ALWAYS { target[(Form::kPatch * i + j) * panels] = v; });
      }
    });
    return floats(result);
  }
};

// Where weight (row, column, input channel, output channel) lies. The input gradient reads them flipped.
struct Weights {
  const float* data;
  Index tap, input, output;
};

// Keeps the largest of four pixels, or a NaN among them, and notes which it was.
INLINE void pool_pixels(const Line<4>& pixels, float* largest, float* winner) {
  Panel best = pixels[0], place = Panel::all(0);
  UNROLLED
  for (int n = 1; n < 4; ++n) {
    UNROLLED
    for (int i = 0; i < kVectors; ++i) {
      Vector next = pixels[n].parts[i];
      auto wins = (next > best.parts[i]) | (next != next);
      best.parts[i] = wins ? next : best.parts[i];
      place.parts[i] = wins ? float(n) - Vector{} : place.parts[i];
    }
  }
  best.store(largest), place.store(winner);
}

// With `winners`, a 2x2 max pool follows, and y holds its result.
template <class Form>
ffi::Error convolve(ffi::ThreadPool& pool, Images x, Images y, Weights weights, Index top, Index left,
                    float* winners = nullptr) {
  constexpr int kTile = Form::kTile, kPatch = Form::kPatch, kPoints = Form::kPoints;
  const Index run = x.channels > 64 ? 48 : 24;  // few stay in the cache, and many repay reading wide weights
  const Index weights_pitch = kPoints * x.channels;
  std::unique_ptr<Panel[]> packed(new (std::nothrow) Panel[y.panels() * weights_pitch]);
  if (!packed) return out_of_memory();
  RETURN_IF_FAILED(run_tasks(pool, y.panels(), [&](Index panel) {
    for (Index c = 0; c < x.channels; ++c) {
      const float* first = weights.data + c * weights.input + panel * kWidth * weights.output;
      Panel taps[9], *target = &packed[panel * weights_pitch + c];
      for (int i = 0; i < 9; ++i) taps[i] = Panel::gather(first + i * weights.tap, weights.output, kWidth);
      transform<3, kPatch, Form::g>([&](int i, int j) { return taps[3 * i + j]; },
                                    [&](int i, int j, Panel v) { target[(kPatch * i + j) * x.channels] = v; });
    }
  }));
  const Tiling tiling(y, winners ? kTile / 2 : kTile);
  const Squares<kTile> outputs{y, tiling};
  const Squares<kTile / 2> pooled{y, tiling};
  Patches<Form> patches(x, tiling, top, left, run);
  const Index tiles = y.count * tiling.per_image(), runs = ceil_div(tiles, run);
  const Index panel_pitch = run * (kPoints + 1);
  Offsets product_rows = strided(run, (kPoints + 1) * kWidth);

  auto write_tiles = [&](const Panel* products, Index first, Index count, Index channel, float* discarded) {
    auto untransform = [&](Index tile, auto write) ALWAYS {
      const Panel* source = products + tile * (kPoints + 1);
      transform<kPatch, kTile, Form::a_transposed>([&](int i, int j) ALWAYS { return source[kPatch * i + j]; },
                                                   write);
    };
    if (!winners) {
      return outputs.for_each(first, count, discarded, [&](Index tile, auto& pixels) ALWAYS {
        untransform(tile, [&](int i, int j, Panel v) ALWAYS { v.store(pixels[i][j] + channel); });
      });
    }
    pooled.for_each(first, count, nullptr, [&](Index tile, auto& pixels) ALWAYS {
      Line<4> windows[kTile / 2][kTile / 2];
      untransform(tile, [&](int i, int j, Panel v) ALWAYS { windows[i / 2][j / 2][i % 2 * 2 + j % 2] = v; });
      for (int i = 0; i < kTile / 2; ++i)
        for (int j = 0; j < kTile / 2; ++j)
          if (float* pixel = pixels[i][j])
            pool_pixels(windows[i][j], pixel + channel, winners + (pixel - y.data) + channel);
    });
  };
  auto convolve_runs = [&](Index, Share my_runs, Share my_panels) {
    Panel* products = scratch<OutputSide>(kTilePanels * panel_pitch);
    Floats discarded(y.channels);
    for (Index first = my_runs.begin * run; first < my_runs.end * run; first += run) {
      Index count = std::min(run, tiles - first);
      const float* points = patches.compute(first, count);
      for (Index panel = my_panels.begin; panel < my_panels.end; panel += kTilePanels) {
        Index together = std::min(kTilePanels, my_panels.end - panel);
        for (Index point = 0; point < kPoints; ++point) {
          if (panel == my_panels.begin) {
            patches.squares.prefetch(first + run, run, point, kPoints);
            outputs.prefetch(first, run, point, kPoints);
          }
          Matrix left{points + point * x.channels, patches.tiles.data(), patches.channels.data(), count,
                      x.channels};
          multiply_together(left, together, [&](Index n) {
            return Product{&packed[(panel + n) * weights_pitch + point * x.channels],
                           {floats(products + n * panel_pitch + point), product_rows.data()}};
          });
        }
        for (Index n = 0; n < together; ++n)
          write_tiles(products + n * panel_pitch, first, count, (panel + n) * kWidth, discarded.data());
      }
    }
  };
  return share_out(pool, std::min(runs, 4 * kTasks), runs, y.panels(), convolve_runs);
}

// G^T [the sum over tiles of (B^T d B) * (A dy A^T)] G
template <class Form>
ffi::Error sum_tiles(ffi::ThreadPool& pool, Images x, Images y, float* kernel, Window w) {
  constexpr int kTile = Form::kTile, kPatch = Form::kPatch, kPoints = Form::kPoints;
  constexpr Index kRun = 48, kPointPitch = kRun + 1, kPanelPitch = kPoints * kPointPitch;
  const Tiling tiling(y, kTile);
  const Squares<kTile> outputs{y, tiling};
  Patches<Form> patches(x, tiling, w.top, w.left, kRun);
  Index tiles = y.count * tiling.per_image(), runs = ceil_div(tiles, kRun), panels = y.panels();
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
          outputs.for_each(first, count, zeros.data(), [&](Index tile, auto& pixels) ALWAYS {
            Panel* target = grads + n * kPanelPitch + tile;
            transform<kTile, kPatch, Form::a>(
                [&](int i, int j) ALWAYS { return Panel::load(pixels[i][j] + (panel + n) * kWidth); },
                [&](int i, int j, Panel v) ALWAYS { target[(kPatch * i + j) * kPointPitch] = v; });
          });
        }
        for (Index point = 0; point < kPoints; ++point) {
          if (panel == my_panels.begin) {
            patches.squares.prefetch(first + kRun, kRun, point, kPoints);
            outputs.prefetch(first + kRun, kRun, point, kPoints);
          }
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
      transform<kPatch, 3, Form::g_transposed>(
          [&](int i, int j) { return total[(kPatch * i + j) * x.channels + c]; },
          [&](int i, int j, Panel v) {
            v.store(kernel + ((3 * i + j) * x.channels + c) * y.channels + panel * kWidth);
          });
  });
}

// With fewer tiles, transforming the weights costs more than it saves.
constexpr Index kFewestTiles = 48;

// Calls `work` with the form that takes fewer products for y. A pool makes each of its pixels stand for four.
template <class Work>
ffi::Error in_best_form(const Images& y, bool pooled, Work work) {
  Index small = Tiling(y, pooled ? 1 : 2).per_image(), large = Tiling(y, pooled ? 2 : 4).per_image();
  bool large_pays = large * Large::kPoints < small * Small::kPoints && y.count * large >= kFewestTiles;
  return large_pays ? work(Large()) : work(Small());
}

inline ffi::Error value(ffi::ThreadPool& pool, Images x, Images y, const float* kernel, Window w,
                        float* winners = nullptr) {
  Weights weights{kernel, x.channels * y.channels, y.channels, 1};
  return in_best_form(y, winners, [&](auto form) {
    return convolve<decltype(form)>(pool, x, y, weights, w.top, w.left, winners);
  });
}

inline ffi::Error input_gradient(ffi::ThreadPool& pool, Images x, Images y, const float* kernel, Window w) {
  Index tap = x.channels * y.channels;
  return in_best_form(x, false, [&](auto form) {
    return convolve<decltype(form)>(pool, y, x, {kernel + 8 * tap, -tap, 1, y.channels}, 2 - w.top, 2 - w.left);
  });
}

inline ffi::Error kernel_gradient(ffi::ThreadPool& pool, Images x, Images y, float* kernel, Window w) {
  return in_best_form(y, false, [&](auto form) { return sum_tiles<decltype(form)>(pool, x, y, kernel, w); });
}

}  // namespace winograd
