// Eight BF16 channels, summed in float32 and rounded once.
#pragma once
#include "runtime/cuda/common.cuh"

struct Sum {
  float of[8] = {};

  DEVICE void add(const uint4& chunk, float scale = 1) {
#pragma unroll
    for (int p = 0; p < 4; ++p)
      of[2 * p] += scale * first_of(word(chunk, p)), of[2 * p + 1] += scale * second_of(word(chunk, p));
  }

  DEVICE uint4 rounded() const {
    return {to_bf16_pair(of[0], of[1]), to_bf16_pair(of[2], of[3]), to_bf16_pair(of[4], of[5]),
            to_bf16_pair(of[6], of[7])};
  }
};
