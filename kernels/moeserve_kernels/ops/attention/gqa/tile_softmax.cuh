// The online softmax of a warpgroup's 64 query rows, in the layout of wgmma's results.
//
// Weights are relative to a row's `peak`, which need not be its highest score: floats lose nothing by being
// large. So a row keeps its peak for as long as it can, and most tiles rescale nothing.
#pragma once
#include "ops/attention/gqa/numbers.cuh"

// For a lane's two rows, over tiles of TILE keys. Totals are summed over the quad only at the end.
template <int TILE>
struct TileSoftmax {
  using Scores = float[TILE / 2];
  using Weights = u32[TILE / 16][4];

  static constexpr float SLACK = FP8_CACHE ? 15 - HEADROOM : 8;  // octaves by which a score may pass the peak
  static constexpr float LARGEST_SUM = 1 << 16;                  // or, what a lane's weights may add up to

  float scale;
  float peak[2] = {NO_PEAK, NO_PEAK}, total[2] = {};
  float fade[2], sum[2];  // of the latest tile

  // `visible` counts the keys of this tile that each row sees.
  DEVICE static void mask(Scores& scores, const int (&visible)[2]) {
#pragma unroll
    for (int i = 0; i < TILE / 2; ++i) {
      if (i / 4 * 8 + i % 2 >= visible[i % 4 / 2] - 2 * quad_lane()) scores[i] = masked_score();
    }
  }

  // With BY_SUMS, only rows that `overflowed` move. Either way a row does not depend on its neighbours.
  template <bool BY_SUMS = false>
  DEVICE void raise_peaks(const Scores& scores) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = scores[2 * half];
#pragma unroll
      for (int i = 1; i < TILE / 4; ++i) highest = fmaxf(highest, scores[i / 2 * 4 + 2 * half + i % 2]);
      highest = fmaf(quad_max(highest), scale, -HEADROOM);
      if (BY_SUMS ? quad_max(sum[half]) <= LARGEST_SUM : highest <= peak[half] + SLACK) highest = peak[half];
      fade[half] = fast_exp2(peak[half] - highest), peak[half] = highest;
      total[half] *= fade[half];
    }
  }

  // Brings the earlier tiles' values to the raised peaks.
  DEVICE void rescale(float (&mixed)[DIM / 2]) const {
    if (!__ballot_sync(ALL_LANES, fminf(fade[0], fade[1]) < 1)) return;
#pragma unroll
    for (int i = 0; i < DIM / 2; ++i) mixed[i] *= fade[i % 4 / 2];
  }

  DEVICE float weight(const Scores& scores, int i) const {
    return fast_exp2(fmaf(scores[i], scale, -peak[i % 4 / 2]));
  }

  // The first KNOWN weights were worked out earlier.
  template <int KNOWN = 0>
  DEVICE void weigh(const Scores& scores, Weights& weights, const float* known = nullptr) {
#pragma unroll
    for (int i = 0; i < TILE / 4; ++i) {
      const float first = 2 * i < KNOWN ? known[2 * i] : weight(scores, 2 * i);
      const float second = 2 * i < KNOWN ? known[2 * i + 1] : weight(scores, 2 * i + 1);
      sum[i % 2] = (i < 2 ? first : sum[i % 2] + first) + second;
      weights[i / 4][i % 4] = to_operand_pair(first, second);
    }
  }

  // Whether a row of the warp was weighed against too low a peak. This spares a search for the highest score.
  DEVICE bool overflowed() const { return __ballot_sync(ALL_LANES, fmaxf(sum[0], sum[1]) > LARGEST_SUM); }

  DEVICE void count_tile() { total[0] += sum[0], total[1] += sum[1]; }
};
