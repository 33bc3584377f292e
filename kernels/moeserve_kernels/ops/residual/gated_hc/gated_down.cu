// For up to 8 tokens, in one launch: the residual sum, each stream's RMSNorm, and the down projection.
//
// A CTA takes 16 outputs over one stream's CHANNELS, and holds their weights in registers before the previous
// kernel ends, so only latency is left. Each CTA sums the stream for itself, and the norm's factor is applied
// after the GEMV. gated_merge.cu adds up the four streams' partial results.
#include "runtime/cuda/common.cuh"

constexpr int STREAMS = 4, TOKENS = 8, AT_ONCE = 4, WARPS = THREADS / 32;

struct Shared {
  uint4 inputs[TOKENS][THREADS + 4];  // padded, so that two tokens share no bank
  float sums[WARPS][TOKENS][16 + 4], squares[TOKENS][WARPS];
};

// A thread's eight channels.
struct Channels {
  float x[8];

  DEVICE explicit Channels(uint4 pairs) {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = i % 2 ? second_of(word(pairs, i / 2)) : first_of(word(pairs, i / 2));
  }

  template <typename Change>
  DEVICE uint4 rounded(Change change) const {
    const auto pair = [&](int i) { return to_bf16_pair(change(x[i], i), change(x[i + 1], i + 1)); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
};

// `update` may be null. `partials` is [STREAMS, tokens, OUTPUTS].
extern "C" __global__ void __launch_bounds__(THREADS)
    gated_down(const uint4* streams, const uint4* update, const u16* logits, int logit_stride, int tokens,
               const float4* gains, const uint4* down, uint4* added, uint4* normed, float* partials) {
  static_assert(CHANNELS == 8 * THREADS && OUTPUTS > 16 * (TOKENS - 1) && sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int stream = blockIdx.x, first_output = 16 * blockIdx.y, warp = warp_id();
  const auto place = [&](int row, int chunk) { return (row * STREAMS + stream) * THREADS + chunk; };
  pdl_trigger();
  uint4 weights[8][2];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int row = min(first_output + i % 2 * 8 + quad(), OUTPUTS - 1);
    weights[i / 2][i % 2] = stream_16(down + place(row, 32 * warp + i / 2 * 4 + quad_lane()));
  }
  const float4 low = gains[2 * place(0, threadIdx.x)], high = gains[2 * place(0, threadIdx.x) + 1];
  const float gain[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  pdl_wait();

  uint4 own = {};  // the CTAs of row i also store token i
#pragma unroll 1
  for (int first = 0; first < tokens; first += AT_ONCE) {
    uint4 rows[AT_ONCE] = {}, updates[AT_ONCE] = {};
    u32 own_logits[AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (first + i >= tokens) continue;
      rows[i] = streams[place(first + i, threadIdx.x)];
      if (!update) continue;
      updates[i] = update[(first + i) * THREADS + threadIdx.x];
      own_logits[i] = logits[(first + i) * logit_stride + stream];
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (first + i >= tokens) break;
      const float share = __fdividef(2, 1 + fast_exp2(fminf(first_of(own_logits[i]) * -1.44269504f, 100)));
      const Channels more(updates[i]);
      const uint4 sum = Channels(rows[i]).rounded([&](float x, int j) { return fmaf(share, more.x[j], x); });
      if (first + i == blockIdx.y) own = sum;
      float squares = 0;
      shared.inputs[first + i][threadIdx.x] = Channels(sum).rounded([&](float x, int j) {
        squares = fmaf(x, x, squares);
        return x * gain[j];
      });
      squares = sum_over<32>(squares);
      if (lane_id() == 0) shared.squares[first + i][warp] = squares;
    }
  }
  __syncwarp();

  float sums[2][4] = {};
#pragma unroll
  for (int step = 0; step < 8; ++step) {  // what absent tokens left there reaches only their own sums
    const uint4 x = shared.inputs[quad()][32 * warp + 4 * step + quad_lane()];
    const uint4 upper = weights[step][0], lower = weights[step][1];
    mma_bf16(sums[0], {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
    mma_bf16(sums[1], {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    shared.sums[warp][2 * quad_lane() + i % 2][i / 2 * 8 + quad()] = sums[0][i] + sums[1][i];
  __syncthreads();

  const auto shrink = [&](int token) {
    float squares = 0;
#pragma unroll
    for (float part : shared.squares[token]) squares += part;
    return rsqrtf(squares * (1.0f / CHANNELS) + EPS);
  };
  for (int i = threadIdx.x; i < 16 * tokens; i += THREADS) {
    float total = 0;
#pragma unroll
    for (int part = 0; part < WARPS; ++part) total += shared.sums[part][i / 16][i % 16];
    if (const int output = first_output + i % 16; output < OUTPUTS)
      partials[(stream * tokens + i / 16) * OUTPUTS + output] = total * shrink(i / 16);
  }
  if (const int token = blockIdx.y; token < tokens) {
    const float factor = shrink(token);
    added[place(token, threadIdx.x)] = own;
    normed[place(token, threadIdx.x)] =
        Channels(own).rounded([&](float x, int j) { return x * factor * gain[j]; });
  }
}
