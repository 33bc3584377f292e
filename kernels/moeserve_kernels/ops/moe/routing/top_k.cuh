// One warp scores a token's experts and takes the top k. The logits come from other CTAs of the same launch,
// in SPLITS parts, through a mailbox. A word is its own ready flag, so no fence is needed.
#pragma once
#include "runtime/cuda/common.cuh"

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

// Where an expert's logit goes. The shared expert's gate follows the last.
DEVICE u32* place_of(Mailbox& mailbox, int split, int expert) {
  return expert < EXPERTS ? &mailbox[split][expert % RUN][expert / RUN] : &mailbox[split][RUN][TOP_K];
}

DEVICE void post(u32* place, float logit) { store_relaxed(place, min(__float_as_uint(logit), EMPTY - 1)); }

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

DEVICE void load_bias(float (&bias)[RUN], const float* biases) {
#pragma unroll
  for (int i = 0; i < RUN; ++i) bias[i] = BIASED && exists(i) ? biases[lane_id() * RUN + i] : 0;
}

// Waits for a token's logits. Lane r gets its r-th expert, and lane TOP_K the shared one.
DEVICE Choice route(Mailbox& mailbox, const float (&bias)[RUN], const int* given) {
  float logits[RUN + SHARED], scores[RUN];
  receive(mailbox, logits);
#pragma unroll
  for (int i = 0; i < RUN; ++i) scores[i] = logits[i];
  score(scores);
  const Choice choice = given ? look_up(scores, given) : choose(scores, bias);
  return SHARED && lane_id() == TOP_K ? Choice{EXPERTS, sigmoid(logits[RUN + SHARED - 1])} : choice;
}
