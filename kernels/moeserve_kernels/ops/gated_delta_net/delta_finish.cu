// Chunked gated delta net prefill, last pass: the gated RMSNorm of each head's 128 channels, and
// quantisation.
//
// Eight lanes take a token's head. Memory bandwidth bounds it.
#include "ops/gated_delta_net/delta_state.cuh"

// `reads` is FP16, and `gates` BF16. Both begin at the first token, as does the output.
extern "C" __global__ void __launch_bounds__(THREADS)
    delta_finish(const uint4* reads, const u16* gates, int stride, int tokens, const float* norm, u8* output,
                 float* output_scales) {
  const u32 wanted = blockIdx.x * (THREADS / 8) + threadIdx.x / 8, row = min(wanted, u32(tokens * HEADS - 1));
  const uint4* own_gates =
      reinterpret_cast<const uint4*>(gates + i64(row / HEADS) * stride + row % HEADS * DIM);
  const auto chunk = [](int half) { return 8 * half + threadIdx.x % 8; };
  pdl_wait();
  float x[16], squares = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 read = reads[i64(row) * 16 + chunk(half)], logits = own_gates[chunk(half)];
    const float4* weights = reinterpret_cast<const float4*>(norm) + 2 * chunk(half);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = from_f16_pair(word(read, i));
      const float4 four = __ldg(weights + i / 2);
      squares = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares));
      x[8 * half + 2 * i] = pair.x * (i % 2 ? four.z : four.x) * output_gate<SILU>(first_of(word(logits, i)));
      x[8 * half + 2 * i + 1] =
          pair.y * (i % 2 ? four.w : four.y) * output_gate<SILU>(second_of(word(logits, i)));
    }
  }
  const float shrink = inverse_rms(sum_over<8>(squares), EPS);
  u32 pairs[8];
  u16 bytes[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) pairs[i] = to_bf16_pair(x[2 * i] * shrink, x[2 * i + 1] * shrink);
  const float scale = FP8_OUTPUT ? quantize_group<POWER_OF_TWO>(pairs, bytes) : 0;
  if (wanted != row) return;
  if (FP8_OUTPUT && threadIdx.x % 8 == 0) output_scales[row] = scale;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const i64 place = i64(row) * 16 + chunk(half);
    const int i = 4 * half;
    if (FP8_OUTPUT) {
      reinterpret_cast<uint2*>(output)[place] = {bytes[i] | u32(bytes[i + 1]) << 16,
                                                 bytes[i + 2] | u32(bytes[i + 3]) << 16};
    } else {
      reinterpret_cast<uint4*>(output)[place] = {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]};
    }
  }
}
