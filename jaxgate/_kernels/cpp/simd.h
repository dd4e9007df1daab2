// Sixteen floats at a time, in whichever vector registers the compiler targets.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define ALWAYS __attribute__((always_inline))
#define INLINE inline ALWAYS
#define UNROLLED _Pragma("GCC unroll 16")

using Index = int64_t;
using Floats = std::vector<float>;
using Vector = float __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));

constexpr Index kWidth = 16;
constexpr int kVectors = kWidth / LANES;

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

struct Panel {
  Vector parts[kVectors];

  template <class Part>
  static INLINE Panel from(Part part) {
    Panel result;
    UNROLLED
    for (int i = 0; i < kVectors; ++i) result.parts[i] = part(i);
    return result;
  }

  static INLINE Panel all(float x) {
    return from([&](int) { return x - Vector{}; });
  }

  // Lanes past `count` are zero.
  static INLINE Panel load(const float* source, Index count = kWidth) {
    return from([&](int i) ALWAYS {
      if (count < (i + 1) * LANES) return gather_part(source, 1, i * LANES, count);
      return Vector(*reinterpret_cast<const Unaligned*>(source + i * LANES));
    });
  }

  static Panel gather(const float* source, Index stride, Index count) {
    return stride == 1 ? load(source, count)
                       : from([&](int i) { return gather_part(source, stride, i * LANES, count); });
  }

  INLINE void store(float* target, Index count = kWidth) const {
    UNROLLED
    for (int i = 0; i < kVectors; ++i) {
      Vector part = parts[i];
      if (count >= (i + 1) * LANES) *reinterpret_cast<Unaligned*>(target + i * LANES) = part;
      else if (count > i * LANES) store_part(part, target, i * LANES, count);
    }
  }

 private:
  static INLINE Vector gather_part(const float* source, Index stride, Index first, Index end) {
    Vector part{};
    if (first < end) {
      for (Index i = first; i < std::min(end, first + LANES); ++i) part[i - first] = source[i * stride];
    }
    return part;
  }

  static void store_part(Vector part, float* target, Index first, Index end) {
    for (Index i = first; i < std::min(end, first + LANES); ++i) target[i] = part[i - first];
  }
};

INLINE float sum_lanes(Vector vector) {
  using Four = float __attribute__((vector_size(16)));
  Four fours[LANES / 4], sum{};
  __builtin_memcpy(fours, &vector, sizeof vector);
  UNROLLED
  for (Four four : fours) sum += four;
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

inline float* floats(Panel* panels) { return reinterpret_cast<float*>(panels); }

using Panels = std::vector<Panel>;

#define PANEL_OPERATOR(op)                                                         \
  INLINE Panel operator op(const Panel& a, const Panel& b) {                       \
    return Panel::from([&](int i) { return a.parts[i] op b.parts[i]; });           \
  }                                                                                \
  INLINE Panel operator op(const Panel& a, float b) { return a op Panel::all(b); } \
  INLINE void operator op## = (Panel & a, const Panel& b) { a = a op b; }
PANEL_OPERATOR(+)
PANEL_OPERATOR(-)
PANEL_OPERATOR(*)
PANEL_OPERATOR(/)

// A NaN in b is kept.
INLINE Panel max(const Panel& a, const Panel& b) {
  return Panel::from([&](int i) { return a.parts[i] > b.parts[i] ? a.parts[i] : b.parts[i]; });
}

// Not a constant, or GCC would compare and blend where one `max` will do.
inline float lowest_exponent = -127;

// 2^x for x below 127, to 3e-7. It keeps a NaN, so that a diverged run is still seen to diverge.
INLINE Panel exp2(Panel x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves round(x) + 127 in a float's lowest bits
  x = max(Panel::all(lowest_exponent), x);
  Panel rounded = x + kRounder, f = x - (rounded - kRounder);
  Panel power = Panel::from([&](int i) { return (Vector)((Bits)rounded.parts[i] << 23); });
  // A minimax fit of 2^f for |f| <= 1/2, in three parts that need not wait for each other.
  Panel square = f * f, high = f * 0.00132647273f + 0.00967151299f, middle = f * 0.0555073358f + 0.240222424f;
  return power * ((high * square + middle) * square + (f * 0.693147004f + 1.0f));
}
