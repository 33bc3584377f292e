// The warp-specialised main loop of the GEMMs that go through shared memory. A persistent CTA walks over
// tiles of BLOCK_M tokens by SIDES runs of BLOCK_N outputs, in K blocks of 128. SPLITS neighbouring CTAs
// split K. A producer warpgroup gathers inputs and bulk-copies weights into a ring of stages; two warpgroups
// multiply.
#pragma once
#include "ops/gemm/groups.cuh"

constexpr int TILE_OUTPUTS = GATED ? BLOCK_N : SIDES * BLOCK_N;
constexpr int COLUMN_TILES = (N + TILE_OUTPUTS - 1) / TILE_OUTPUTS;
constexpr int MULTIPLYING_WARPS = 8;
constexpr int SUMS = (SWAP_AB ? BLOCK_M : BLOCK_N) / 2;  // that a thread holds for each side
// Neighbouring CTAs take this many row tiles of the same weights, so that L2 serves all but the first.
constexpr int BAND = 8;
// Up to this many rows for an average expert, weights are rarely read twice, so L2 need not keep them.
constexpr int ROWS_OF_ONE_TILE = 64;

struct alignas(1024) Stage {
  u8 x[INPUT_BYTES][BLOCK_M * 128];
  u8 weights[SIDES][BLOCK_N * ROW_BYTES];
};

// For W4A8, the four scales that a lane needs of every 16 tokens lie together.
DEVICE int scale_slot(int token) {
  return W4A8 ? token / 16 * 16 + token % 8 / 2 * 4 + token % 16 / 8 * 2 + token % 2 : token;
}

struct alignas(W4A8 ? 16 : 4) StageScales {
  float x[BF16_MMA ? 1 : BLOCK_M], weights[SIDES];
};

// With STAGED, a tile's results pass through here: to leave by bulk stores, or to be quantised.
struct alignas(16) Staging {
  u16 rows[STAGED ? BLOCK_M : 1][STAGED ? TILE_OUTPUTS : 1];
};

constexpr int STAGES_THAT_FIT =
    (SHARED_BYTES / alignof(Stage) * alignof(Stage) - sizeof(Staging) - sizeof(Groups)) /
    (sizeof(Stage) + sizeof(StageScales) + 16);
constexpr int STAGES = STAGES_THAT_FIT < 12 ? STAGES_THAT_FIT : 12;

struct Shared {
  Stage stages[STAGES];
  Staging staging;
  Ring<STAGES> ring;
  StageScales scales[STAGES];
  Groups groups;
};

struct Tile {
  int expert, first_rank, rows, first_output;

  // -1 past the tile's end.
  DEVICE int output_row(const Shared& shared, const Operands& op, int row) const {
    if (row >= rows) return -1;
    return ROUTED ? shared.groups.member(op, expert, first_rank + row) : first_rank + row;
  }

  // Past the last panel the weights repeat, and the results are not stored.
  DEVICE int weight_row(int side) const { return min(output(side), PANELS * 128 - BLOCK_N); }

  DEVICE int output(int side) const { return first_output + (GATED ? 0 : side * BLOCK_N); }
};

// This CTA's K blocks of each tile.
DEVICE int first_step() { return blockIdx.x % SPLITS * BLOCKS / SPLITS; }

DEVICE int end_step() { return (blockIdx.x % SPLITS + 1) * BLOCKS / SPLITS; }

// Finds tile `index`, searching on from the expert of the last one. False once there are no more.
DEVICE bool find_tile(const Shared& shared, const Operands& op, int index, Tile& tile) {
  int count = op.tokens;
  if (ROUTED) {
    for (int passed = 32; passed == 32; tile.expert += passed) {
      const int expert = tile.expert + lane_id();
      passed = __popc(__ballot_sync(ALL_LANES, expert < EXPERTS && shared.groups.tile_ends[expert] <= index));
    }
    if (tile.expert == EXPERTS) return false;
    count = shared.groups.counts[tile.expert];
    index -= tile.expert ? shared.groups.tile_ends[tile.expert - 1] : 0;
  }
  const int row_tiles = ceil_div(count, BLOCK_M);
  if (index >= row_tiles * COLUMN_TILES) return false;
  const int band_start = index / (BAND * COLUMN_TILES) * BAND, within = index % (BAND * COLUMN_TILES);
  const int band = min(BAND, row_tiles - band_start), column = u32(within) / band;
  tile.first_rank = (band_start + within - column * band) * BLOCK_M;
  tile.rows = min(BLOCK_M, count - tile.first_rank);
  tile.first_output = column * TILE_OUTPUTS;
  return true;
}

template <typename Work>
DEVICE void for_each_tile(const Shared& shared, const Operands& op, Work work) {
  Tile tile = {};
  for (int index = blockIdx.x / SPLITS; find_tile(shared, op, index, tile); index += gridDim.x / SPLITS)
    work(tile);
}

// A copy, since a reference that is topk_ids at run time would move the operands to the stack.
DEVICE Weights weights_of(const Operands& op, int side) {
  return GATED && side ? op.weights[1] : op.weights[0];
}

// One side's weights of a tile.
struct Panel {
  const u8* start;
  int first_row;

  DEVICE static Panel of(const Weights& weights, const Tile& tile, int side) {
    return {BF16 ? weights.blocks : weights.rows(tile.expert, tile.weight_row(side)), tile.weight_row(side)};
  }
};

DEVICE void copy_weights(Stage& stage, const Operands& op, int side, Panel panel, int block, u64* filled) {
  barrier_arrive_expecting(filled, sizeof(stage.weights[0]));
  if constexpr (BF16) {
    for (int half = 0; half < 2; ++half)
      copy_box(stage.weights[side] + half * 128 * 128, panel.start, panel.first_row, (2 * block + half) * 128,
               filled);
  } else {
    const bool read_once = op.tokens <= ROWS_OF_ONE_TILE * EXPERTS / TOP_K;
    copy_bulk(stage.weights[side], panel.start + block * (128 * ROW_BYTES), sizeof(stage.weights[0]), filled,
              read_once);
  }
}

// Fills the ring with the first tiles' weights. Each lane of one warp starts one copy.
DEVICE void start_early(Shared& shared, const Operands& op) {
  const int side = lane_id() % SIDES, stage = lane_id() / SIDES, steps = end_step() - first_step();
  Tile tile = {};
  for (int index = blockIdx.x / SPLITS, taken = 0; taken < STAGES && find_tile(shared, op, index, tile);
       index += gridDim.x / SPLITS, taken += steps) {
    const Panel panel = Panel::of(weights_of(op, side), tile, side);
    if (stage >= taken && stage < min(taken + steps, STAGES))
      copy_weights(shared.stages[stage], op, side, panel, first_step() + stage - taken,
                   shared.ring.filled + stage);
  }
}

// Rows past a tile's end keep whatever the stage held. Their sums touch no other row's and are never stored.
DEVICE void load_tiles(Shared& shared, const Operands& op) {
  constexpr int THREADS_A_ROW = 8, ROWS_A_PASS = WARPGROUP / THREADS_A_ROW, PASSES = BLOCK_M / ROWS_A_PASS;
  const int thread = threadIdx.x % WARPGROUP, row = thread / THREADS_A_ROW, chunk = thread % THREADS_A_ROW;
  const int side = thread % SIDES;
  const Weights weights = weights_of(op, side);
  Cursor<STAGES> at;
  int started = EARLY ? STAGES : 0;
  for_each_tile(shared, op, [&](const Tile& tile) {
    const auto input_row = [&](int row) { return u32(tile.output_row(shared, op, row)) / ROWS_PER_INPUT; };
    const int skipped =
        INPUT_GROUPS > 1 ? tile.first_output / (N / INPUT_GROUPS) * BLOCKS : 0;  // K blocks of x
    u32 chunks[PASSES];  // counted in 16 bytes, to reach 64 GB
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
      chunks[pass] =
          input_row(row + pass * ROWS_A_PASS) * (op.x_stride / 16) + skipped * INPUT_BYTES * 8 + chunk;
    const u32 first_scale = BF16_MMA ? 0 : input_row(thread) * (INPUT_GROUPS * BLOCKS) + skipped;
    const u32 first_weight_scale = Weights::first_block(tile.expert, tile.weight_row(side));
    const Panel panel = Panel::of(weights, tile, side);

#pragma unroll 1
    for (int block = first_step(); block < end_step(); ++block, at.advance()) {
      u64* filled = shared.ring.await_empty(at);
      Stage& stage = shared.stages[at.stage];
      if (thread < SIDES) {
        if (started > 0) {
          --started;
        } else {
          copy_weights(stage, op, side, panel, block, filled);
        }
        if (!FP4 && !BF16)
          copy_4(shared.scales[at.stage].weights + side, weights.block_scales + first_weight_scale + block);
      }
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
#pragma unroll
        for (int half = 0; half < INPUT_BYTES; ++half) {
          const u8* source = op.x + u64(chunks[pass] + (block * INPUT_BYTES + half) * 8) * 16;
          u8* target = stage.x[half] + swizzled(row, chunk) + pass * ROWS_A_PASS * 128;
          if (row + pass * ROWS_A_PASS < tile.rows) copy_16(target, source);
        }
      }
      if (!BF16_MMA && thread < tile.rows)
        copy_4(shared.scales[at.stage].x + scale_slot(thread), op.x_scales + first_scale + block);
      barrier_arrive_after_copies(filled);
    }
  });
}

// Supplied by the weight format: sums one tile over all its blocks, and stores it.
DEVICE void multiply_tile(Shared& shared, const Operands& op, const Tile& tile, int warp, Cursor<STAGES>& at);

DEVICE void run_gemm(const Operands& op) {
  static_assert(STAGES >= 2 && sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int warp = warp_id();
  if (threadIdx.x == 32) shared.ring.init(WARPGROUP + SIDES, MULTIPLYING_WARPS);
  if (!EARLY) pdl_wait();
  if (ROUTED && warp == 0) shared.groups.fill(op, BLOCK_M, COLUMN_TILES);
  __syncthreads();
  if (EARLY && warp == 0) start_early(shared, op);
  if (EARLY) pdl_wait();

  if (warp >= MULTIPLYING_WARPS) {
    if constexpr (CTAS_PER_SM == 1) give_up_registers<40>();
    load_tiles(shared, op);
  } else {
    if constexpr (CTAS_PER_SM == 1) take_registers<232>();
    Cursor<STAGES> at;
    for_each_tile(shared, op, [&](const Tile& tile) { multiply_tile(shared, op, tile, warp, at); });
  }
}
