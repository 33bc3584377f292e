// Makes a token's mix from mhc_project.cu's split-K parts: sigmoids to read and write the streams, and a
// matrix balanced by Sinkhorn's rounds to carry them.
//
// A warp serves a token, with a lane for each logit. The rounds depend on each other, so latency bounds it.
#include "ops/residual/mhc/mhc.cuh"

// A row or column is kept as the divisor of its elements. Dividing it by its sum plus EPS makes the divisor
// the sum of its undivided elements, plus EPS times the old divisor.
struct Divisors {
  float values[STREAMS] = {1, 1, 1, 1}, inverses[STREAMS] = {1, 1, 1, 1};

  template <bool ROWS>
  DEVICE void balance(const float (&matrix)[STREAMS][STREAMS], const Divisors& across) {
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) {
      values[i] *= EPS;
#pragma unroll
      for (int j = 0; j < STREAMS; ++j)
        values[i] += (ROWS ? matrix[i][j] : matrix[j][i]) * across.inverses[j];
      inverses[i] = fast_inverse(values[i]);
    }
  }

  DEVICE float inverse(int i) const {
    return element({inverses[0], inverses[1], inverses[2], inverses[3]}, i);
  }
};

// Lanes 8 to 23 hold the matrix. Every lane balances all of it, so that no round waits for a shuffle.
DEVICE float sinkhorn(float logit) {
  const float exponent = fast_exp2((logit - quad_max(logit)) * LOG2_E);
  const float own = exponent / quad_sum(exponent) + EPS;
  float matrix[STREAMS][STREAMS];
#pragma unroll
  for (int i = 0; i < STREAMS * STREAMS; ++i) matrix[i / 4][i % 4] = __shfl_sync(ALL_LANES, own, 8 + i);
  Divisors rows, columns;
  columns.balance<false>(matrix, rows);
#pragma unroll 1
  for (int round = 1; round < ROUNDS; ++round)
    rows.balance<true>(matrix, columns), columns.balance<false>(matrix, rows);
  return own * rows.inverse(quad() - 2) * columns.inverse(quad_lane());
}

extern "C" __global__ void __launch_bounds__(THREADS)
    mhc_mix(const float* parts, int num_parts, const float* scale, const float* bias, float* mix,
            i64 tokens) {
  const i64 token = i64(blockIdx.x) * (THREADS / 32) + warp_id();
  const int lane = lane_id();
  const float own_scale = scale[min(lane, LOGITS - 1)], own_bias = bias[min(lane, LOGITS - 1)];
  pdl_wait();
  if (token >= tokens) return;
  float sum = 0;
#pragma unroll 16
  for (int i = 0; i < num_parts; ++i) sum += parts[(token * num_parts + i) * PART + min(lane, LOGITS)];
  const float unit = rsqrtf(__shfl_sync(ALL_LANES, sum, LOGITS) / (STREAMS * CHANNELS) + NORM_EPS);
  const float logit = sum * unit * own_scale + own_bias, carry = sinkhorn(logit);
  const float gate = lane < STREAMS ? sigmoid(logit) + EPS : 2 * sigmoid(logit);
  if (lane < LOGITS) mix[token * LOGITS + lane] = lane < 2 * STREAMS ? gate : carry;
}
