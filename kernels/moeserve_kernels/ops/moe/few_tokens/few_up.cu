// Gate, up and SwiGLU for up to TOKENS tokens: of FP8 experts of width N, and of a BF16 shared one with its
// sigmoid gate. Bound by the weights' bytes. An expert is read once, however many tokens chose it.
//
// One CTA runs on each SM. While the router still works, each fetches a few of the shared expert's channels.
// Then they take turns at units of 16 channels of a routed expert. A warp always multiplies the same K
// blocks, so it keeps their inputs in registers.
#include "ops/gemm/gemv_ring.cuh"
#include "ops/moe/few_tokens/roster.cuh"

constexpr int WARP_BLOCKS = BLOCKS / WARPS, PIECES = 2 * WARP_BLOCKS;  // a warp's, of one unit
constexpr int OWN_CHANNELS = ceil_div(N, CTAS);                        // of the shared expert
static_assert(BLOCKS % WARPS == 0 && TOKENS <= WARPS && OWN_CHANNELS < 8 && !FP4 && !ROW_SCALED);

// Rows are padded against bank conflicts.
struct Shared {
  WarpRing rings[WARPS];
  u16 rows[2 * OWN_CHANNELS + 1][K + 16];  // the shared expert's gate, its sigmoid gate, and its up
  float sums[2][WARPS][TOKENS][32 + 4];    // of two units in turn
  Roster roster;
  u64 rows_filled;
};

// The warp's K blocks of the token in this quad's column.
struct Columns {
  Inputs blocks[WARP_BLOCKS];
  float scales[WARP_BLOCKS][2];  // of the two tokens whose sums this lane holds

  DEVICE static int channel(int block, int step) {
    return (block * WARPS + threadIdx.x / 32) * 128 + 16 * step + 4 * quad_lane();
  }

  DEVICE void load(const u16* x, int tokens) {
#pragma unroll
    for (int i = 0; i < 8 * WARP_BLOCKS; ++i) {
      const uint2 four = quad() < tokens ? stream_8(x + quad() * K + channel(i / 8, i % 8)) : uint2{};
      blocks[i / 8].pairs[i % 8 * 2] = four.x, blocks[i / 8].pairs[i % 8 * 2 + 1] = four.y;
    }
  }

  DEVICE void quantize() {
#pragma unroll
    for (int block = 0; block < WARP_BLOCKS; ++block) {
      const float scale = prepare_inputs(blocks[block].pairs);
#pragma unroll
      for (int i = 0; i < 2; ++i) scales[block][i] = __shfl_sync(ALL_LANES, scale, 8 * quad_lane() + 4 * i);
    }
  }
};

// A fragment of 16 rows by tokens, whose rows go to `first` and on.
DEVICE void put_sums(float (&sums)[TOKENS][32 + 4], int first, const float (&fragment)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (const int token = 2 * quad_lane() + i % 2; token < TOKENS)
      sums[token][first + i / 2 * 8 + quad()] = fragment[i];
  }
}

DEVICE float total_of(const Shared& shared, int turn, int token, int row) {
  return tree_sum<WARPS, TOKENS * (32 + 4)>(&shared.sums[turn % 2][0][token][row]);
}

// For one warp.
DEVICE void fetch_shared_rows(Shared& shared, const u16* gate, const u16* up, const u16* sigmoid_gate) {
  constexpr int ROWS = 2 * OWN_CHANNELS + 1;
  if (lane_id() == 0) barrier_init(&shared.rows_filled, ROWS);
  __syncwarp();
  if (const int row = lane_id(); row < ROWS) {
    const int channel = min(int(blockIdx.x) * OWN_CHANNELS + row % (OWN_CHANNELS + 1), N - 1);
    const u16* source = row == OWN_CHANNELS ? sigmoid_gate : (row < OWN_CHANNELS ? gate : up) + channel * K;
    barrier_arrive_expecting(&shared.rows_filled, 2 * K);
    copy_bulk(shared.rows[row], source, 2 * K, &shared.rows_filled, row != OWN_CHANNELS);
  }
}

// Warp t gets token t's hidden channels, one in each of its first lanes.
DEVICE float run_shared_rows(Shared& shared, const Columns& x, int warp) {
  const u16 *upper = shared.rows[min(quad(), OWN_CHANNELS)],
            *lower = shared.rows[OWN_CHANNELS + 1 + min(quad(), OWN_CHANNELS - 1)];
  float sums[4] = {};
  barrier_wait(&shared.rows_filled, 0);
#pragma unroll
  for (int i = 0; i < 8 * WARP_BLOCKS; ++i) {
    const uint2 a = *reinterpret_cast<const uint2*>(upper + Columns::channel(i / 8, i % 8));
    const uint2 b = *reinterpret_cast<const uint2*>(lower + Columns::channel(i / 8, i % 8));
    const u32* pairs = x.blocks[i / 8].pairs + i % 8 * 2;
    mma_bf16(sums, {a.x, b.x, a.y, b.y}, pairs[0], pairs[1]);
  }
  put_sums(shared.sums[1][warp], 0, sums);
  __syncthreads();
  const float total = total_of(shared, 1, warp % TOKENS, lane_id() % 16);
  const float logit = __shfl_sync(ALL_LANES, total, OWN_CHANNELS);
  return swiglu(total, __shfl_xor_sync(ALL_LANES, total, 8)) *
         fast_inverse(1 + fast_exp2(logit * -1.44269504f));
}

// Into L2, for few_down.cu: this CTA's share of the shared expert's last matrix.
DEVICE void prefetch_down(const u16* down) {
  constexpr int EACH = ceil_div(K * N, 64 * CTAS) * 64;
  const int first = blockIdx.x * EACH;
  if (first < K * N) prefetch_bulk(down + first, 2 * min(EACH, K * N - first));
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    few_up(const u16* x, int tokens, const int* topk_ids, const u8* w0, const float* s0, const u8* w1,
           const float* s1, const u16* shared_gate, const u16* shared_up, const u16* shared_down,
           const u16* sigmoid_gate, u16* hidden) {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int warp = warp_id();
  if (warp == 0) fetch_shared_rows(shared, shared_gate, shared_up, sigmoid_gate);
  if (threadIdx.x == 0) prefetch_down(shared_down);
  shared.roster.clear();
  WarpRing& ring = shared.rings[warp];
  ring.init();
  __syncthreads();
  pdl_wait();

  const int own_pick = Roster::own_pick(topk_ids, tokens);
  Columns columns;
  columns.load(x, tokens);
  const int experts = shared.roster.fill(own_pick);
  const int turns = ceil_div(max(experts * (N / 16) - int(blockIdx.x), 0), CTAS);
  const auto fetch = [&](int slot, u32 piece) {
    if (piece >= turns * PIECES) return;
    const u32 unit = piece / PIECES * CTAS + blockIdx.x;
    const u32 row = shared.roster.experts[unit / (N / 16)] * N + unit % (N / 16) * 16;
    const Weights weights = {piece % 2 ? w1 : w0, piece % 2 ? s1 : s0};
    ring.fetch(slot, Source::of(weights, BLOCKS, row, piece % PIECES / 2 * WARPS + warp));
  };
  if (lane_id() < DEPTH) fetch(lane_id(), lane_id());
  const float of_shared = run_shared_rows(shared, columns, warp);
  columns.quantize();
  if (const int channel = blockIdx.x * OWN_CHANNELS + lane_id();
      warp < tokens && lane_id() < OWN_CHANNELS && channel < N)
    hidden[hidden_row(SHARED_PLACE, warp) + channel] = to_bf16_pair(of_shared, 0);

  Cursor<DEPTH> at;
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
    float sums[2][4] = {};
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece, at.advance()) {
      float products[4];
      barrier_wait(ring.filled + at.stage, at.parity);
      ring.multiply(products, at.stage, columns.blocks[piece / 2]);
      pin(products);
      __syncwarp();  // the slot is free
      if (lane_id() == 0) fetch(at.stage, turn * PIECES + piece + DEPTH);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[piece % 2][i] += products[i] * columns.scales[piece / 2][i % 2];
    }
    put_sums(shared.sums[turn % 2][warp], 0, sums[0]), put_sums(shared.sums[turn % 2][warp], 16, sums[1]);
    __syncthreads();
    if (warp >= tokens) continue;
    const u32 unit = turn * CTAS + blockIdx.x;
    const float total = total_of(shared, turn, warp, lane_id());
    const u16 value = to_bf16_pair(swiglu(total, __shfl_xor_sync(ALL_LANES, total, 16)), 0);
    if (lane_id() < 16)
      hidden[hidden_row(unit / (N / 16), warp) + output_of(unit % (N / 16) * 16 + lane_id())] = value;
  }
}
