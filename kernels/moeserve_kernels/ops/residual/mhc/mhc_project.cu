// Multiplies the 4 streams by the next mix's 24 weights. With ADDS it first adds a sublayer's output to them.
//
// A split-K GEMM with stationary weights: a warp keeps those of 32 channels in registers, as two BF16 halves,
// and walks over groups of 8 tokens. Few tokens are bound by latency, and many by the streams' bytes.
#include "ops/residual/mhc/mhc.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int PITCH = 36;  // of a token's sums in shared memory, which spreads a warp's over the banks
constexpr int AHEAD = 4;   // groups that are on their way to L2, since registers hold only the next one

struct Inputs {
  Streams streams;
  Update update;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mhc_project(u16* streams, const u16* output, const float4* mix, const uint4* weights, float* parts,
                i64 tokens) {
  const int slice = blockIdx.x * WARPS + warp_id(), channel = slice * 32 + quad_lane() * 8;
  u32 w[STREAMS * 2][3][4];
#pragma unroll
  for (int i = 0; i < STREAMS * 2 * 3; ++i) {
    const uint4 v = stream_16(weights + (slice * STREAMS * 2 * 3 + i) * 32 + lane_id());
    u32* fragment = w[i / 3][i % 3];
    fragment[0] = v.x, fragment[1] = v.y, fragment[2] = v.z, fragment[3] = v.w;
  }
  pdl_wait();

  const bool adds = ADDS && output;
  const auto load = [&](i64 token) {
    Inputs in = {};
    if (token < tokens) in.streams.load(streams, token, channel);
    if (token < tokens && adds) in.update.load(output, mix, token, channel);
    return in;
  };

  const int step = gridDim.y * 8;
  Inputs next = load(blockIdx.y * 8 + quad());
  int buffer = 0;
  for (i64 first = blockIdx.y * 8; first < tokens; first += step, buffer ^= 1) {
    const i64 token = first + quad(), later = token + AHEAD * step;
    const Inputs in = next;
    next = load(token + step);
    if (later < tokens) {
      prefetch_to_l2(streams + (later * STREAMS + quad_lane()) * CHANNELS + slice * 32);
      if (adds && quad_lane() == 0) prefetch_to_l2(output + later * CHANNELS + slice * 32);
    }

    const Streams x = adds ? in.update.applied_to(in.streams) : in.streams;
    if (adds && token < tokens) x.store(streams, token, channel);
    float sums[3][4] = {}, squares = 0;
#pragma unroll
    for (int j = 0; j < STREAMS; ++j) {
      squares += squares_of(x.pairs[j]);
#pragma unroll
      for (int i = 0; i < 6; ++i)
        mma_bf16(sums[i % 3], w[2 * j + i / 3][i % 3], x.pairs[j][i / 3 * 2], x.pairs[j][i / 3 * 2 + 1]);
    }

    // Rows 8 to 15 of each tile are the low halves of rows 0 to 7.
    float* all = reinterpret_cast<float*>(shared_memory()) + buffer * WARPS * 8 * PITCH;
    float* own = all + threadIdx.x / 32 * 8 * PITCH;
#pragma unroll
    for (int i = 0; i < 6; ++i)
      own[(2 * quad_lane() + i % 2) * PITCH + i / 2 * 8 + quad()] =
          sums[i / 2][i % 2] + sums[i / 2][2 + i % 2];
    squares = quad_sum(squares);
    if (quad_lane() == 0) own[quad() * PITCH + LOGITS] = squares;
    __syncthreads();
#pragma unroll
    for (int row = threadIdx.x / 32; row < 8; row += WARPS) {
      if (lane_id() > LOGITS || first + row >= tokens) continue;
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) total += all[(warp * 8 + row) * PITCH + lane_id()];
      parts[((first + row) * gridDim.x + blockIdx.x) * PART + lane_id()] = total;
    }
  }
}
