// softmax(Q K^T) V over [batch, positions, heads, size], sixteen queries at a time, and its gradients.
//
// Queries lie along a panel's lanes, so the softmax never sums across them. Scores are in base 2. The
// backward pass recomputes them in the same order, so that they never exceed the stored log of the total.
#pragma once

#include <cmath>
#include <cstring>

#include "product.h"
#include "threads.h"

constexpr float kLog2E = 1.44269504088896341f;

struct Head {
  const float *key, *value;
  Index positions, size, stride;  // the stride from one position to the next spans all the heads

  // Sixteen positions, with a panel for each channel.
  void read_block(const float* rows, Index count, float scale, Panel* block) const {
    if (count < kWidth) std::fill_n(block, size, Panel::all(0));
    for (Index i = 0; i < count; ++i)
      for (Index d = 0; d < size; ++d) floats(block + d)[i] = rows[i * stride + d] * scale;
  }

  void write_block(Panel* block, Index count, float* rows) const {
    for (Index i = 0; i < count; ++i)
      for (Index d = 0; d < size; ++d) rows[i * stride + d] = floats(block + d)[i];
  }
};

// A head's queries in the backward pass, in blocks of sixteen.
struct Queries {
  const float *rows, *grad_rows;
  Panels scaled, grad;         // a panel for each block and channel
  Panels log_total, expected;  // one for each block; `expected` is grad . output, the mean of grad . value
};

// For tiny heads a general product costs more to set up than to do. Each pass here fits in the registers.
template <int Size>
struct Thin {
  static constexpr int kPart = std::min(Size, 4);  // the channels that one pass takes
  Head head;
  Panels weights = Panels(head.positions);
  Floats keys = Floats(head.positions * Size), values = keys;  // without the other heads, to fit the cache

  void move_to(Head next) {
    head = next;
    for (Index j = 0; j < head.positions; ++j) {
      std::memcpy(&keys[j * Size], head.key + j * head.stride, sizeof(float[Size]));
      std::memcpy(&values[j * Size], head.value + j * head.stride, sizeof(float[Size]));
    }
  }

  static INLINE Panel dot(const Panel* block, const float* row) {
    Panel sum{};  // from 0, so that the compiler has only one way to fuse the products
    UNROLLED
    for (int d = 0; d < Size; ++d) sum += block[d] * row[d];
    return sum;
  }

  void forward(const Panel* query, Panel* output, Panel& peak_out, Panel& total_out) {
    const Head head{keys.data(), values.data(), this->head.positions};
    Panel block[Size], peak = Panel::all(-INFINITY), total{}, *scores = weights.data();
    std::copy_n(query, Size, block);
    for (Index j = 0; j < head.positions; ++j)
      peak = max(peak, scores[j] = dot(block, head.key + j * Size));
    for (Index j = 0; j < head.positions; ++j) total += scores[j] = exp2(scores[j] - peak);
    for (int first = 0; first < Size; first += kPart) {
      Panel sums[kPart] = {};
      for (Index j = 0; j < head.positions; ++j) {
        UNROLLED
        for (int d = 0; d < kPart; ++d) sums[d] += scores[j] * head.value[j * Size + first + d];
      }
      UNROLLED
      for (int d = 0; d < kPart; ++d) output[first + d] = sums[d];
    }
    peak_out = peak, total_out = total;
  }

  // A key at a time, so that its gradients are summed in the registers.
  void backward(const Queries& queries, Panel* query_grad, float* key_grad, float* value_grad) {
    const Index blocks = queries.expected.size();
    const Panel *scaled = queries.scaled.data(), *grad = queries.grad.data();
    Panels score_grads(blocks);
    for (Index j = 0; j < head.positions; ++j) {
      float key[Size], value[Size];
      std::copy_n(&keys[j * Size], Size, key), std::copy_n(&values[j * Size], Size, value);
      for (Index b = 0; b < blocks; ++b) weights[b] = exp2(dot(scaled + b * Size, key) - queries.log_total[b]);
      for (Index b = 0; b < blocks; ++b)
        score_grads[b] = weights[b] * (dot(grad + b * Size, value) - queries.expected[b]);
      for (int first = 0; first < Size; first += kPart) {
        Vector key_sums[kPart] = {}, value_sums[kPart] = {};
        for (Index b = 0; b < blocks; ++b) {
          UNROLLED
          for (int i = 0; i < kVectors; ++i) {
            Vector weight = weights[b].parts[i], score_grad = score_grads[b].parts[i];
            UNROLLED
            for (int d = 0; d < kPart; ++d) {
              Index at = b * Size + first + d;
              key_sums[d] += score_grad * scaled[at].parts[i];
              value_sums[d] += weight * grad[at].parts[i];
              query_grad[at].parts[i] += score_grad * key[first + d];
            }
          }
        }
        UNROLLED
        for (int d = 0; d < kPart; ++d) {
          key_grad[j * head.stride + first + d] = sum_lanes(key_sums[d]) * (1 / kLog2E);
          value_grad[j * head.stride + first + d] = sum_lanes(value_sums[d]);
        }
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
        rows(strided(head.positions, head.stride)),
        panel_rows(strided(std::max(head.positions, head.size), kWidth)),
        adjacent(strided(std::max(head.size, kWidth), 1)),
        weights(head.positions),
        score_grads(head.positions) {}

  void move_to(Head next) { head = next; }

  Matrix plain(const float* data) { return {data, rows.data(), adjacent.data(), head.positions, head.size}; }
  Matrix transposed(const float* data) {
    return {data, adjacent.data(), rows.data(), head.size, head.positions};
  }
  Target into(Panel* panels) { return {floats(panels), panel_rows.data()}; }

  void forward(const Panel* query, Panel* output, Panel& peak_out, Panel& total_out) {
    multiply(plain(head.key), query, into(weights.data()));
    Panel peak = Panel::all(-INFINITY), total{};
    for (const Panel& score : weights) peak = max(peak, score);
    for (Panel& score : weights) total += score = exp2(score - peak);
    multiply(transposed(head.value), weights.data(), into(output));
    peak_out = peak, total_out = total;
  }

  // total[key, channel] += sum over queries of by_key[key, query] * by_query[query, channel]
  void add_over_queries(Panels& by_key, const float* by_query, Index count, float* total) {
    Matrix left{floats(by_key.data()), panel_rows.data(), adjacent.data(), head.positions, count};
    for (Index d = 0; d < head.size; d += kWidth) {
      Panel right[kWidth];
      for (Index i = 0; i < count; ++i) right[i] = Panel::load(by_query + i * head.stride + d, head.size - d);
      multiply(left, right, {total + d, rows.data(), head.size - d, true});
    }
  }

  void backward(const Queries& queries, Panel* query_grad, float* key_grad, float* value_grad) {
    for (Index j = 0; j < head.positions; ++j) {
      std::fill_n(key_grad + j * head.stride, head.size, 0.0f);
      std::fill_n(value_grad + j * head.stride, head.size, 0.0f);
    }
    for (Index b = 0; b * kWidth < head.positions; ++b) {
      const Index count = std::min(kWidth, head.positions - b * kWidth), at = b * head.size;
      multiply(plain(head.key), &queries.scaled[at], into(weights.data()));
      multiply(plain(head.value), &queries.grad[at], into(score_grads.data()));
      const Panel log_total = queries.log_total[b], expected = queries.expected[b];
      Panel* grad = score_grads.data();
      for (Panel& score : weights) {
        Panel weight = exp2(score - log_total);
        score = weight, *grad = weight * (*grad - expected), ++grad;
      }
      multiply(transposed(head.key), score_grads.data(), into(query_grad + at));
      add_over_queries(score_grads, queries.rows + b * kWidth * head.stride, count, key_grad);
      add_over_queries(weights, queries.grad_rows + b * kWidth * head.stride, count, value_grad);
    }
  }
};

// Calls `work` for each head, with the kernel that suits its size, its number and the offset at which it starts.
template <class Work>
ffi::Error for_each_head(ffi::ThreadPool& pool, const Input& key, const Input& value, Work work) {
  auto shape = key.dimensions();
  const Index batch = shape[0], positions = shape[1], heads = shape[2], size = shape[3];
  const Index together = batch < 8 ? 1 : heads;  // an example's heads share cache lines
  return run_tasks(pool, batch * heads / together, [&](Index task) {
    Head head{nullptr, nullptr, positions, size, heads * size};
    auto run = [&](auto kernel) {
      for (Index index = task * together; index < (task + 1) * together; ++index) {
        Index start = index / heads * positions * head.stride + index % heads * size;
        head.key = key.typed_data() + start, head.value = value.typed_data() + start;
        kernel.move_to(head);
        work(kernel, index, start);
      }
    };
    if (size == 1) return run(Thin<1>{head});
    if (size == 2) return run(Thin<2>{head});
    if (size == 4) return run(Thin<4>{head});
    if (size == 8) return run(Thin<8>{head});
    run(Wide(head));
  });
}

// `log_total` is [batch, heads, positions].
inline ffi::Error attention(ffi::ThreadPool pool, Input query, Input key, Input value, Output output,
                            Output log_total) {
  return for_each_head(pool, key, value, [&](auto& kernel, Index index, Index start) {
    const Head head = kernel.head;
    Panels block(head.size), weighted(head.size);
    for (Index first = 0; first < head.positions; first += kWidth) {
      Index count = std::min(kWidth, head.positions - first), at = start + first * head.stride;
      Panel peak, total;
      head.read_block(query.typed_data() + at, count, kLog2E, block.data());
      kernel.forward(block.data(), weighted.data(), peak, total);
      for (Panel& channel : weighted) channel /= total;
      head.write_block(weighted.data(), count, output->typed_data() + at);
      float* logs = log_total->typed_data() + index * head.positions + first;
      total.store(logs, count);
      for (Index i = 0; i < count; ++i) logs[i] = std::log2(logs[i]);
      (Panel::load(logs, count) + peak).store(logs, count);
    }
  });
}

inline ffi::Error attention_gradients(ffi::ThreadPool pool, Input query, Input key, Input value, Input output,
                                      Input log_total, Input grad, Output query_grad, Output key_grad,
                                      Output value_grad) {
  return for_each_head(pool, key, value, [&](auto& kernel, Index index, Index start) {
    const Head head = kernel.head;
    const Index size = head.size, positions = head.positions, blocks = ceil_div(positions, kWidth);
    Queries queries{query.typed_data() + start, grad.typed_data() + start, Panels(blocks * size),
                    Panels(blocks * size),      Panels(blocks),            Panels(blocks)};
    Panels outputs(size), result(blocks * size);
    for (Index b = 0; b < blocks; ++b) {
      Index count = std::min(kWidth, positions - b * kWidth), at = b * kWidth * head.stride;
      head.read_block(queries.rows + at, count, kLog2E, &queries.scaled[b * size]);
      head.read_block(queries.grad_rows + at, count, 1, &queries.grad[b * size]);
      head.read_block(output.typed_data() + start + at, count, 1, outputs.data());
      queries.log_total[b] = Panel::load(log_total.typed_data() + index * positions + b * kWidth, count);
      for (Index d = 0; d < size; ++d) queries.expected[b] += queries.grad[b * size + d] * outputs[d];
    }
    kernel.backward(queries, result.data(), key_grad->typed_data() + start, value_grad->typed_data() + start);
    for (Index b = 0; b < blocks; ++b)
      head.write_block(&result[b * size], std::min(kWidth, positions - b * kWidth),
                       query_grad->typed_data() + start + b * kWidth * head.stride);
  });
}
