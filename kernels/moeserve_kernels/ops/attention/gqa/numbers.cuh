// The number formats of the Hopper attention kernels, and their output gate.
//
// An FP8 cache is widened to FP16, which takes one instruction a pair, and multiplied in 16 bits with FP32
// accumulators. FP8 tensor cores would lose the small weights of a long context.
#pragma once
#include "runtime/cuda/common.cuh"

constexpr int SHARING = HEADS / KV_HEADS;
constexpr int ROW_BYTES = FP8_CACHE ? DIM : 2 * DIM, HALF_PAGE_BYTES = KV_HEADS * PAGE * ROW_BYTES;
// The peak of a row that has seen no key. It is finite so that the row never computes inf - inf.
constexpr float NO_PEAK = -1e30f;
// FP16 weights go up to 2^HEADROOM, not 1, which keeps the small ones out of its subnormal range.
constexpr float HEADROOM = FP8_CACHE ? 14 : 0;

DEVICE float masked_score() { return __uint_as_float(0xFF800000); }

// Queries and weights, in the format of the keys and values that they multiply.
DEVICE u32 to_operand_pair(float first, float second) {
  return FP8_CACHE ? to_f16_pair(first, second) : to_bf16_pair(first, second);
}

// Multiplies eight BF16 values by the sigmoids of eight others.
DEVICE void apply_gates(u32* pairs, uint4 gates) {
  const auto gated = [](float x, float gate) { return __fdividef(x, 1 + fast_exp2(-1.44269504f * gate)); };
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] = to_bf16_pair(gated(first_of(pairs[i]), first_of(word(gates, i))),
                            gated(second_of(pairs[i]), second_of(word(gates, i))));
  }
}
