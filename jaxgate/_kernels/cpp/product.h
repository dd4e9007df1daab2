// The one matrix product behind every convolution and attention kernel.
#pragma once

#include <array>

#include "simd.h"

using Offsets = std::vector<Index>;

inline Offsets strided(Index count, Index stride) {
  Offsets offsets(count);
  for (Index i = 0; i < count; ++i) offsets[i] = i * stride;
  return offsets;
}

// Entry (m, k) is data[rows[m] + columns[k]]. So an image's windows, or a transpose, need no copy.
struct Matrix {
  const float* data;
  const Index *rows, *columns;
  Index row_count, column_count;
};

// Row m starts at data[rows[m]], and takes the first `width` lanes of a panel.
struct Target {
  float* data;
  const Index* rows;
  Index width = kWidth;
  bool accumulate = false;
};

// target = left times right, where right has a panel for each of left's columns.
struct Product {
  const Panel* right;
  Target target;
};

// A tile is the sums that stay in registers. Twelve vectors of sums, with their operands, fill sixteen
// registers. AVX-512 has thirty-two, and is limited by its loads, so there each entry of left serves two
// products. The shape of a tile changes no result.
constexpr int kTileRows = LANES == 16 ? 8 : 12 / kVectors;
constexpr Index kTilePanels = LANES == 16 ? 2 : 1;

template <size_t Count, int Rows = kTileRows>
__attribute__((noinline)) void multiply_tiles(const Matrix& left, const std::array<Product, Count>& products,
                                              Index first = 0) {
  for (; first + Rows <= left.row_count; first += Rows) {
    const float* rows[Rows];
    Panel sums[Count][Rows];
    UNROLLED
    for (int m = 0; m < Rows; ++m) {
      rows[m] = left.data + left.rows[first + m];
      UNROLLED
      for (size_t n = 0; n < Count; ++n) sums[n][m] = Panel::all(0);
    }
#pragma GCC unroll 2
    for (Index k = 0; k < left.column_count; ++k) {
      UNROLLED
      for (int m = 0; m < Rows; ++m) {
        UNROLLED
        for (size_t n = 0; n < Count; ++n) sums[n][m] += products[n].right[k] * rows[m][left.columns[k]];
      }
    }
    UNROLLED
    for (size_t n = 0; n < Count; ++n) {
      const Target target = products[n].target;
      auto write = [&](Index width, bool accumulate) ALWAYS {
        UNROLLED
        for (int m = 0; m < Rows; ++m) {
          float* row = target.data + target.rows[first + m];
          (accumulate ? sums[n][m] + Panel::load(row, width) : sums[n][m]).store(row, width);
        }
      };
      // The usual cases get code with no branches.
      if (target.width < kWidth) write(target.width, target.accumulate);
      else if (target.accumulate) write(kWidth, true);
      else write(kWidth, false);
    }
  }
  if constexpr (Rows > 1) {
    if (first < left.row_count) multiply_tiles<Count, Rows * 2 / 3>(left, products, first);
  }
}

inline void multiply(const Matrix& left, const Panel* right, Target target) {
  multiply_tiles<1>(left, {Product{right, target}});
}

// Works out product_of(n) for each n below `count`, which is at most kTilePanels. They share `left`.
template <class ProductOf>
INLINE void multiply_together(const Matrix& left, Index count, ProductOf product_of) {
  if constexpr (kTilePanels == 2) {
    if (count == 2) return multiply_tiles<2>(left, {product_of(0), product_of(1)});
  }
  multiply_tiles<1>(left, {product_of(0)});
}
