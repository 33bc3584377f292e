// Down and the weighted sum for up to TOKENS tokens, of the experts that few_up.cu began. Bound by the
// weights' bytes. Its ring fills while that kernel still runs.
//
// A cluster takes 128 of the K outputs, and each of its CTAs one block of every expert's hidden channels. Two
// warpgroups multiply, and the last warp copies. wgmma's eight columns hold the tokens of two experts in
// turn. Sums have a fixed order.
#include "ops/moe/few_tokens/roster.cuh"

constexpr int STAGE_BYTES = 128 * 128, MULTIPLYING = 2 * WARPGROUP;
constexpr int SHARED_STAGES = 2;  // the shared expert's block comes first, in BF16
constexpr int PASSES = ceil_div(PICKS, MULTIPLYING / 8);
static_assert(THREADS == MULTIPLYING + 32 && TOKENS == 4 && TOKENS <= SPLITS && N == 128 * SPLITS &&
              !ROW_SCALED);

struct Shared {
  u8 stages[STAGES][STAGE_BYTES];
  u8 inputs[PICKS * TOKENS * 128], shared_inputs[SHARED_STAGES][8 * 128];
  float parts[2 * SPLITS][128];  // of the token that this CTA sums
  alignas(8) float factors[PICKS][TOKENS];
  Ring<STAGES> ring;
  Roster roster;
};

// Among the blocks of all experts' weights.
DEVICE int block_of(int expert) { return expert * (BLOCKS * SPLITS) + blockIdx.x; }

// One token's choice of one expert. Eight lanes quantise its block of hidden channels.
struct Pick {
  int place, token;  // the place is -1 for none
  float factor;
  uint4 channels[2];

  DEVICE void load(const u16* hidden) {
    const uint4* own =
        reinterpret_cast<const uint4*>(hidden + hidden_row(place, token)) + threadIdx.x % 8 * 2;
    if (place >= 0) channels[0] = own[0], channels[1] = own[1];
  }

  DEVICE void stage(Shared& shared) const {
    u32 pairs[8];
    u16 bytes[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) pairs[i] = word(channels[i / 4], i % 4);
    const float scale = quantize_group<POWER_OF_TWO>(pairs, bytes);
    if (place < 0) return;
    const auto four = [&](int i) { return bytes[2 * i] | u32(bytes[2 * i + 1]) << 16; };
    *reinterpret_cast<uint4*>(shared.inputs + swizzled(place * TOKENS + token, threadIdx.x % 8)) = {
        four(0), four(1), four(2), four(3)};
    shared.factors[place][token] = factor * scale;
  }
};

template <typename T>
DEVICE void zero(T& memory) {
  for (int i = threadIdx.x; i < sizeof(T) / 8; i += THREADS) reinterpret_cast<uint2*>(&memory)[i] = {};
}

// The warpgroup's half of the next stage. FP8 products start anew, since each block has scales of its own.
template <bool FP8>
DEVICE void multiply(float (&sums)[4], Shared& shared, Cursor<STAGES>& at, const u8* inputs, int warp) {
  const u64 a = describe(shared.stages[at.stage] + warp / 4 * 64 * 128), b = describe(inputs);
  shared.ring.await_full(at);
  pin(sums);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < 8; i += 2)
    FP8 ? wgmma_fp8(sums, a + i, b + i, i > 0) : wgmma_bf16(sums, a + i, b + i, true);
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
  shared.ring.release(at), at.advance();
}

// Sends each token's sums to the CTA of that number. Columns 4 to 7 add to 0 to 3.
DEVICE void send(float (&part)[128], const float (&sums)[4], bool shuffled) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x / 32 * 16 + i / 2 * 8 + quad();
    const float sum = sums[i] + __shfl_xor_sync(ALL_LANES, sums[i], 2);
    if (quad_lane() < 2) write_to_cta(2 * quad_lane() + i % 2, part + (shuffled ? output_of(row) : row), sum);
  }
}

// For the multiplying warps, once `hidden` is written. It begins at this CTA's block.
DEVICE void sum_block(Shared& shared, Pick (&picks)[PASSES], const u16* hidden, int tokens, int experts,
                      int warp) {
  if (const int token = threadIdx.x / 16, chunk = threadIdx.x % 16; token < tokens) {
    copy_16(shared.shared_inputs[chunk / 8] + swizzled(token, chunk % 8),
            hidden + hidden_row(SHARED_PLACE, token) + 8 * chunk);
  }
#pragma unroll
  for (Pick& pick : picks) pick.load(hidden);
#pragma unroll
  for (const Pick& pick : picks) pick.stage(shared);
  await_copies();
  publish_shared();
  named_wait(1, MULTIPLYING);

  Cursor<STAGES> at;
  float of_shared[4] = {}, totals[4] = {};
#pragma unroll
  for (const u8* inputs : shared.shared_inputs) multiply<false>(of_shared, shared, at, inputs, warp);
#pragma unroll 1
  for (int place = 0; place < experts; ++place) {
    const float2 factors = reinterpret_cast<const float2*>(shared.factors[place])[quad_lane() % 2];
    float products[4];
    multiply<true>(products, shared, at, shared.inputs + place / 2 * 8 * 128, warp);
    const bool own = quad_lane() / 2 == place % 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[i] += own ? products[i] * (i % 2 ? factors.y : factors.x) : 0;
  }
  send(shared.parts[blockIdx.x % SPLITS], totals, true);
  send(shared.parts[SPLITS + blockIdx.x % SPLITS], of_shared, false);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(SPLITS, 1, 1)
    few_down(const u16* hidden, int tokens, const int* topk_ids, const float* topk_weights, const u8* down,
             const float* scales, const __grid_constant__ TensorMap shared_down, u16* output) {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int panel = blockIdx.x / SPLITS, block = blockIdx.x % SPLITS, warp = warp_id();
  const int own_pick = Roster::own_pick(topk_ids, tokens);  // the routing is two kernels old
  if (threadIdx.x == 0) shared.ring.init(1, MULTIPLYING / 32);
  shared.roster.clear();
  zero(shared.inputs), zero(shared.shared_inputs), zero(shared.factors);
  __syncthreads();
  const int experts =
      __shfl_sync(ALL_LANES, shared.roster.fill(own_pick), 0);  // known to be uniform, for wgmma
  cluster_leave();  // a CTA's shared memory may be written only once it has started

  if (warp == MULTIPLYING / 32) {
    Cursor<STAGES> at;
#pragma unroll 1
    for (int place = -SHARED_STAGES; place < experts && lane_id() == 0; ++place, at.advance()) {
      const i64 index = block_of(shared.roster.experts[max(place, 0)]);
      u64* filled = shared.ring.await_empty(at);
      barrier_arrive_expecting(filled, STAGE_BYTES);
      if (place < 0) {
        const int byte = 128 * (SHARED_STAGES * (block + 1) + place);
        copy_box(shared.stages[at.stage], &shared_down, 128 * panel, byte, filled);
      } else {
        copy_bulk(shared.stages[at.stage], down + index * STAGE_BYTES, STAGE_BYTES, filled, true);
      }
    }
    __syncwarp();
  } else {
    Pick picks[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int index = (pass * MULTIPLYING + threadIdx.x) / 8;
      const int expert = index < tokens * TOP_K ? topk_ids[index] : -1;
      picks[pass] = {-1, index / TOP_K};
      if (expert < 0) continue;
      picks[pass].place = shared.roster.place_of(expert);
      picks[pass].factor = topk_weights[index] * scales[block_of(expert)];
    }
    pdl_wait_alone();
    sum_block(shared, picks, hidden + 128 * block, tokens, experts, warp);
  }
  cluster_sync();
  if (block < tokens && threadIdx.x < 128) {
    const float total = tree_sum<2 * SPLITS, 128>(shared.parts[0] + threadIdx.x);
    output[block * K + 128 * panel + threadIdx.x] = to_bf16_pair(total, 0);
  }
}
