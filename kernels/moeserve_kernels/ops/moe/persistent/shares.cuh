// Lets the CTAs of a launch wait for each other without the risk of deadlock.
//
// The work is cut into one share for each CTA, which claims it as it starts. If some do not start, because
// other work holds their SMs, the running ones adopt their shares. So every wait is for a running CTA.
#pragma once
#include "runtime/cuda/common.cuh"

struct Shares {
  u32 unclaimed;  // the value of a claim that nobody has made in this launch
  int count;      // 0 if this CTA came so late that its share was adopted
  u8 numbers[CTAS];

  static_assert(CTAS <= 256);

  // Alternates from one launch to the next.
  DEVICE int parity() const { return unclaimed / 2 % 2; }

  // For one thread, ahead of `pdl_wait`. Each launch adds two to a claim, and an odd one is adopted.
  DEVICE void claim(u32* claims) {
    const u32 before = atomicAdd(claims + blockIdx.x, 2u);
    count = before % 2 == 0, numbers[0] = blockIdx.x;
    unclaimed = count ? before : atomicAdd(claims + blockIdx.x, ~0u);
  }

  // For one warp, after `pdl_wait`. Returns once every share is claimed or adopted.
  DEVICE void call_roll(u32* claims) {
    for (int polls = 0;; ++polls) {
      int absent = -1;
#pragma unroll
      for (int first = 0; first < CTAS; first += 32) {
        const int share = min(first + lane_id(), CTAS - 1);
        if (load_relaxed(claims + share) == unclaimed) absent = share;
      }
      if ((absent = warp_max(absent)) < 0) return;
      if (polls >= PATIENCE && lane_id() == 0 &&
          atomicCAS(claims + absent, unclaimed, unclaimed + 1) == unclaimed)
        numbers[count++] = absent;
    }
  }
};
