// Adds a sublayer's output to the 4 streams, and multiplies the new streams by the next mix's 24 weights.
//
// A split-K GEMM with stationary weights: a warp keeps those of 32 channels in registers, as two BF16 halves,
// and walks over groups of 8 tokens. Few tokens are bound by latency, and many by the streams' bytes.
//
// Constants: CHANNELS, THREADS, and LAGGING, under which it also collapses the streams by the old mix.
#include "runtime/cuda/common.cuh"

constexpr int STREAMS = 4, LOGITS = 24, WARPS = THREADS / 32;
constexpr int PITCH = 36;  // of a token's sums in shared memory, which spreads a warp's over the banks

// Eight channels of one token.
struct Inputs {
  uint4 streams[STREAMS], output;
  float4 mix[2 + STREAMS];
};

DEVICE float part(const float4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mhc_update(u16* streams, const u16* output, const float4* mix, const uint4* weights, float* parts,
               u16* merged, i64 tokens) {
  const int slice = blockIdx.x * WARPS + warp_id(), channel = slice * 32 + quad_lane() * 8;
  u32 w[STREAMS * 2][3][4];
#pragma unroll
  for (int i = 0; i < STREAMS * 2 * 3; ++i) {
    const uint4 v = stream_16(weights + (slice * STREAMS * 2 * 3 + i) * 32 + lane_id());
    u32* fragment = w[i / 3][i % 3];
    fragment[0] = v.x, fragment[1] = v.y, fragment[2] = v.z, fragment[3] = v.w;
  }
  pdl_wait();

  const auto load = [&](i64 token) {
    Inputs in = {};
    if (token >= tokens) return in;
#pragma unroll
    for (int i = 0; i < STREAMS; ++i)
      in.streams[i] = *reinterpret_cast<const uint4*>(streams + (token * STREAMS + i) * CHANNELS + channel);
    if (output) in.output = *reinterpret_cast<const uint4*>(output + token * CHANNELS + channel);
#pragma unroll
    for (int i = !LAGGING; i < 2 + STREAMS; ++i) in.mix[i] = mix[token * (2 + STREAMS) + i];
    return in;
  };

  Inputs next = load(blockIdx.y * 8 + quad());
  int buffer = 0;
  for (i64 first = blockIdx.y * 8; first < tokens; first += gridDim.y * 8, buffer ^= 1) {
    const i64 token = first + quad();
    const Inputs in = next;
    next = load(token + gridDim.y * 8);

    u32 updated[STREAMS][4], collapsed[4];
    float squares = 0;
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      float low = 0, high = 0;
#pragma unroll
      for (int j = 0; j < STREAMS; ++j) {
        float a = part(in.mix[1], j) * first_of(word(in.output, p));
        float b = part(in.mix[1], j) * second_of(word(in.output, p));
#pragma unroll
        for (int i = 0; i < STREAMS; ++i) {
          a += part(in.mix[2 + i], j) * first_of(word(in.streams[i], p));
          b += part(in.mix[2 + i], j) * second_of(word(in.streams[i], p));
        }
        updated[j][p] = output ? to_bf16_pair(a, b) : word(in.streams[j], p);
        a = first_of(updated[j][p]), b = second_of(updated[j][p]);
        squares += a * a + b * b;
        low += part(in.mix[0], j) * a, high += part(in.mix[0], j) * b;
      }
      collapsed[p] = to_bf16_pair(low, high);
    }
    float sums[3][4] = {};
#pragma unroll
    for (int j = 0; j < STREAMS; ++j) {
      const u32* x = updated[j];
      if (output && token < tokens)
        *reinterpret_cast<uint4*>(streams + (token * STREAMS + j) * CHANNELS + channel) = {x[0], x[1], x[2], x[3]};
#pragma unroll
      for (int i = 0; i < 6; ++i) mma_bf16(sums[i % 3], w[2 * j + i / 3][i % 3], x[i / 3 * 2], x[i / 3 * 2 + 1]);
    }
    if (LAGGING && token < tokens) {
      *reinterpret_cast<uint4*>(merged + token * CHANNELS + channel) = {collapsed[0], collapsed[1],
                                                                        collapsed[2], collapsed[3]};
    }

    // Rows 8 to 15 of each tile are the low halves of rows 0 to 7.
    float* all = reinterpret_cast<float*>(shared_memory()) + buffer * WARPS * 8 * PITCH;
    float* own = all + threadIdx.x / 32 * 8 * PITCH;
#pragma unroll
    for (int i = 0; i < 6; ++i)
      own[(2 * quad_lane() + i % 2) * PITCH + i / 2 * 8 + quad()] = sums[i / 2][i % 2] + sums[i / 2][2 + i % 2];
    squares = quad_sum(squares);
    if (quad_lane() == 0) own[quad() * PITCH + LOGITS] = squares;
    __syncthreads();
#pragma unroll
    for (int row = threadIdx.x / 32; row < 8; row += WARPS) {
      if (lane_id() > LOGITS || first + row >= tokens) continue;
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) total += all[(warp * 8 + row) * PITCH + lane_id()];
      parts[((first + row) * gridDim.x + blockIdx.x) * 32 + lane_id()] = total;
    }
  }
}
