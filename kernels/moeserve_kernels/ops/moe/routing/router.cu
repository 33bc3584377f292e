// The router for up to 32 tokens in one launch: logits[tokens, N] = x[tokens, K] @ weights[N, K].T, then each
// token's top-k. Bound by latency.
//
// The first CTAs run a split-K GEMV, and post their partial logits to `mailbox`. Later CTAs have a warp for
// each token, which polls for its logits, chooses, and empties the mailbox for the next launch. CTAs start in
// order, so a polling one never keeps a posting one off the card.
//
// The last CTAs, if any, fetch blocks of the experts' weights into L2. They start beside the kernel ahead of
// the norm, and memory has little else to do from then until the routing is known.
#include "ops/gemm/gemv_bf16.cuh"
#include "ops/moe/routing/top_k.cuh"

constexpr int GEMV_CTAS = ceil_div(N, BLOCK_N) * SPLITS;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    router(const u8* x, int x_stride, int tokens, const u8* weights, const float* biases, const int* live,
           const int* given, Mailbox* mailboxes, int* topk_ids, float* topk_weights, const u8* blocks,
           int block_count, int block_bytes, int block_stride) {
  if (blockIdx.x < GEMV_CTAS) {
    static_assert(sizeof(Sums[K_WARPS]) <= SHARED_BYTES);
    auto& sums = *reinterpret_cast<Sums(*)[K_WARPS]>(shared_memory());
    sum_by_warp(sums, x, x_stride, tokens, weights, weights, [] { pdl_wait(); });
    for (int i = threadIdx.x; i < tokens * BLOCK_N; i += THREADS) {
      const int token = i / BLOCK_N, expert = first_output() + i % BLOCK_N;
      if (expert < EXPERTS + SHARED)
        post(place_of(mailboxes[token], split(), expert), total_of(sums, 0, token, i % BLOCK_N));
    }
    return;
  }

  if (const int first = GEMV_CTAS + ceil_div(tokens, CHOOSING_WARPS); blockIdx.x >= first) {
    if constexpr (CAPABILITY >= 90) {
      for (int i = blockIdx.x - first; i < block_count && threadIdx.x == 0; i += gridDim.x - first)
        prefetch_bulk(blocks + i * block_stride, block_bytes);
    }
    return;
  }

  const int token = (blockIdx.x - GEMV_CTAS) * CHOOSING_WARPS + warp_id();
  if (warp_id() >= CHOOSING_WARPS || token >= tokens) return;
  float bias[RUN];
  load_bias(bias, biases);
  pdl_wait();
  const bool routed = live[token];
  const Choice choice = route(mailboxes[token], bias, given ? given + token * TOP_K : nullptr);
  if (lane_id() < TOP_K + SHARED) {
    topk_ids[token * (TOP_K + SHARED) + lane_id()] = routed ? choice.expert : -1;
    topk_weights[token * (TOP_K + SHARED) + lane_id()] = routed ? choice.weight : 0;
  }
#pragma unroll
  for (auto& part : mailboxes[token]) {
#pragma unroll
    for (auto& words : part) words[lane_id()] = EMPTY;
  }
}
