// The router for up to 32 tokens in one launch: logits[tokens, N] = x[tokens, K] @ weights[N, K].T, then each
// token's top-k. Bound by latency.
//
// The first CTAs run a split-K GEMV, and post their partial logits to `mailbox`. Later CTAs have a warp for
// each token, which polls for its logits, chooses, and empties the mailbox for the next launch. A word is its
// own ready flag, so no fence is needed. CTAs start in order, so a polling one never keeps a posting one off
// the card.
#include "ops/gemm/gemv_bf16.cuh"

constexpr int GEMV_CTAS = ceil_div(N, BLOCK_N) * SPLITS;
constexpr bool SHARED = N > EXPERTS;        // the next row is the shared expert's gate
constexpr int RUN = ceil_div(EXPERTS, 32);  // neighbouring experts that a lane scores
constexpr int LANES_A_GROUP = 32 / GROUPS;
constexpr u32 EMPTY = 0xFFFFFFFF;  // a NaN that arithmetic never gives
constexpr int LOWEST = -0x7FFFFFFF - 1;
enum { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

static_assert(TOP_GROUPS == GROUPS || (EXPERTS % 32 == 0 && 32 % GROUPS == 0));

using Mailbox = u32[SPLITS][RUN + SHARED][32];  // of one token

// Whether this lane has an i-th logit. The shared expert's goes to the lane that will store its weight.
DEVICE bool exists(int i) {
  return i == RUN ? lane_id() == TOP_K : EXPERTS % 32 == 0 || lane_id() * RUN + i < EXPERTS;
}

// Integers in the order of the floats. A warp finds their maximum in one instruction, NaN or not.
DEVICE int ordered(float x) {
  const int bits = __float_as_uint(x);
  return max(bits ^ (bits >> 31 & 0x7FFFFFFF), LOWEST + 1);
}

DEVICE float unordered(int key) { return __uint_as_float(key ^ (key >> 31 & 0x7FFFFFFF)); }

DEVICE int largest(const int (&keys)[RUN]) {
  int best = keys[0];
#pragma unroll
  for (int key : keys) best = max(best, key);
  return best;
}

DEVICE void receive(Mailbox& mailbox, float (&logits)[RUN + SHARED]) {
  bool missing;
  do {
    missing = false;
#pragma unroll
    for (int i = 0; i < RUN + SHARED; ++i) {
      logits[i] = 0;
#pragma unroll
      for (int part = 0; part < SPLITS; ++part) {
        const u32 bits = exists(i) ? load_relaxed(&mailbox[part][i][lane_id()]) : 0;
        missing |= bits == EMPTY, logits[i] += __uint_as_float(bits);
      }
    }
  } while (__ballot_sync(ALL_LANES, missing));
}

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(x * -1.44269504f)); }

// From logits, in place.
DEVICE void score(float (&x)[RUN]) {
  if constexpr (SCORING == SOFTMAX) {
    int keys[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) keys[i] = exists(i) ? ordered(x[i]) : LOWEST;
    const float peak = unordered(warp_max(largest(keys)));
    float sum = 0;
#pragma unroll
    for (int i = 0; i < RUN; ++i) sum += x[i] = exists(i) ? fast_exp2((x[i] - peak) * 1.44269504f) : 0;
    if (RENORMALIZE && !BIASED && TOP_GROUPS == GROUPS) return;  // the sum would cancel out
    const float inverse = __fdividef(1, sum_over<32>(sum));
#pragma unroll
    for (float& value : x) value *= inverse;
  } else {
#pragma unroll
    for (float& value : x) {
      value = SCORING == SIGMOID ? sigmoid(value)
                                 : sqrtf(fmaxf(value, 0) + log1pf(fast_exp2(fabsf(value) * -1.44269504f)));
    }
  }
}

// Whether this lane's group of experts is among the best. Ties go to the lower group.
DEVICE bool in_best_groups(const int (&keys)[RUN]) {
  int best = LOWEST, second = LOWEST;
  const auto admit = [&](int key) { second = max(second, min(best, key)), best = max(best, key); };
#pragma unroll
  for (int key : keys) admit(key);
#pragma unroll
  for (int distance = 1; distance < LANES_A_GROUP; distance *= 2) {
    const int others[2] = {__shfl_xor_sync(ALL_LANES, best, distance),
                           __shfl_xor_sync(ALL_LANES, second, distance)};
    admit(others[0]), admit(others[1]);
  }
  const int merit = TOP_TWO ? ordered(unordered(best) + unordered(second)) : best;
  int ahead = 0;
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    const int other = __shfl_sync(ALL_LANES, merit, group * LANES_A_GROUP);
    ahead += other > merit || (other == merit && group < lane_id() / LANES_A_GROUP);
  }
  return ahead < TOP_GROUPS;
}

DEVICE float gain(float sum) { return RENORMALIZE ? __fdividef(SCALE, sum + 1e-20f) : SCALE; }

struct Choice {
  int expert;
  float weight;
};

// Lane r gets the r-th given expert. Of one that is given twice, only the last stands.
DEVICE Choice look_up(const float (&scores)[RUN], const int* given) {
  const int expert = lane_id() < TOP_K ? given[lane_id()] : -1;
  bool stands = u32(expert) < EXPERTS;
#pragma unroll
  for (int rank = 1; rank < TOP_K; ++rank)
    stands &= __shfl_sync(ALL_LANES, expert, rank) != expert || rank <= lane_id();
  float weight = 0;
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    const float offered = __shfl_sync(ALL_LANES, scores[i], stands ? expert / RUN : 0);
    if (stands && expert % RUN == i) weight = offered;
  }
  return {stands ? expert : -1, weight * gain(sum_over<32>(weight))};
}

// Lane r gets the r-th best expert. Ties go to the lower index.
DEVICE Choice choose(const float (&scores)[RUN], const float (&bias)[RUN]) {
  int keys[RUN];
#pragma unroll
  for (int i = 0; i < RUN; ++i) keys[i] = exists(i) ? ordered(scores[i] + bias[i]) : LOWEST;
  if constexpr (TOP_GROUPS < GROUPS) {
    const bool kept = in_best_groups(keys);
#pragma unroll
    for (int& key : keys) key = kept ? key : LOWEST;
  }
  Choice choice = {};
  float sum = 0;
#pragma unroll
  for (int rank = 0; rank < TOP_K; ++rank) {
    const int own = largest(keys);
    Choice offer = {};
#pragma unroll
    for (int i = RUN - 1; i >= 0; --i) {
      if (keys[i] == own) offer = {i, scores[i]};
    }
    const u32 tied = __ballot_sync(ALL_LANES, own == warp_max(own));
    const bool wins = (tied & -tied) == 1u << lane_id();
#pragma unroll
    for (int i = 0; i < RUN; ++i) keys[i] = wins && i == offer.expert ? LOWEST : keys[i];
    const int winner = __ffs(tied) - 1;
    const Choice won = {winner * RUN + __shfl_sync(ALL_LANES, offer.expert, winner),
                        __shfl_sync(ALL_LANES, offer.weight, winner)};
    sum += won.weight;
    if (lane_id() == rank) choice = won;
  }
  choice.weight *= gain(sum);
  return choice;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    router(const u8* x, int x_stride, int tokens, const u8* weights, const float* biases, const int* live,
           const int* given, Mailbox* mailboxes, int* topk_ids, float* topk_weights) {
  if (blockIdx.x < GEMV_CTAS) {
    static_assert(sizeof(Sums[K_WARPS]) <= SHARED_BYTES);
    auto& sums = *reinterpret_cast<Sums(*)[K_WARPS]>(shared_memory());
    sum_by_warp(sums, x, x_stride, tokens, weights, weights, [] { pdl_wait(); });
    for (int i = threadIdx.x; i < tokens * BLOCK_N; i += THREADS) {
      const int token = i / BLOCK_N, expert = first_output() + i % BLOCK_N;
      const u32 bits = min(__float_as_uint(total_of(sums, 0, token, i % BLOCK_N)), EMPTY - 1);
      if (expert < EXPERTS) store_relaxed(&mailboxes[token][split()][expert % RUN][expert / RUN], bits);
      if (SHARED && expert == EXPERTS) store_relaxed(&mailboxes[token][split()][RUN][TOP_K], bits);
    }
    return;
  }

  const int token = (blockIdx.x - GEMV_CTAS) * CHOOSING_WARPS + warp_id();
  if (warp_id() >= CHOOSING_WARPS || token >= tokens) return;
  float bias[RUN], logits[RUN + SHARED], scores[RUN];
#pragma unroll
  for (int i = 0; i < RUN; ++i) bias[i] = BIASED && exists(i) ? biases[lane_id() * RUN + i] : 0;
  pdl_wait();
  const bool routed = live[token];
  receive(mailboxes[token], logits);
#pragma unroll
  for (int i = 0; i < RUN; ++i) scores[i] = logits[i];
  score(scores);
  Choice choice = given ? look_up(scores, given + token * TOP_K) : choose(scores, bias);
  if (SHARED && lane_id() == TOP_K) choice = {EXPERTS, sigmoid(logits[RUN + SHARED - 1])};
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
