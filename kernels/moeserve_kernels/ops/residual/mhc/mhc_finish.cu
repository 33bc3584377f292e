// Finishes an mHC boundary, one token to a block: sums the split-K parts, collapses the streams, normalises
// and quantises. One more warp runs Sinkhorn beside that, since only the next boundary needs its result.
//
// Constants: CHANNELS, THREADS (one for each 8 channels, and that warp), LAGGING, ROUNDS, NORM_EPS, EPS and
// POWER_OF_TWO.
#include "runtime/cuda/common.cuh"

constexpr int STREAMS = 4, LOGITS = 24, WARPS = THREADS / 32, WORKERS = THREADS - 32;
constexpr float LOG2_E = 1.44269504f;

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(fminf(-x * LOG2_E, 100))); }

// Lanes 8 to 23 hold the matrix. Every lane balances all of it, as factors of its rows and columns, so that
// no round waits for a shuffle.
DEVICE float sinkhorn(float logit) {
  const float exponent = fast_exp2((logit - quad_max(logit)) * LOG2_E);
  const float own = exponent / quad_sum(exponent) + EPS;
  float matrix[STREAMS][STREAMS], rows[STREAMS] = {1, 1, 1, 1}, columns[STREAMS] = {1, 1, 1, 1};
#pragma unroll
  for (int i = 0; i < STREAMS * STREAMS; ++i) matrix[i / 4][i % 4] = __shfl_sync(ALL_LANES, own, 8 + i);
  for (int round = 0;; ++round) {
#pragma unroll
    for (int j = 0; j < STREAMS; ++j) {
      const float sum =
          (matrix[0][j] * rows[0] + matrix[1][j] * rows[1]) + (matrix[2][j] * rows[2] + matrix[3][j] * rows[3]);
      columns[j] = __fdividef(columns[j], columns[j] * sum + EPS);
    }
    if (round == ROUNDS - 1) break;
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) {
      const float* m = matrix[i];
      const float sum = (m[0] * columns[0] + m[1] * columns[1]) + (m[2] * columns[2] + m[3] * columns[3]);
      rows[i] = __fdividef(rows[i], rows[i] * sum + EPS);
    }
  }
  float row = 0, column = 0;
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) {
    if (quad() == 2 + i) row = rows[i];
    if (quad_lane() == i) column = columns[i];
  }
  return own * row * column;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2048 / THREADS > 2 ? 2 : 1)
    mhc_finish(const float* parts, i64 num_parts, const float* scale, const float* bias, const float4* gains,
               const u16* streams, const u16* merged, float* mix, u16* plain, u8* values, float* scales) {
  float* sums = reinterpret_cast<float*>(shared_memory());  // [WARPS][32], then each warp's squares
  const i64 token = blockIdx.x;
  const int lane = lane_id(), warp = warp_id(), channel = min(int(threadIdx.x), WORKERS - 1) * 8;
  const float own_scale = scale[min(lane, LOGITS - 1)], own_bias = bias[min(lane, LOGITS - 1)];
  const float4 gain[2] = {gains[channel / 4], gains[channel / 4 + 1]};
  pdl_trigger();
  pdl_wait();

  uint4 loaded[LAGGING ? 1 : STREAMS];
#pragma unroll
  for (int i = 0; i < (LAGGING ? 1 : STREAMS); ++i) {
    const u16* row = LAGGING ? merged + token * CHANNELS : streams + (token * STREAMS + i) * CHANNELS;
    loaded[i] = *reinterpret_cast<const uint4*>(row + channel);
  }
  float total = 0;
#pragma unroll
  for (int i = 0; i < ceil_div(CHANNELS / 64, WARPS); ++i) {
    const int index = i * WARPS + warp;
    if (index < num_parts && lane <= LOGITS) total += parts[(token * num_parts + index) * 32 + lane];
  }
  sums[threadIdx.x] = total;
  __syncthreads();

  float logit = 0;
  if (!LAGGING || warp == WARPS - 1) {
#pragma unroll
    for (int i = 0; i < WARPS; ++i) logit += sums[i * 32 + lane];
    const float unit = rsqrtf(__shfl_sync(ALL_LANES, logit, LOGITS) / (STREAMS * CHANNELS) + NORM_EPS);
    logit = logit * unit * own_scale + own_bias;
  }
  const float gate = lane < STREAMS ? sigmoid(logit) + EPS : 2 * sigmoid(logit);
  if (warp == WARPS - 1) {
    const float carry = sinkhorn(logit);
    if (lane < LOGITS) mix[token * LOGITS + lane] = lane < 2 * STREAMS ? gate : carry;
    return;
  }

  u32 pairs[4];
  float read[STREAMS], squares = 0;
#pragma unroll
  for (int i = 0; i < STREAMS && !LAGGING; ++i) read[i] = __shfl_sync(ALL_LANES, gate, i);
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    if constexpr (LAGGING) {
      pairs[p] = word(loaded[0], p);
    } else {
      float a = 0, b = 0;
#pragma unroll
      for (int i = 0; i < STREAMS; ++i)
        a += read[i] * first_of(word(loaded[i], p)), b += read[i] * second_of(word(loaded[i], p));
      pairs[p] = to_bf16_pair(a, b);
    }
    squares += first_of(pairs[p]) * first_of(pairs[p]) + second_of(pairs[p]) * second_of(pairs[p]);
  }
  squares = sum_over<32>(squares);
  if (lane == 0) sums[THREADS + warp] = squares;
  named_wait(1, WORKERS);
  const float unit = rsqrtf(sum_over<32>(lane < WARPS - 1 ? sums[THREADS + lane] : 0) / CHANNELS + NORM_EPS);
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    const float4 g = gain[p / 2];
    pairs[p] = to_bf16_pair(first_of(pairs[p]) * unit * (p % 2 ? g.z : g.x),
                            second_of(pairs[p]) * unit * (p % 2 ? g.w : g.y));
  }
  const i64 at = token * CHANNELS + channel;
  *reinterpret_cast<uint4*>(plain + at) = {pairs[0], pairs[1], pairs[2], pairs[3]};
  if (!values) return;
  u16 bytes[4];
  const float group_scale = quantize_group<POWER_OF_TWO>(pairs, bytes);
  *reinterpret_cast<uint2*>(values + at) = {bytes[0] | u32(bytes[1]) << 16, bytes[2] | u32(bytes[3]) << 16};
  if (lane % 16 == 0) scales[at / 128] = group_scale;
}
