// The experts' down projection for one token, fused with their weighted sum:
//   output[token] = sum over i of topk_weights[token, i] * (x[token * TOP_K + i] @ weights[id].T)
// Bound by latency. A CTA makes SLICES slices of 16 outputs, with K_WARPS warps for each slice of each
// expert.
#include "ops/gemm/gemv.cuh"

constexpr int WARPS_A_SLICE = TOP_K * K_WARPS;
static_assert(ROUTED && !GATED && THREADS == 32 * SLICES * WARPS_A_SLICE);

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    gemv_combine(GEMM_PARAMETERS, const float* topk_weights) {
  const Operands op = GEMM_OPERANDS;
  const int warp = warp_id(), token = blockIdx.y, row = token * TOP_K + warp % WARPS_A_SLICE / K_WARPS;
  const int expert = topk_ids[row], first_row = (blockIdx.x * SLICES + warp / WARPS_A_SLICE) * 16;

  float sums[1][4] = {};
  if (expert >= 0) {
    SliceStream<K_WARPS> stream = {op, expert, first_row, warp % K_WARPS};
    stream.start();
    const float weight = topk_weights[row];
    const auto factor = [&](int row) { return weight * op.weights[0].row_scale(expert, output_of(row)); };
    const float factors[2] = {factor(first_row + quad()), factor(first_row + quad() + 8)};
    pdl_wait();
    stream.sum_one_token(sums, row);
    sums[0][0] *= factors[0], sums[0][2] *= factors[1];
  } else {
    pdl_wait();
  }

  using Parts = float[SLICES * WARPS_A_SLICE][16];
  static_assert(sizeof(Parts) <= SHARED_BYTES);
  Parts& parts = *reinterpret_cast<Parts*>(shared_memory());
  if (quad_lane() == 0) parts[warp][quad()] = sums[0][0], parts[warp][quad() + 8] = sums[0][2];
  __syncthreads();
  const int channel = output_of(blockIdx.x * SLICES * 16 + threadIdx.x);
  if (threadIdx.x >= SLICES * 16 || channel >= N) return;
  float total = 0;
#pragma unroll
  for (int i = 0; i < WARPS_A_SLICE; ++i)
    total += parts[threadIdx.x / 16 * WARPS_A_SLICE + i][threadIdx.x % 16];
  reinterpret_cast<u16*>(output)[token * N + channel] = to_bf16_pair(total, 0);
}
