// softmax(Q K^T) V over [heads, positions, size], sixteen queries at a time, and its gradients.
//
// Queries lie along a panel's lanes, so the softmax never sums across them. Scores are in base 2. The
// backward pass recomputes them in the same order, so that they never exceed the stored log of the total.
#pragma once

#include <cmath>

#include "product.h"
#include "threads.h"

constexpr float kLog2E = 1.44269504088896341f;

// Sixteen positions of a head, with a panel for each of its channels.
inline void read_block(const float* rows, Index size, Index count, float scale, Panel* block) {
  if (count < kWidth) std::fill_n(block, size, Panel::all(0));
  for (Index i = 0; i < count; ++i)
    for (Index d = 0; d < size; ++d) floats(block + d)[i] = rows[i * size + d] * scale;
}

inline void write_block(Panel* block, Index size, Index count, float* rows) {
  for (Index i = 0; i < count; ++i)
    for (Index d = 0; d < size; ++d) rows[i * size + d] = floats(block + d)[i];
}

struct Head {
  const float *key, *value;
  Index positions, size;
};

// A block of queries in the backward pass.
struct Queries {
  const float *rows, *grad_rows;
  Index count;
  const Panel *scaled, *grad;
  Panel log_total, expected;  // `expected` is grad . output, the weighted mean of grad . value
};

// Turns a block's scores into weights, and gives their largest and their total.
INLINE void exponentiate(Panels& scores, Panel& peak_out, Panel& total_out) {
  Panel peak = Panel::all(-INFINITY), total{};
  for (const Panel& score : scores) peak = max(peak, score);
  for (Panel& score : scores) {
    Panel weight = exp2(score - peak);
    total += weight, score = weight;
  }
  peak_out = peak, total_out = total;
}

// Turns scores into weights, and the weights' gradients into those of the scores.
INLINE void through_softmax(const Queries& queries, Panels& scores, Panels& grads) {
  const Panel log_total = queries.log_total, expected = queries.expected;
  Panel* grad = grads.data();
  for (Panel& score : scores) {
    Panel weight = exp2(score - log_total);
    score = weight, *grad = weight * (*grad - expected), ++grad;
  }
}

// For tiny heads a general product costs more to set up than to do. Each pass here fits in the registers.
template <int Size>
struct Thin {
  static constexpr int kPart = std::min(Size, 4);  // the channels that one pass takes
  Head head;
  Panels weights, score_grads;
  std::vector<Vector> sums;  // each key's and value's gradient, not yet summed across lanes

  explicit Thin(Head head) : head(head), weights(head.positions), score_grads(head.positions) {}

  // result[j] = block . rows[j]
  INLINE void dot(const Panel* block, const float* rows, Panel* result) const {
    for (int first = 0; first < Size; first += kPart) {
      Panel part[kPart];
      UNROLLED
      for (int d = 0; d < kPart; ++d) part[d] = block[first + d];
      for (Index j = 0, end = head.positions; j < end; ++j) {
        Panel sum = first ? result[j] : Panel::all(0);
        UNROLLED
        for (int d = 0; d < kPart; ++d) sum += part[d] * rows[j * Size + first + d];
        result[j] = sum;
      }
    }
  }

  // block = the sum of by_key[j] * rows[j]
  INLINE void mix(const Panel* by_key, const float* rows, Panel* block) const {
    for (int first = 0; first < Size; first += kPart) {
      Panel total[kPart] = {};
      for (Index j = 0, end = head.positions; j < end; ++j) {
        UNROLLED
        for (int d = 0; d < kPart; ++d) total[d] += by_key[j] * rows[j * Size + first + d];
      }
      UNROLLED
      for (int d = 0; d < kPart; ++d) block[first + d] = total[d];
    }
  }

  // total[j] += by_key[j] * block, where the totals of two keys lie 2 * Size apart
  INLINE void add_outer(const Panel* by_key, const Panel* block, Vector* total) const {
    for (int first = 0; first < Size; first += kPart) {
      Panel part[kPart];
      UNROLLED
      for (int d = 0; d < kPart; ++d) part[d] = block[first + d];
      for (Index j = 0, end = head.positions; j < end; ++j) {
        Panel factor = by_key[j];
        UNROLLED
        for (int d = 0; d < kPart; ++d) {
          Vector sum = total[2 * Size * j + first + d];
          UNROLLED
          for (int i = 0; i < kVectors; ++i) sum += factor.parts[i] * part[d].parts[i];
          total[2 * Size * j + first + d] = sum;
        }
      }
    }
  }

  void forward(const Panel* query, Panel* output, Panel& peak, Panel& total) {
    dot(query, head.key, weights.data());
    exponentiate(weights, peak, total);
    mix(weights.data(), head.value, output);
  }

  void backward(const Queries& queries, Panel* query_grad, float*, float*) {
    sums.resize(head.positions * 2 * Size);
    dot(queries.scaled, head.key, weights.data());
    dot(queries.grad, head.value, score_grads.data());
    through_softmax(queries, weights, score_grads);
    mix(score_grads.data(), head.key, query_grad);
    add_outer(score_grads.data(), queries.scaled, sums.data());
    add_outer(weights.data(), queries.grad, sums.data() + Size);
  }

  void finish(float* key_grad, float* value_grad) {
    for (Index j = 0; j < head.positions; ++j) {
      for (int d = 0; d < Size; ++d) {
        key_grad[j * Size + d] = sum_lanes(sums[j * 2 * Size + d]) * (1 / kLog2E);
        value_grad[j * Size + d] = sum_lanes(sums[(j * 2 + 1) * Size + d]);
      }
    }
  }
};

// For other heads, every step but the softmax is a matrix product.
struct Wide {
  Head head;
  Offsets rows, panel_rows, adjacent;
  Panels weights, score_grads;

  explicit Wide(Head head)
      : head(head),
        rows(strided(head.positions, head.size)),
        panel_rows(strided(std::max(head.positions, head.size), kWidth)),
        adjacent(strided(std::max(head.size, kWidth), 1)),
        weights(head.positions),
        score_grads(head.positions) {}

  Matrix plain(const float* data) { return {data, rows.data(), adjacent.data(), head.positions, head.size}; }
  Matrix transposed(const float* data) {
    return {data, adjacent.data(), rows.data(), head.size, head.positions};
  }
  Target into(Panel* panels) { return {floats(panels), panel_rows.data()}; }

  void forward(const Panel* query, Panel* output, Panel& peak, Panel& total) {
    multiply(plain(head.key), query, into(weights.data()));
    exponentiate(weights, peak, total);
    multiply(transposed(head.value), weights.data(), into(output));
  }

  // total[key, channel] += sum over queries of by_key[key, query] * by_query[query, channel]
  void add_over_queries(Panels& by_key, const float* by_query, Index count, float* total) {
    Matrix left{floats(by_key.data()), panel_rows.data(), adjacent.data(), head.positions, count};
    for (Index d = 0; d < head.size; d += kWidth) {
      Panel right[kWidth];
      for (Index i = 0; i < count; ++i) right[i] = Panel::load(by_query + i * head.size + d, head.size - d);
      multiply(left, right, {total + d, rows.data(), head.size - d, true});
    }
  }

  void backward(const Queries& queries, Panel* query_grad, float* key_grad, float* value_grad) {
    multiply(plain(head.key), queries.scaled, into(weights.data()));
    multiply(plain(head.value), queries.grad, into(score_grads.data()));
    through_softmax(queries, weights, score_grads);
    multiply(transposed(head.key), score_grads.data(), into(query_grad));
    add_over_queries(score_grads, queries.rows, queries.count, key_grad);
    add_over_queries(weights, queries.grad_rows, queries.count, value_grad);
  }

  void finish(float*, float*) {}
};

// Calls `work` for each head, with the kernel that suits its size and the offset at which it starts.
template <class Work>
ffi::Error for_each_head(ffi::ThreadPool& pool, const Input& key, const Input& value, Work work) {
  auto shape = key.dimensions();
  return run_tasks(pool, shape[0], [&](Index index) {
    Index start = index * shape[1] * shape[2];
    Head head{key.typed_data() + start, value.typed_data() + start, shape[1], shape[2]};
    if (head.size == 1) return work(Thin<1>(head), start);
    if (head.size == 2) return work(Thin<2>(head), start);
    if (head.size == 4) return work(Thin<4>(head), start);
    if (head.size == 8) return work(Thin<8>(head), start);
    work(Wide(head), start);
  });
}

inline ffi::Error attention(ffi::ThreadPool pool, Input query, Input key, Input value, Output output,
                            Output log_total) {
  return for_each_head(pool, key, value, [&](auto kernel, Index start) {
    Index size = kernel.head.size, positions = kernel.head.positions;
    Panels block(size), weighted(size);
    for (Index first = 0; first < positions; first += kWidth) {
      Index count = std::min(kWidth, positions - first), at = start + first * size;
      Panel peak, total;
      read_block(query.typed_data() + at, size, count, kLog2E, block.data());
      kernel.forward(block.data(), weighted.data(), peak, total);
      for (Panel& channel : weighted) channel /= total;
      write_block(weighted.data(), size, count, output->typed_data() + at);
      float* logs = log_total->typed_data() + at / size;
      total.store(logs, count);
      for (Index i = 0; i < count; ++i) logs[i] = std::log2(logs[i]);
      (Panel::load(logs, count) + peak).store(logs, count);
    }
  });
}

inline ffi::Error attention_gradients(ffi::ThreadPool pool, Input query, Input key, Input value, Input output,
                                      Input log_total, Input grad, Output query_grad, Output key_grad,
                                      Output value_grad) {
  return for_each_head(pool, key, value, [&](auto kernel, Index start) {
    Index size = kernel.head.size, positions = kernel.head.positions;
    float *key_total = key_grad->typed_data() + start, *value_total = value_grad->typed_data() + start;
    std::fill_n(key_total, positions * size, 0.0f);
    std::fill_n(value_total, positions * size, 0.0f);
    Panels scaled(size), grads(size), block(size);
    for (Index first = 0; first < positions; first += kWidth) {
      Index count = std::min(kWidth, positions - first), at = start + first * size;
      Queries queries{query.typed_data() + at,
                      grad.typed_data() + at,
                      count,
                      scaled.data(),
                      grads.data(),
                      Panel::load(log_total.typed_data() + at / size, count),
                      Panel{}};
      read_block(queries.rows, size, count, kLog2E, scaled.data());
      read_block(queries.grad_rows, size, count, 1, grads.data());
      read_block(output.typed_data() + at, size, count, 1, block.data());
      for (Index d = 0; d < size; ++d) queries.expected += grads[d] * block[d];
      kernel.backward(queries, block.data(), key_total, value_total);
      write_block(block.data(), size, count, query_grad->typed_data() + at);
    }
    kernel.finish(key_total, value_total);
  });
}
