// The distinct experts that up to TOKENS tokens chose, in the order of their ids. Every CTA lists them for
// itself. Hidden channels pass from few_up.cu to few_down.cu by place in this list, and then by token.
#pragma once
#include "ops/gemm/gemm.cuh"

constexpr int PICKS = TOKENS * TOP_K;
constexpr int SHARED_PLACE = PICKS;  // the shared expert's hidden channels follow all others

struct Roster {
  u32 chosen[ceil_div(EXPERTS, 32)];
  int experts[PICKS];

  // A `__syncthreads` must come between this and `fill`.
  DEVICE void clear() {
    for (int i = threadIdx.x; i < ceil_div(EXPERTS, 32); i += THREADS) chosen[i] = 0;
  }

  DEVICE int place_of(int expert) const {
    int place = 0;
#pragma unroll
    for (int i = 0; i < ceil_div(EXPERTS, 32); ++i) place += __popc(chosen[i] & lanes_below(expert - 32 * i));
    return place;
  }

  DEVICE static int own_pick(const int* topk_ids, int tokens) {
    static_assert(PICKS <= THREADS);
    return threadIdx.x < tokens * TOP_K ? stream_4(topk_ids + threadIdx.x) : -1;
  }

  // For the whole CTA, with each thread's `own_pick`. Returns their number.
  DEVICE int fill(int expert) {
    if (expert >= 0) atomicOr(chosen + expert / 32, 1u << expert % 32);
    __syncthreads();
    if (expert >= 0) experts[place_of(expert)] = expert;
    __syncthreads();
    return place_of(EXPERTS);
  }
};

DEVICE int hidden_row(int place, int token) { return (place * TOKENS + token) * N; }
