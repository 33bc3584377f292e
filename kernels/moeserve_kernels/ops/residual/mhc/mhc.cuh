// What mHC's kernels share. A thread holds eight channels of one token's 4 streams.
#pragma once
#include "runtime/cuda/common.cuh"

constexpr int STREAMS = 4, LOGITS = 24;
constexpr int PART = 32;  // floats in a split-K part of a token: its logits, then its sum of squares
constexpr float LOG2_E = 1.44269504f;

DEVICE float element(const float4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(fminf(-x * LOG2_E, 100))); }

struct Streams {
  u32 pairs[STREAMS][4];

  DEVICE void load(const u16* streams, i64 token, int channel) {
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) {
      const uint4 x = *reinterpret_cast<const uint4*>(streams + (token * STREAMS + i) * CHANNELS + channel);
      pairs[i][0] = x.x, pairs[i][1] = x.y, pairs[i][2] = x.z, pairs[i][3] = x.w;
    }
  }

  DEVICE void store(u16* streams, i64 token, int channel) const {
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) {
      const u32* x = pairs[i];
      *reinterpret_cast<uint4*>(streams + (token * STREAMS + i) * CHANNELS + channel) = {x[0], x[1], x[2],
                                                                                         x[3]};
    }
  }
};

// A sublayer's output, and the rows of the mix that add it.
struct Update {
  uint4 output;
  float4 write, carry[STREAMS];

  DEVICE void load(const u16* outputs, const float4* mix, i64 token, int channel) {
    output = *reinterpret_cast<const uint4*>(outputs + token * CHANNELS + channel);
    write = mix[token * (2 + STREAMS) + 1];
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) carry[i] = mix[token * (2 + STREAMS) + 2 + i];
  }

  DEVICE Streams applied_to(const Streams& old) const {
    Streams updated;
#pragma unroll
    for (int k = 0; k < 4 * STREAMS; ++k) {
      const int j = k % STREAMS, p = k / STREAMS;
      float a = element(write, j) * first_of(word(output, p)),
            b = element(write, j) * second_of(word(output, p));
#pragma unroll
      for (int i = 0; i < STREAMS; ++i)
        a += element(carry[i], j) * first_of(old.pairs[i][p]),
            b += element(carry[i], j) * second_of(old.pairs[i][p]);
      updated.pairs[j][p] = to_bf16_pair(a, b);
    }
    return updated;
  }
};

DEVICE float squares_of(const u32 (&pairs)[4]) {
  float squares = 0;
#pragma unroll
  for (u32 pair : pairs) squares += first_of(pair) * first_of(pair) + second_of(pair) * second_of(pair);
  return squares;
}
