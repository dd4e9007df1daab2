// What both forms of the convolution share: NHWC arrays, and how work is cut into tasks.
#pragma once

#include "product.h"
#include "threads.h"

constexpr Index kTasks = 32;  // wanted for each call; where images are too few, channels are shared out too

struct Images {
  float* data;
  Index count, height, width, channels;

  explicit Images(const Input& buffer) : data(buffer.typed_data()) {
    auto shape = buffer.dimensions();
    count = shape[0], height = shape[1], width = shape[2], channels = shape[3];
  }
  Index pixels() const { return height * width; }
  Index panels() const { return ceil_div(channels, kWidth); }
  Index at(Index image, Index y = 0, Index x = 0) const {
    return ((image * height + y) * width + x) * channels;
  }
};

// The part of `count` things that falls to one of `parts`.
struct Share {
  Index begin, end;
  Share(Index count, Index part, Index parts)
      : begin(count * part / parts), end(count * (part + 1) / parts) {}
};

// A kernel's gradient is summed over slices of the batch, which are then added in order.
inline Index count_slices(Index pieces, Index sums_per_slice) {
  constexpr Index kMostSums = 1 << 19;
  return std::min({pieces, kTasks, ceil_div(kMostSums, sums_per_slice)});
}

// Calls work(slice, the slice's pieces, a share of the panels) for every piece of the batch and every panel.
template <class Work>
ffi::Error share_out(ffi::ThreadPool& pool, Index slices, Index pieces, Index panels, Work work) {
  constexpr Index kFewestPanels = 4;  // each group of panels prepares the same input again
  Index groups = std::min(ceil_div(panels, kFewestPanels), ceil_div(kTasks, slices));
  return run_tasks(pool, slices * groups, [&](Index task) {
    work(task / groups, Share(pieces, task / groups, slices), Share(panels, task % groups, groups));
  });
}

// Memory that a thread keeps between calls. Each `Use` has its own.
template <class Use>
Panel* scratch(Index panels) {
  thread_local Panels memory;
  if (Index(memory.size()) < panels) memory.resize(panels);
  return memory.data();
}
