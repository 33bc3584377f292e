// Both GEMMs of the experts in one launch, for a few rows of each. The hidden size is K and an expert's width
// is N. Bound by the weights' bytes, which stream without a pause between the two.
//
// Equal shares of the tiles take very unequal times, so CTAs draw tickets for them: first those of gate and
// up, then those of down. A tile of down waits only for its own expert's channels. Their tickets were drawn
// earlier, by CTAs that are running, so nothing can deadlock. The sums are those of swap_ab.cu.
#include "ops/gemm/swap_ab_mma.cuh"

constexpr int UP_TILES = N / 128, DOWN_TILES = K / 256;  // for every BLOCK_M rows of an expert
constexpr int DOWN_BLOCKS = N / 128, BLOCK_BYTES = 128 * ROW_BYTES;
static_assert(BLOCK_M == 16 && GATED && STAGED == FP8_INPUT && sizeof(Shared) <= SHARED_BYTES);
constexpr int PRODUCER = MULTIPLYING_WARPS, ANNOUNCER = PRODUCER + 1;  // the other two warps

// All zero between launches.
struct Progress {
  u32 tickets;
  alignas(128) u32 stored[EXPERTS];  // tiles of gate and up

  DEVICE u32 draw() { return lane_id() == 0 ? atomicAdd(&tickets, 1u) : 0; }
};

// The output of `Operands` is the hidden channels.
struct Down {
  Weights weights;
  u16* results;
};

// A tile's outputs count on from the hidden channels to the results of down.
DEVICE bool is_down(const Tile& tile) { return tile.first_output >= N; }

DEVICE Tile tile_of(const Groups& groups, u32 ticket) {
  const u32 later = ticket - groups.tile_ends[EXPERTS - 1] * UP_TILES;
  const bool down = int(later) >= 0;
  const int row_tile = down ? later / DOWN_TILES : ticket / UP_TILES;
  Tile tile = {groups.expert_of(row_tile)};
  tile.first_rank = (row_tile - (tile.expert ? groups.tile_ends[tile.expert - 1] : 0)) * BLOCK_M;
  tile.rows = min(BLOCK_M, groups.counts[tile.expert] - tile.first_rank);
  tile.first_output = down ? N + later % DOWN_TILES * 256 : ticket % UP_TILES * 128;
  tile.end_block = down ? DOWN_BLOCKS : BLOCKS;
  return tile;
}

// The weights of one side of a tile, and its first row among those of all experts.
struct Side {
  Weights weights;
  u32 row;

  DEVICE static Side of(const Operands& op, const Down& down, const Tile& tile, int side) {
    if (is_down(tile)) return {down.weights, u32(tile.expert * K + tile.first_output - N + side * 128)};
    return {weights_of(op, side), u32(tile.expert * N + tile.first_output)};
  }
};

// Rows past the tile's end keep whatever the stage held.
DEVICE void load_tile(Shared& shared, const Operands& op, const Down& down, const Progress& progress,
                      const Tile& tile, Tile& listed, Cursor<STAGES>& at) {
  const Side sides[2] = {Side::of(op, down, tile, 0), Side::of(op, down, tile, 1)};
  const auto input_row = [&](int row) {
    const u32 member = shared.groups.member(op, tile.expert, tile.first_rank + min(row, tile.rows - 1));
    return is_down(tile) ? member : member / TOP_K;
  };
  const int row = lane_id() / 8, chunk = lane_id() % 8;
  const u8* x = (is_down(tile) ? op.output : op.x) + 16 * chunk;
  u32 starts[BLOCK_M / 4];
#pragma unroll
  for (int pass = 0; pass < BLOCK_M / 4; ++pass)
    starts[pass] = input_row(4 * pass + row) * (is_down(tile) ? N * INPUT_BYTES : op.x_stride);
  const float* x_scales =
      (is_down(tile) ? op.output_scales : op.x_scales) + input_row(lane_id()) * tile.end_block;

#pragma unroll 1
  for (int block = 0; block < tile.end_block; ++block, at.advance()) {
    u64* filled = shared.ring.await_empty(at);
    Stage& stage = shared.stages[at.stage];
    if (lane_id() == 0) {
      if (block == 0) listed = tile;
      barrier_arrive_expecting(filled, sizeof(stage.weights));
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const Weights& weights = sides[side].weights;
        const u32 index = sides[side].row / 128 * tile.end_block + block;
        copy_bulk(stage.weights[side], weights.blocks + u64(index) * BLOCK_BYTES, BLOCK_BYTES, filled, true);
        if (!FP4) copy_4(shared.scales[at.stage].weights + side, weights.block_scales + index);
      }
    }
    if (is_down(tile) && block == 0)
      await_count(progress.stored + tile.expert,
                  ceil_div(shared.groups.counts[tile.expert], BLOCK_M) * UP_TILES);
#pragma unroll
    for (int pass = 0; pass < BLOCK_M / 4; ++pass) {
      if (4 * pass + row >= tile.rows) break;
#pragma unroll
      for (int half = 0; half < INPUT_BYTES; ++half)
        copy_16(stage.x[half] + swizzled(4 * pass + row, chunk),
                x + (starts[pass] + (block * INPUT_BYTES + half) * 128));
    }
    if (FP8_INPUT && lane_id() < tile.rows)
      copy_4(shared.scales[at.stage].x + scale_slot(lane_id()), x_scales + block);
    barrier_arrive_after_copies(filled);
    __syncwarp();
  }
}

DEVICE void produce(Shared& shared, const Operands& op, const Down& down, Progress& progress) {
  u32 drawn = progress.draw(), ticket;
  shared.groups.fill(op, BLOCK_M, 1);
  __syncwarp();
  const u32 tiles = shared.groups.tile_ends[EXPERTS - 1] * (UP_TILES + DOWN_TILES);
  Cursor<STAGES> at;
  u32 turn = 0;
#pragma unroll 1
  for (; (ticket = __shfl_sync(ALL_LANES, drawn, 0)) < tiles; drawn = progress.draw())
    load_tile(shared, op, down, progress, tile_of(shared.groups, ticket), shared.tiles[turn++ % LISTED_TILES],
              at);

  // A tile of down without rows ends the list.
  u64* filled = shared.ring.await_empty(at);
  if (lane_id() == 0) shared.tiles[turn % LISTED_TILES] = {.first_output = N}, barrier_arrive(filled);
  barrier_arrive(filled);
  // Each CTA draws one ticket too many, after its last wait.
  if (ticket != tiles + CTAS - 1) return;
  for (int expert = lane_id(); expert < EXPERTS; expert += 32) progress.stored[expert] = 0;
  progress.tickets = 0;
}

// A scale spans the channels of all the warps, so each token's are regrouped in shared memory.
DEVICE void quantize_staged(Shared& shared, const Operands& op, const Tile& tile) {
  const int token = threadIdx.x / 16, column = threadIdx.x % 16 * 8;
  named_wait(1, 32 * MULTIPLYING_WARPS);
  const uint4 staged = *reinterpret_cast<const uint4*>(shared.staging.rows[token] + column);
  named_wait(1, 32 * MULTIPLYING_WARPS);
  u16 quantized[4];
  const float scale = quantize_group<POWER_OF_TWO, 4>({staged.x, staged.y, staged.z, staged.w}, quantized);
  if (token >= tile.rows) return;
  const int start = tile.output_row(shared.groups, op, token) * N + tile.first_output;
  *reinterpret_cast<uint2*>(op.output + start + column) = {quantized[0] | u32(quantized[1]) << 16,
                                                           quantized[2] | u32(quantized[3]) << 16};
  if (column == 0) op.output_scales[start / 128] = scale;
}

// Once transposed, a lane holds four neighbouring outputs of a token.
DEVICE void store_tile(Shared& shared, const Operands& op, const Down& down, const Tile& tile,
                       const float (&totals)[SIDES][SUMS], const float (&row_scales)[SIDES][2], int warp) {
  const int column = output_of(warp * 16 + 2 * quad_lane());
#pragma unroll
  for (int i = 0; i < BLOCK_M / 8; ++i) {
    if (8 * i >= tile.rows) break;
    const int row = tile.output_row(shared.groups, op, 8 * i + quad());
    const auto store = [&](u16* outputs, const float (&values)[4]) {
      const uint2 four = {transpose_8x8(to_bf16_pair(values[0], values[1])),
                          transpose_8x8(to_bf16_pair(values[2], values[3]))};
      if (row >= 0) *reinterpret_cast<uint2*>(outputs + column) = four;
    };
    float sums[SIDES][4];
#pragma unroll
    for (int j = 0; j < 4 * SIDES; ++j)
      sums[j / 4][j % 4] = totals[j / 4][4 * i + j % 4] * row_scales[j / 4][j % 4 / 2];
    if (is_down(tile)) {
      u16* results = down.results + (row * K + tile.first_output - N);
      store(results, sums[0]), store(results + 128, sums[1]);
      continue;
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[0][j] = swiglu(sums[0][j], sums[1][j]);
    u16* hidden = reinterpret_cast<u16*>(op.output) + (row * N + tile.first_output);
    store(STAGED ? shared.staging.rows[8 * i + quad()] : hidden, sums[0]);
  }
  if (STAGED && !is_down(tile)) quantize_staged(shared, op, tile);
}

// The multiplying warps meet the announcer after each tile of gate and up, and once more to dismiss it.
DEVICE void meet_announcer() { named_wait(2, 32 * (MULTIPLYING_WARPS + 1)); }

// Counting a tile waits for its stores to land, which would stall the warps that made it.
DEVICE void announce(const Shared& shared, Progress& progress) {
#pragma unroll 1
  for (u32 turn = 0;; ++turn) {
    meet_announcer();
    const Tile& tile = shared.tiles[turn % LISTED_TILES];
    if (is_down(tile)) return;
    if (lane_id() == 0) count_up(progress.stored + tile.expert);
    __syncwarp();
  }
}

DEVICE void consume(Shared& shared, const Operands& op, const Down& down, int warp) {
  Cursor<STAGES> at;
  bool dismissed = false;
#pragma unroll 1
  for (u32 turn = 0;; ++turn) {
    shared.ring.await_full(at);
    const Tile tile = shared.tiles[turn % LISTED_TILES];
    if (is_down(tile) && !dismissed) meet_announcer(), dismissed = true;
    if (tile.rows == 0) return;
    float totals[SIDES][SUMS] = {}, row_scales[SIDES][2];
#pragma unroll
    for (int i = 0; i < 2 * SIDES; ++i) {
      const Side side = Side::of(op, down, tile, i / 2);
      row_scales[i / 2][i % 2] =
          side.weights.row_scale(0, side.row + output_of(warp * 16 + i % 2 * 8 + quad()));
    }
    multiply_steps(totals, shared, tile, warp, at);
    store_tile(shared, op, down, tile, totals, row_scales, warp);
    if (!is_down(tile)) meet_announcer();
  }
}

// `run_gemm` does not compile without it.
DEVICE void multiply_tile(Shared&, const Operands&, const Tile&, int, Cursor<STAGES>&) {}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    chained_gemms(GEMM_PARAMETERS, const u8* w2, const float* s2, const float* r2, u16* results,
                  Progress* progress) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Operands op = GEMM_OPERANDS;
  const Down down = {{w2, s2, r2}, results};
  const int warp = warp_id();
  if (threadIdx.x == 0) shared.ring.init(32 + 1, MULTIPLYING_WARPS);
  if (threadIdx.x == 32 && blockIdx.x < sizeof(Progress) / 128)
    prefetch_to_l2(reinterpret_cast<const u8*>(progress) + 128 * blockIdx.x);
  __syncthreads();
  pdl_wait();
  if (warp == PRODUCER) {
    produce(shared, op, down, *progress);
  } else if (warp == ANNOUNCER) {
    announce(shared, *progress);
  } else {
    consume(shared, op, down, warp);
  }
}
