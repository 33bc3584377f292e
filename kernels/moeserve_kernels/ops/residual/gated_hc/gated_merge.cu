// For few tokens, in one launch: SiLU, the gates' up projection, and the gated sum of the streams.
//
// A CTA takes 16 channels of TOKENS tokens, with a warp for each of the 4 streams and each half of the RANK.
// It holds their weights in registers before the previous kernel ends, so only latency is left.
#include "runtime/cuda/common.cuh"

constexpr int STREAMS = 4, STEPS = RANK / 64;

struct Shared {
  uint4 activated[TOKENS][RANK / 8 + 4];  // padded, so that two tokens share no bank
  float2 logits[2][STREAMS][TOKENS][8];
};

// By one exponential and one reciprocal.
DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(fminf(x * -1.44269504f, 100))); }

DEVICE u32 silu_pair(float a, float b) { return to_bf16_pair(a * sigmoid(a), b * sigmoid(b)); }

// Four of one token's results of the down projection.
DEVICE float4 read_low(const u16* low, const float* partials, int tokens, i64 token, int column) {
  if (!FROM_PARTIALS) {
    const uint2 pairs = *reinterpret_cast<const uint2*>(low + token * OUTPUTS + column);
    return {first_of(pairs.x), second_of(pairs.x), first_of(pairs.y), second_of(pairs.y)};
  }
  float4 sum = {};
#pragma unroll
  for (int stream = 0; stream < STREAMS; ++stream) {
    const float* row = partials + (stream * tokens + token) * OUTPUTS;
    const float4 x = *reinterpret_cast<const float4*>(row + column);
    sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
  }
  return sum;
}

// `low` is [tokens, OUTPUTS]. If it comes as `partials` instead, its columns past RANK are written here.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    gated_merge(const u16* normed, u16* low, const float* partials, const u16* up, u16* merged, int tokens) {
  static_assert(THREADS == 64 * STREAMS && 8 * TOKENS <= THREADS && sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int stream = warp_id() / 2, half = warp_id() % 2, first_channel = 16 * blockIdx.x;
  const i64 first = blockIdx.y * TOKENS;
  const int count = min(int(tokens - first), TOKENS);
  const auto chunk = [&](int step) { return (half * STEPS + step) * 4 + quad_lane(); };
  uint4 weights[STEPS][2];  // neighbouring channels are rows `quad` and `quad + 8` of a tile
#pragma unroll
  for (int i = 0; i < 2 * STEPS; ++i) {
    const int row = stream * CHANNELS + first_channel + 2 * quad() + i % 2;
    weights[i / 2][i % 2] = stream_16(up + row * RANK + 8 * chunk(i / 2));
  }
  pdl_wait();

  const int own_token = threadIdx.x / 8, own_channel = first_channel + threadIdx.x % 8 * 2;
  u32 values[STREAMS] = {};
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) {
    const u16* own = normed + ((first + own_token) * STREAMS + i) * CHANNELS + own_channel;
    if (own_token < count) values[i] = *reinterpret_cast<const u32*>(own);
  }
  constexpr int FOURS = (FROM_PARTIALS ? OUTPUTS : RANK) / 4, ROUNDS = ceil_div(TOKENS * FOURS, THREADS);
  float4 lows[ROUNDS];
#pragma unroll
  for (int i = 0, item = threadIdx.x; i < ROUNDS; ++i, item += THREADS) {
    if (item < count * FOURS)
      lows[i] = read_low(low, partials, tokens, first + item / FOURS, item % FOURS * 4);
  }
#pragma unroll
  for (int i = 0, item = threadIdx.x; i < ROUNDS; ++i, item += THREADS) {
    if (item >= count * FOURS) break;
    const float4 x = lows[i];
    if (item % FOURS < RANK / 4) {
      reinterpret_cast<uint2*>(shared.activated[item / FOURS])[item % FOURS] = {silu_pair(x.x, x.y),
                                                                                silu_pair(x.z, x.w)};
    } else if (blockIdx.x == 0) {
      reinterpret_cast<uint2*>(low)[item] = {to_bf16_pair(x.x, x.y), to_bf16_pair(x.z, x.w)};
    }
  }
  __syncthreads();

#pragma unroll
  for (int octet = 0; octet < TOKENS; octet += 8) {  // what absent tokens left reaches only their own sums
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const uint4 x = shared.activated[octet + quad()][chunk(step)];
      const uint4 even = weights[step][0], odd = weights[step][1];
      mma_bf16(sums[0], {even.x, odd.x, even.y, odd.y}, x.x, x.y);
      mma_bf16(sums[1], {even.z, odd.z, even.w, odd.w}, x.z, x.w);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      shared.logits[half][stream][octet + 2 * quad_lane() + i][quad()] = {sums[0][i] + sums[1][i],
                                                                          sums[0][2 + i] + sums[1][2 + i]};
    }
  }
  __syncthreads();

  if (own_token >= count) return;
  float even = 0, odd = 0;
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) {
    const float2 a = shared.logits[0][i][own_token][threadIdx.x % 8];
    const float2 b = shared.logits[1][i][own_token][threadIdx.x % 8];
    even += first_of(values[i]) * sigmoid(a.x + b.x), odd += second_of(values[i]) * sigmoid(a.y + b.y);
  }
  *reinterpret_cast<u32*>(merged + (first + own_token) * CHANNELS + own_channel) = to_bf16_pair(even, odd);
}
