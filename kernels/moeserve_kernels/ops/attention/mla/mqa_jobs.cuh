// The jobs and shared memory of mqa_wgmma.cu.
#pragma once
#include "ops/attention/mla/mqa.cuh"

constexpr int HEADS = 64, STRIPS = CHANNELS / 64, STAGES = 2;
constexpr int LOADERS = 2 * WARPGROUP;
// In jobs. While one warp rotates a job's results back, another may copy the angles of the job after next.
constexpr int KEPT_ANGLES = 4;

// A row's other strips are BF16, and are copied as they are.
template <RowFormat FORMAT>
constexpr int QUANTIZED_STRIPS = FORMAT.body_type == Element::BF16 ? 0 : FORMAT.body / 64;
constexpr bool COPIES = QUANTIZED_STRIPS<MAIN> < STRIPS || QUANTIZED_STRIPS<EXTRA> < STRIPS;

// FP4 takes one multiplication less to widen if tiles hold it over 2^8, which is exact. Other rows must
// follow.
template <RowFormat FORMAT>
constexpr bool SHRINKS =
    FORMAT.scale_type == (FORMAT.body_type == Element::E2M1 ? Element::E4M3 : Element::UE8M0);
constexpr bool SHRUNK = MAIN.body_type == Element::E2M1 && SHRINKS<MAIN> && SHRINKS<EXTRA> && !COPIES;
constexpr float GROWTH = SHRUNK ? 256 : 1;

// 64 rows of BF16 as strips of 64 channels, each a swizzled tile.
struct Rows {
  u8 strips[STRIPS][64 * 128];

  DEVICE uint4& chunk(u32 row, u32 channel) {
    return *reinterpret_cast<uint4*>(strips[channel / 64] + row * 128 + (channel / 8 ^ row) % 8 * 16);
  }
};

struct Shared {
  Rows queries, keys[STAGES];
  uint4 weights[4][WARPGROUP];  // as the scorer's threads hold them
  float4 factors[WARPGROUP];    // both rows' rescales, then this thread's part of their totals
  float masks[STAGES][KEYS];    // added to the scores
  float lses[HEADS];            // to the base 2
  float angles[KEPT_ANGLES][ROTATED ? ROTARY : 1];
  bool closes[STAGES];  // the tile is its job's last
  Ring<STAGES> ring;
  Ring<1> handed;
  u64 queries_copied;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == 2 * WARPGROUP + LOADERS && KEYS == 64);
static_assert(CHANNELS == VALUE_DIM || !(ROTATED || NORMED));

DEVICE int member() { return threadIdx.x % WARPGROUP; }

// The same, but what is computed from it cannot be hoisted out of a loop, where it would crowd the sums.
DEVICE u32 member_here() {
  u32 index = member();
  pin(index);
  return index;
}

// How many jobs are not split. Only clusters of two fill the card, so larger ones get no full wave.
DEVICE u32 whole_jobs(const Arguments& op) {
  const u32 jobs = op.tokens * HEAD_GROUPS;
  return SPLITS == 1 ? jobs : SPLITS == 2 ? jobs / gridDim.x * gridDim.x : 0;
}

// One of this block's jobs.
struct Job {
  u32 whole, turn = 0;

  DEVICE u32 place() const { return turn * gridDim.x + blockIdx.x; }

  DEVICE bool is_whole() const { return SPLITS == 1 || (SPLITS == 2 && place() < whole); }

  DEVICE u32 index() const { return is_whole() ? place() : whole + (place() - whole) / SPLITS; }

  DEVICE bool exists(const Arguments& op) const { return index() < op.tokens * HEAD_GROUPS; }

  DEVICE Job next() const { return {whole, turn + 1}; }

  DEVICE int token() const { return index() / HEAD_GROUPS; }

  DEVICE int first_head() const { return index() % HEAD_GROUPS * HEADS; }

  DEVICE float* angles(Shared& shared) const { return shared.angles[turn % KEPT_ANGLES]; }
};
