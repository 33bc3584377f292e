// The end of a prefill: the gated RMSNorm of each head's 128 channels, and quantisation.
#pragma once
#include "ops/gated_delta_net/delta_tiles.cuh"

// Eight neighbouring lanes take a token's head, and each holds two runs of eight channels.
struct Share {
  uint4 runs[2];

  DEVICE static int run(int half) { return 8 * half + threadIdx.x % 8; }

  DEVICE static Share of(const u16* head) {
    const uint4* all = reinterpret_cast<const uint4*>(head);
    return {all[run(0)], all[run(1)]};
  }
};

struct Finisher {
  const u16* qkvz;
  int stride;
  const float* norm;
  u8* output;
  float* scales;

  DEVICE const u16* gates(i64 token, int head) const { return qkvz + token * stride + CHANNELS + head * DIM; }

  // `reads` is FP16, and `logits` BF16. Every lane of the warp must call it.
  DEVICE void operator()(const Share& reads, const Share& logits, i64 token, int head, bool live) const {
    float x[16], squares[2] = {}, peaks[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 pair = from_f16_pair(word(reads.runs[i / 4], i % 4));
      const float4 four = reinterpret_cast<const float4*>(norm)[2 * Share::run(i / 4) + i % 4 / 2];
      const u32 gates = word(logits.runs[i / 4], i % 4);
      squares[i % 2] = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares[i % 2]));
      x[2 * i] = pair.x * (i % 2 ? four.z : four.x) * output_gate<SILU>(first_of(gates));
      x[2 * i + 1] = pair.y * (i % 2 ? four.w : four.y) * output_gate<SILU>(second_of(gates));
      peaks[i % 2] = fmaxf(peaks[i % 2], fmaxf(fabsf(x[2 * i]), fabsf(x[2 * i + 1])));
    }
    // The two reductions do not wait for each other, since the norm's factor scales the peak too.
    const float shrink = inverse_rms(sum_over<8>(squares[0] + squares[1]), EPS);
    const i64 row = token * HEADS + head;
    if constexpr (FP8_OUTPUT) {
      const float peak = max_over<8>(fmaxf(peaks[0], peaks[1])) * shrink;
      const float scale = fp8_scale<POWER_OF_TWO>(fmaxf(peak, SMALLEST_PEAK));
      const float factor = shrink * fast_inverse(scale);
      const auto four = [&](int i) { return to_fp8_word(x + i, factor); };
      uint2 bytes[2] = {{four(0), four(4)}, {four(8), four(12)}};
      uint2* own = reinterpret_cast<uint2*>(output) + row * 16;
      if (live) own[Share::run(0)] = bytes[0], own[Share::run(1)] = bytes[1];
      if (live && threadIdx.x % 8 == 0) scales[row] = scale;
    } else {
      const auto two = [&](int i) { return to_bf16_pair(x[i] * shrink, x[i + 1] * shrink); };
      const auto eight = [&](int i) { return uint4{two(i), two(i + 2), two(i + 4), two(i + 6)}; };
      uint4* own = reinterpret_cast<uint4*>(output) + row * 16;
      if (live) own[Share::run(0)] = eight(0), own[Share::run(1)] = eight(8);
    }
  }
};

// Whether two CTAs scan each head, as they do with up to MOST_SPLIT chunks before the padding. Neither then
// has a whole head to normalise, so delta_finish.cu does that.
DEVICE bool heads_are_split(const int* slots, int sequences) {
  bool more = false;
  for (int i = MOST_SPLIT + lane_id(); i < sequences; i += 32) more |= slots[i] != 0;
  return !__ballot_sync(ALL_LANES, more);
}
