// Makes a sublayer's input from the 4 streams: collapses them, normalises and quantises.
//
// Under LAGGING the weights that collapse them are the earlier mix's, and it first adds the last sublayer's
// output. Otherwise mhc_project.cu has added that, and the weights come from its split-K parts. The SPLITS
// blocks of a cluster share a token. Few tokens are bound by latency, and many by the streams' bytes.
#include "ops/residual/mhc/mhc.cuh"

constexpr int WARPS = CHANNELS / 8 / 32;  // of the cluster
static_assert(SPLITS * THREADS * 8 == CHANNELS && WARPS <= 32 && 4 * WARPS <= SHARED_BYTES);

// Each warp sums the first four logits by itself, which spares a barrier.
DEVICE float4 read_weights(const float* parts, int count, float4 scale, float4 bias) {
  float sums[STREAMS] = {}, squares = 0;
#pragma unroll
  for (int first = 0; first < CHANNELS / 64; first += 32) {
    if (first + lane_id() >= count) continue;
    const float* part = parts + (first + lane_id()) * PART;
    const float4 four = *reinterpret_cast<const float4*>(part);
    sums[0] += four.x, sums[1] += four.y, sums[2] += four.z, sums[3] += four.w, squares += part[LOGITS];
  }
  const float unit = rsqrtf(sum_over<32>(squares) / (STREAMS * CHANNELS) + NORM_EPS);
#pragma unroll
  for (int i = 0; i < STREAMS; ++i)
    sums[i] = sigmoid(sum_over<32>(sums[i]) * unit * element(scale, i) + element(bias, i)) + EPS;
  return {sums[0], sums[1], sums[2], sums[3]};
}

extern "C" __global__ void __launch_bounds__(THREADS)
#if __CUDA_ARCH__ == 900
    __cluster_dims__(SPLITS, 1, 1)
#endif
    mhc_read(u16* streams, const u16* output, const float4* mix, const float* parts, int num_parts,
             const float4* scale, const float4* bias, const float4* gains, u16* plain, u8* values,
             float* scales) {
  float* warp_squares = reinterpret_cast<float*>(shared_memory());
  const i64 token = blockIdx.x / SPLITS;
  const int channel = (blockIdx.x % SPLITS * THREADS + threadIdx.x) * 8;
  const float4 gain[2] = {gains[channel / 4], gains[channel / 4 + 1]}, own_scale = *scale, own_bias = *bias;
  pdl_trigger();
  if constexpr (SPLITS > 1) cluster_leave();  // a block must have started before others write to it
  pdl_wait();

  Streams x;
  x.load(streams, token, channel);
  const float4 read = LAGGING
                          ? mix[token * (2 + STREAMS)]
                          : read_weights(parts + token * num_parts * PART, num_parts, own_scale, own_bias);
  if (LAGGING && output) {
    Update update;
    update.load(output, mix, token, channel);
    x = update.applied_to(x);
  }
  u32 pairs[4];
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    float a = 0, b = 0;
#pragma unroll
    for (int i = 0; i < STREAMS; ++i)
      a += element(read, i) * first_of(x.pairs[i][p]), b += element(read, i) * second_of(x.pairs[i][p]);
    pairs[p] = to_bf16_pair(a, b);
  }
  const float squares = sum_over<32>(squares_of(pairs));
  if constexpr (SPLITS > 1) {
    if (lane_id() < SPLITS) write_to_cta(lane_id(), warp_squares + channel / 256, squares);
    cluster_sync();
  } else {
    if (lane_id() == 0) warp_squares[channel / 256] = squares;
    __syncthreads();
  }
  if (LAGGING && output) x.store(streams, token, channel);  // the barrier would have waited for these

  const float unit =
      rsqrtf(sum_over<32>(lane_id() < WARPS ? warp_squares[lane_id()] : 0) / CHANNELS + NORM_EPS);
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
  if (lane_id() % 16 == 0) scales[at / 128] = group_scale;
}
