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

// A square kernel. The zeros below and to the right of the image follow from the size of the output.
struct Window {
  Index size, stride, top, left;
};

// The part of `count` things that falls to one of `parts`.
struct Share {
  Index begin, end;
  Share(Index count, Index part, Index parts)
      : begin(count * part / parts), end(count * (part + 1) / parts) {}
};

// A kernel's gradient, summed apart over each slice of the batch so that threads share nothing.
class SlicedSums {
 public:
  const Index slices;

  // `rows` sums for each of `channels`, over a batch that comes in `pieces`.
  SlicedSums(Index pieces, Index rows, Index channels)
      : slices(std::min({pieces, kTasks, ceil_div(kMostSums, rows * channels)})),
        rows_(rows),
        panels_(ceil_div(channels, kWidth)),
        sums_(slices * panels_) {}

  Panel* of(Index slice, Index panel) {
    Panels& sums = sums_[slice * panels_ + panel];
    sums.resize(rows_);  // zeroed by the thread that will use it
    return sums.data();
  }

  // Adds the slices in order, into the first. Call it once for each panel.
  const Panel* total(Index panel) {
    Panel* total = of(0, panel);
    for (Index slice = 1; slice < slices; ++slice) {
      const Panel* part = of(slice, panel);
      for (Index row = 0; row < rows_; ++row) total[row] += part[row];
    }
    return total;
  }

 private:
  static constexpr Index kMostSums = 1 << 19;
  Index rows_, panels_;
  std::vector<Panels> sums_;
};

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
