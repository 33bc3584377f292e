// For few tokens, in one launch: SiLU, the gates' up projection, and the gated sum of the streams.
//
// A block takes 16 channels, with a warp for each of the 4 streams. It holds their weights in registers
// before the previous kernel ends, so only latency is left. Constants: CHANNELS and RANK.
#include "runtime/cuda/common.cuh"

constexpr int STREAMS = 4, STEPS = RANK / 32;

// By one exponential and one reciprocal.
DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(fminf(x * -1.44269504f, 100))); }

DEVICE u32 silu_pair(u32 pair) {
  const float a = first_of(pair), b = second_of(pair);
  return to_bf16_pair(a * sigmoid(a), b * sigmoid(b));
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gated_merge(const u16* normed, const u16* low, i64 low_stride, const u16* up, u16* merged, i64 tokens) {
  constexpr int PITCH = RANK / 8 + 4;  // chunks in a token's row, so that two rows share no bank
  uint4* activated = reinterpret_cast<uint4*>(shared_memory());
  float* gated = reinterpret_cast<float*>(activated + 8 * PITCH);  // [STREAMS][8 tokens][16 channels]
  const int stream = warp_id();
  const i64 column = stream * CHANNELS + blockIdx.x * 16 + quad() * 2;  // rows `quad` and `quad + 8` of a tile
  uint4 weights[STEPS][2];
#pragma unroll
  for (int i = 0; i < 2 * STEPS; ++i)
    weights[i / 2][i % 2] = stream_16(up + (column + i % 2) * RANK + i / 2 * 32 + quad_lane() * 8);
  pdl_wait();

  for (i64 first = blockIdx.y * 8; first < tokens; first += gridDim.y * 8) {
    const int count = min(i64(8), tokens - first);
    u32 values[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (const int row = 2 * quad_lane() + i; row < count)
        values[i] = *reinterpret_cast<const u32*>(normed + (first + row) * STREAMS * CHANNELS + column);
    }
#pragma unroll
    for (int i = 0; i < ceil_div(RANK, THREADS); ++i) {
      const int row = (i * THREADS + threadIdx.x) / (RANK / 8), chunk = (i * THREADS + threadIdx.x) % (RANK / 8);
      if (row >= count) continue;  // what is left there reaches only its own tokens' sums
      const uint4 v = *reinterpret_cast<const uint4*>(low + (first + row) * low_stride + chunk * 8);
      activated[row * PITCH + chunk] = {silu_pair(v.x), silu_pair(v.y), silu_pair(v.z), silu_pair(v.w)};
    }
    __syncthreads();

    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const uint4 x = activated[quad() * PITCH + step * 4 + quad_lane()];
      const uint4 even = weights[step][0], odd = weights[step][1];
      mma_bf16(sums[0], {even.x, odd.x, even.y, odd.y}, x.x, x.y);
      mma_bf16(sums[1], {even.z, odd.z, even.w, odd.w}, x.z, x.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = i < 2 ? first_of(values[i]) : second_of(values[i - 2]);
      gated[(stream * 8 + 2 * quad_lane() + i % 2) * 16 + quad() * 2 + i / 2] =
          value * sigmoid(sums[0][i] + sums[1][i]);
    }
    __syncthreads();

    if (const int row = threadIdx.x / 8; row < count) {
      float a = 0, b = 0;
#pragma unroll
      for (int i = 0; i < STREAMS; ++i) a += gated[i * 128 + 2 * threadIdx.x], b += gated[i * 128 + 2 * threadIdx.x + 1];
      *reinterpret_cast<u32*>(merged + (first + row) * CHANNELS + blockIdx.x * 16 + threadIdx.x % 8 * 2) =
          to_bf16_pair(a, b);
    }
  }
}
