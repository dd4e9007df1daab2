// The one matrix product behind every convolution and attention kernel.
#pragma once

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

// Twelve vectors of sums, with their operands, fill sixteen registers.
constexpr int kTileRows = 12 / kVectors;

// target = left times right, where right has a panel for each of left's columns.
template <int Rows = kTileRows>
__attribute__((noinline)) void multiply(Matrix left, const Panel* right, Target target, Index first = 0) {
  for (; first + Rows <= left.row_count; first += Rows) {
    const float* rows[Rows];
    Panel sums[Rows];
    UNROLLED
    for (int m = 0; m < Rows; ++m) {
      rows[m] = left.data + left.rows[first + m];
      sums[m] = Panel::all(0);
    }
#pragma GCC unroll 2
    for (Index k = 0; k < left.column_count; ++k) {
      UNROLLED
      for (int m = 0; m < Rows; ++m) sums[m] += right[k] * rows[m][left.columns[k]];
    }
    auto write = [&](Index width, bool accumulate) ALWAYS {
      UNROLLED
      for (int m = 0; m < Rows; ++m) {
        float* row = target.data + target.rows[first + m];
        (accumulate ? sums[m] + Panel::load(row, width) : sums[m]).store(row, width);
      }
    };
    // The usual cases get code with no branches.
    if (target.width < kWidth) write(target.width, target.accumulate);
    else if (target.accumulate) write(kWidth, true);
    else write(kWidth, false);
  }
  if constexpr (Rows > 1) {
    if (first < left.row_count) multiply<Rows * 2 / 3>(left, right, target, first);
  }
}
