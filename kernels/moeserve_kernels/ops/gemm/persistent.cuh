// The warp-specialised main loop of the GEMMs that go through shared memory. A persistent CTA walks over
// tiles of BLOCK_M tokens by SIDES runs of BLOCK_N outputs, in K blocks of 128. Without PERSISTENT it has one
// tile, whose K it splits with its SPLITS - 1 neighbours. A producer gathers inputs and bulk-copies
// weights into a ring of stages; two warpgroups multiply.
#pragma once
#include "ops/gemm/groups.cuh"
#include "ops/gemm/stream_k.cuh"

constexpr int TILE_OUTPUTS = GATED ? BLOCK_N : SIDES * BLOCK_N;
constexpr int COLUMN_TILES = (N + TILE_OUTPUTS - 1) / TILE_OUTPUTS;
// With swapped operands, a tile multiplies its own tokens only, rounded up to a multiple of this.
constexpr int HEIGHT_STEP = !(SWAP_AB && (ROUTED || BY_WARP)) ? BLOCK_M
                            : BLOCK_M <= (W4A8 ? 80 : 32)     ? 8
                                                              : 16;
constexpr int LOADERS = THREADS - 32 * MULTIPLYING_WARPS;  // the producer's threads
// The widest dense tiles lose a twentieth of their speed to gathering, so `Operands::x` is then a tensor map.
constexpr bool X_BY_TMA = !(ROUTED || SWAP_AB) && BLOCK_M == 128 && SIDES * BLOCK_N == 256;
// Neighbouring CTAs take this many row tiles of the same weights, so that L2 serves all but the first.
constexpr int BAND = 8;
// Up to this many rows for an average expert, weights are rarely read twice, so L2 need not keep them.
constexpr int ROWS_OF_ONE_TILE = 64;
// Whether a step takes longer the more rows it has, since arithmetic binds it and not the weights' bytes.
constexpr bool UNEVEN_STEPS = ROUTED && W4A8 && BLOCK_M > 64;
// An expert's tile takes long to find, so the producer lists those it found for the multiplying warps.
constexpr bool LISTS_TILES = ROUTED && SWAP_AB;
constexpr int LISTED_TILES = 16;

struct alignas(1024) Stage {
  u8 x[INPUT_BYTES][BLOCK_M * 128];
  u8 weights[SIDES][BLOCK_N * ROW_BYTES];

  // A warp's 16 outputs. With FP4, they are 1,024 bytes of codes and then their scales.
  DEVICE const u8* slice(int side, int warp) const { return weights[side] + warp * 16 * ROW_BYTES; }
};

// With swapped operands, the four scales that a lane needs of every 16 tokens lie together.
DEVICE int scale_slot(int token) {
  return SWAP_AB ? token / 16 * 16 + token % 8 / 2 * 4 + token % 16 / 8 * 2 + token % 2 : token;
}

struct alignas(SWAP_AB ? 16 : 4) StageScales {
  float x[BF16_MMA ? 1 : BLOCK_M], weights[SIDES];
};

// With STAGED, a tile's results pass through here: to leave by bulk stores, or to be quantised. Rows are
// padded against bank conflicts.
struct alignas(16) Staging {
  u16 rows[STAGED ? BLOCK_M : 1][STAGED ? TILE_OUTPUTS + (SWAP_AB ? 16 : 32) : 1];
};

struct Tile {
  int expert, first_rank, rows, first_output, first_block, end_block;

  // -1 past the tile's end.
  DEVICE int output_row(const Groups& groups, const Operands& op, int row) const {
    if (row >= rows) return -1;
    return ROUTED ? groups.member(op, expert, first_rank + row) : first_rank + row;
  }

  // Past the last panel the weights repeat, and the results are not stored.
  DEVICE int weight_row(int side) const { return min(output(side), PANELS * 128 - BLOCK_N); }

  DEVICE int output(int side) const { return first_output + (GATED ? 0 : side * BLOCK_N); }
};

constexpr int STAGES_THAT_FIT = (SHARED_BYTES / alignof(Stage) * alignof(Stage) - sizeof(Staging) -
                                 sizeof(Groups) - sizeof(Schedule) - LISTED_TILES * sizeof(Tile)) /
                                (sizeof(Stage) + sizeof(StageScales) + 16);
constexpr int STAGES = STAGES_THAT_FIT < 12 ? STAGES_THAT_FIT : 12;
// Each stage may hold a tile of its own, while one more is being stored and another awaits a stage.
static_assert(STAGES + 2 <= LISTED_TILES);

struct Shared {
  Stage stages[STAGES];
  Staging staging;
  Ring<STAGES> ring;
  StageScales scales[STAGES];
  Groups groups;
  Schedule schedule;
  Tile tiles[LISTED_TILES];
};

DEVICE int count_tiles(const Shared& shared, const Operands& op) {
  return ROUTED ? shared.groups.tile_ends[EXPERTS - 1] : ceil_div(op.tokens, BLOCK_M) * COLUMN_TILES;
}

// The time of a step of an expert with `count` rows, counted in rows. Widening the weights costs as much as
// many, and the shortest tiles wait for memory.
DEVICE int step_cost(int count) {
  constexpr int WIDENING = 64, FEWEST = 24;
  const int row_tiles = max(ceil_div(count, BLOCK_M), 1);
  return WIDENING + max(ceil_div(count, HEIGHT_STEP) * HEIGHT_STEP / row_tiles, FEWEST);
}

// For one warp. In a few waves of uneven tiles the CTAs end far apart, so this cuts all the steps into shares
// of equal cost instead. The waves stay if a share would be shorter than a tile, or if experts have many row
// tiles, whose weights only the CTAs of one wave can share in L2.
DEVICE void share_by_cost(Shared& shared, int tiles) {
  if (tiles > 2 * EXPERTS * COLUMN_TILES) return;
  int costs[Groups::RUN], steps[Groups::RUN], own = 0;
#pragma unroll
  for (int i = 0; i < Groups::RUN; ++i) {
    const int expert = lane_id() * Groups::RUN + i;
    const int count = expert < EXPERTS ? shared.groups.counts[expert] : 0;
    costs[i] = step_cost(count), steps[i] = ceil_div(count, BLOCK_M) * COLUMN_TILES * BLOCKS;
    own += costs[i] * steps[i];
  }
  int spent = running_sum(own);
  const int share = __shfl_sync(ALL_LANES, spent, 31) / CTAS;
  if (share < step_cost(BLOCK_M) * BLOCKS) return;
  // Each lane counts its experts' steps that lie ahead of the share's start, and of its end.
  int first = 0, end = 0;
#pragma unroll
  for (int i = Groups::RUN - 1; i >= 0; --i) {
    spent -= costs[i] * steps[i];
    const int start = blockIdx.x * share - spent;
    first += min(max(start, 0) / costs[i], steps[i]), end += min(max(start + share, 0) / costs[i], steps[i]);
  }
  first = __shfl_sync(ALL_LANES, running_sum(first), 31);
  end = blockIdx.x == CTAS - 1 ? tiles * BLOCKS : __shfl_sync(ALL_LANES, running_sum(end), 31);
  if (lane_id() == 0) shared.schedule = {ceil_div(end, BLOCKS) - first / BLOCKS, first, end, tiles, 0};
}

DEVICE int count_turns(const Shared& shared) { return PERSISTENT ? shared.schedule.turns : 1; }

// The tile of this CTA's turn `number`.
DEVICE Tile find_tile(const Shared& shared, const Operands& op, int number) {
  Tile tile = {};
  const int split = blockIdx.x % SPLITS;
  const Turn turn =
      PERSISTENT ? shared.schedule.turn(number)
                 : Turn{int(blockIdx.x / SPLITS), split * BLOCKS / SPLITS, (split + 1) * BLOCKS / SPLITS};
  int count = op.tokens, index = turn.tile;
  if (ROUTED) {
    tile.expert = shared.groups.expert_of(index);
    count = shared.groups.counts[tile.expert];
    index -= tile.expert ? shared.groups.tile_ends[tile.expert - 1] : 0;
  }
  int row_tile = 0, column = index, height = BLOCK_M;
  if (count > BLOCK_M) {
    const u32 row_tiles = ceil_div(count, BLOCK_M);
    const u32 band_start = index / (BAND * COLUMN_TILES) * BAND, within = index % (BAND * COLUMN_TILES);
    const u32 band = min(u32(BAND), row_tiles - band_start);
    column = within / band, row_tile = band_start + within - column * band;
    // Tiles of even height take even times, and so keep the CTAs in step.
    if (HEIGHT_STEP < BLOCK_M)
      height = (ceil_div(count, HEIGHT_STEP) + row_tiles - 1) / row_tiles * HEIGHT_STEP;
  }
  tile.first_rank = row_tile * height;
  tile.rows = min(height, count - tile.first_rank);
  tile.first_output = column * TILE_OUTPUTS;
  tile.first_block = turn.first_block, tile.end_block = turn.end_block;
  return tile;
}

// A copy, since a reference that is chosen at run time would move the operands to the stack.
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
  const int side = lane_id() % SIDES, stage = lane_id() / SIDES;
#pragma unroll 1
  for (int number = 0, taken = 0; taken < STAGES && number < count_turns(shared); ++number) {
    const Tile tile = find_tile(shared, op, number);
    if (LISTS_TILES && lane_id() == 0) shared.tiles[number] = tile;
    if (LISTS_TILES) __syncwarp();
    const Panel panel = Panel::of(weights_of(op, side), tile, side);
    const int block = tile.first_block + stage - taken;
    if (stage >= taken && stage < STAGES && block < tile.end_block)
      copy_weights(shared.stages[stage], op, side, panel, block, shared.ring.filled + stage);
    taken += tile.end_block - tile.first_block;
  }
}

// Rows past a tile's end are zeros, or whatever the stage held. Their sums touch no other row's and are never
// stored.
DEVICE void load_tiles(Shared& shared, const Operands& op, int warp) {
  constexpr int THREADS_A_ROW = 8, ROWS_A_PASS = LOADERS / THREADS_A_ROW, PASSES = BLOCK_M / ROWS_A_PASS;
  const int thread = threadIdx.x % LOADERS, row = thread / THREADS_A_ROW, chunk = thread % THREADS_A_ROW;
  // Where there are warps enough, each side has its own, so that its addresses are uniform.
  const int copier = LOADERS == 32 ? thread : warp, side = copier % SIDES;
  const bool copies_weights = copier < SIDES && (LOADERS == 32 || lane_id() == 0);
  const Weights weights = weights_of(op, side);
  Cursor<STAGES> at;
  int started = EARLY ? STAGES : 0;
#pragma unroll 1
  for (int number = 0; number < count_turns(shared); ++number) {
    const Tile tile = find_tile(shared, op, number);
    // This thread's arrival for the tile's first weights publishes it.
    if (LISTS_TILES && thread == 0 && started <= 0) shared.tiles[number % LISTED_TILES] = tile;
    const auto input_row = [&](int row) {
      return u32(tile.output_row(shared.groups, op, row)) / ROWS_PER_INPUT;
    };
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
    if (ROW_SCALED && warp < SIDES)
      prefetch_to_l1(weights.row_scales + tile.expert * (PANELS * 128) + tile.weight_row(side) +
                     lane_id() * (BLOCK_N / 32));

#pragma unroll 1
    for (int block = tile.first_block; block < tile.end_block; ++block, at.advance()) {
      u64* filled = shared.ring.await_empty(at);
      Stage& stage = shared.stages[at.stage];
      if (copies_weights) {
        if (started <= 0) copy_weights(stage, op, side, panel, block, filled);
        if (!FP4 && !BF16)
          copy_4(shared.scales[at.stage].weights + side, weights.block_scales + first_weight_scale + block);
      }
      if (EARLY) --started;
      if (X_BY_TMA && warp == SIDES && lane_id() == 0) {
        barrier_arrive_expecting(filled, sizeof(stage.x));
        copy_box(stage.x[0], op.x, tile.first_rank, (skipped + block) * 128, filled, false);
      }
      u32 first_chunk = block * INPUT_BYTES * 8, place = swizzled(row, chunk);
      pin(first_chunk),
          pin(place);  // else each pass gets its own addresses, for which there are no registers
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        if (X_BY_TMA || (LOADERS == 32 && pass * ROWS_A_PASS >= tile.rows)) break;
#pragma unroll
        for (int half = 0; half < INPUT_BYTES; ++half) {
          const u8* source = op.x + u64(chunks[pass] + first_chunk) * 16 + half * 128;
          const int skipped_rows = pass * ROWS_A_PASS;  // which also move the swizzle
          u8* target = stage.x[half] + (place ^ skipped_rows % 8 * 16) + skipped_rows * 128;
          copy_16(target, source, pass * ROWS_A_PASS < tile.rows - row);
        }
      }
      if (!BF16_MMA && thread < tile.rows)
        copy_4(shared.scales[at.stage].x + scale_slot(thread), op.x_scales + first_scale + block);
      barrier_arrive_after_copies(filled);
    }
  }
}

// Memory would idle from this kernel's last load to the first of `down`, so it fetches some of down's weights
// into L2. An expert has as many bytes there as in `gate`, and each CTA takes the place of its own last tile.
DEVICE void prefetch_down(const Shared& shared, const Operands& op) {
  constexpr int BLOCK_BYTES = 128 * ROW_BYTES, COUNT = 96 * 1024 / CTAS_PER_SM / BLOCK_BYTES;
  if (!op.down_weights || count_turns(shared) == 0) return;
  const Tile tile = find_tile(shared, op, count_turns(shared) - 1);
  const int block =
      Weights::first_block(tile.expert, tile.first_output) + (tile.first_block + lane_id()) % BLOCKS;
  if (lane_id() < min(COUNT, BLOCKS)) prefetch_bulk(op.down_weights + i64(block) * BLOCK_BYTES, BLOCK_BYTES);
}

// Supplied by the weight format: sums a tile's blocks, and stores the results or hands them over.
DEVICE void multiply_tile(Shared& shared, const Operands& op, const Tile& tile, int warp, Cursor<STAGES>& at);

// The K loop then need not hold the tile in registers.
DEVICE const Tile& parked(const Tile& tile, Tile& place) {
  __syncwarp();
  if (lane_id() == 0) place = tile;
  __syncwarp();
  return place;
}

DEVICE void run_gemm(const Operands& op) {
  static_assert(BLOCK_M <= LOADERS && STAGES >= 2 && sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int warp = warp_id();
  if (threadIdx.x == 32) shared.ring.init(LOADERS + SIDES + X_BY_TMA, MULTIPLYING_WARPS);
  if (!EARLY) pdl_wait();
  if (PERSISTENT && warp == 0) {
    if (ROUTED) shared.groups.fill(op, BLOCK_M, COLUMN_TILES), __syncwarp();
    const int tiles = count_tiles(shared, op);
    if (lane_id() == 0) shared.schedule.plan(tiles);
    if (UNEVEN_STEPS) share_by_cost(shared, tiles);
  }
  __syncthreads();
  if (EARLY && warp == 0) start_early(shared, op);
  if (EARLY) pdl_wait();

  if (warp >= MULTIPLYING_WARPS) {
    if constexpr (CTAS_PER_SM == 1) give_up_registers<40>();
    load_tiles(shared, op, warp - MULTIPLYING_WARPS);
    if (ROUTED && GATED && BLOCK_M <= 32 && warp == MULTIPLYING_WARPS) prefetch_down(shared, op);
  } else {
    if constexpr (CTAS_PER_SM == 1) take_registers<232>();
    Cursor<STAGES> at;
#pragma unroll 1
    for (int number = 0; number < count_turns(shared); ++number) {
      if constexpr (LISTS_TILES) {
        shared.ring.await_full(at);
        multiply_tile(shared, op, shared.tiles[number % LISTED_TILES], warp, at);
      } else {
        const Tile tile = find_tile(shared, op, number);
        multiply_tile(shared, op, PERSISTENT && SWAP_AB ? parked(tile, shared.tiles[warp]) : tile, warp, at);
      }
    }
  }
}

#define PERSISTENT_PARAMETERS GEMM_PARAMETERS, float4 *partial_sums, u32 *handed_over, const u8 *down_weights
#define PERSISTENT_OPERANDS with_extras(GEMM_OPERANDS, partial_sums, handed_over, down_weights)

DEVICE Operands with_extras(Operands op, float4* partial_sums, u32* handed_over, const u8* down_weights) {
  op.partial_sums = partial_sums, op.handed_over = handed_over, op.down_weights = down_weights;
  return op;
}
