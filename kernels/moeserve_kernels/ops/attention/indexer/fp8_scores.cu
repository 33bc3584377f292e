// The lightning indexer's scores from FP8 queries and FP8 keys of 128 channels (paged MQA logits).
//
// A block is one warpgroup. It keeps TOKENS x HEADS queries in shared memory as wgmma's B operand, and loads
// 64 keys at a time straight into the A operand's registers, so its loop has no barrier. The ReLU and the
// weighted sum over heads stay in registers, and run under the GEMM of the SM's other blocks. Decode is bound
// by reading the keys, and prefill by the tensor cores.
#include "runtime/cuda/common.cuh"

constexpr int DIM = 128, KEYS = 64, COLUMNS = TOKENS * HEADS;
// A thread holds two of every eight columns. These eight are RUN heads of each token, so that the sum over
// heads needs no shuffle from four tokens on.
constexpr int RUN = 8 / TOKENS;
constexpr int OWN = TOKENS == 8 ? 2 : 1;  // tokens that a thread sums for
static_assert(TOKENS * RUN == 8 && THREADS == WARPGROUP && COLUMNS * DIM <= SHARED_BYTES);

DEVICE int token_of(int column) { return column % 8 / RUN; }

DEVICE int head_of(int column) { return column / 8 * RUN + column % RUN; }

// A thread's part of keys `quad` and `quad + 8` of its warp's 16.
struct KeyFragments {
  uint4 halves[2][2];
  float scales[2];

  DEVICE void load(const u8* pages, i64 page_stride, const u32 (&rows)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u8* page = pages + rows[i] / PAGE_ROWS * page_stride;
      const uint4* record = reinterpret_cast<const uint4*>(page + rows[i] % PAGE_ROWS * DIM);
      halves[i][0] = record[quad_lane()], halves[i][1] = record[4 + quad_lane()];
      scales[i] = reinterpret_cast<const float*>(page + PAGE_ROWS * DIM)[rows[i] % PAGE_ROWS];
    }
  }
};

// Stores the channels in the order in which `KeyFragments` presents them to the tensor cores.
DEVICE void load_queries(const u8* queries, int tokens) {
#pragma unroll
  for (int i = 0; i < COLUMNS * 8 / THREADS; ++i) {
    const int column = i * THREADS / 8 + threadIdx.x / 8, chunk = threadIdx.x % 8;
    const u8* source = queries + (min(token_of(column), tokens - 1) * HEADS + head_of(column)) * DIM;
    const uint4 words = reinterpret_cast<const uint4*>(source)[chunk];
#pragma unroll
    for (int j = 0; j < 4; ++j)
      reinterpret_cast<u32*>(shared_memory() + swizzled(column, chunk / 4 * 4 + j))[chunk % 4] =
          word(words, j);
  }
  publish_shared();
  __syncthreads();
}

// totals[i][j] is the score of the thread's key i for its token j, before the key's scale.
DEVICE void score_tile(const KeyFragments& keys, const float (&weights)[COLUMNS / 4], float (&totals)[2][2]) {
  float products[COLUMNS / 2];
  u32 fragments[4][4];
#pragma unroll
  for (int step = 0; step < 4; ++step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) fragments[step][i] = word(keys.halves[i % 2][step / 2], step % 2 * 2 + i / 2);
    pin(fragments[step]);
  }
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < 4; ++step)
    wgmma_fp8(products, fragments[step], describe(shared_memory()) + 2 * step, step > 0);
  wgmma_commit();
  wgmma_wait<0>();
  pin(products);
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; ++i)
    totals[i / 2 % 2][i % 2] += fmaxf(products[i], 0.0f) * weights[i / 4 * 2 + i % 2];
  if constexpr (OWN == 1) {
#pragma unroll
    for (int i = 0; i < 2; ++i) totals[i][0] = sum_over<RUN / 2>(totals[i][0] + totals[i][1]);
  }
}

// Fills a row of `scores` for each token in [first, end) that sees more than ALL_KEPT entries. The tokens
// come in runs of `run`, which no block straddles. Blocks that differ in y take turns at the tiles of keys.
// A narrowed indexer leaves tokens of up to `dense` entries to a launch without `blocks`, and others to one
// with.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    fp8_scores(float* scores, i64 width, int first, const int* page_table, i64 table_stride, const int* slots,
               const int* positions, const int* blocks, int dense, int end, int run, const u8* queries,
               const float* query_scales, const float* head_weights, i64 weight_stride, const u8* pages,
               i64 page_stride) {
  const int tiles = ceil_div(run, TOKENS), run_start = first + blockIdx.x / tiles * run;
  const i64 base = run_start + blockIdx.x % tiles * TOKENS;
  const int tokens = min(min(run_start + run, end) - int(base), TOKENS);
  pdl_wait();
  // Lane i keeps the slot and the count of token i.
  const int slot = lane_id() < tokens ? slots[base + lane_id()] : 0;
  int count = lane_id() < tokens ? (positions[base + lane_id()] + 1) / RATIO : 0;
  if (LISTED && (count <= dense) == bool(blocks)) count = 0;
  if (blocks) count -= max(ceil_div(count, BLOCK) - LISTED, 0) * BLOCK, blocks += base * LISTED;
  if (slot == 0 || count <= ALL_KEPT) count = 0;
  const int first_key = blockIdx.y * KEYS, step = gridDim.y * KEYS;
  u32 waiting = __ballot_sync(ALL_LANES, count > first_key);
  if (!waiting) return;

  float weights[COLUMNS / 4];
#pragma unroll
  for (int i = 0; i < COLUMNS / 4; ++i) {
    const int column = i / 2 * 8 + 2 * quad_lane() + i % 2;
    const i64 token = base + min(token_of(column), tokens - 1);
    weights[i] =
        head_weights[token * weight_stride + head_of(column)] * query_scales[token * HEADS + head_of(column)];
  }
  load_queries(queries + base * HEADS * DIM, tokens);

  const int own_token = token_of(2 * quad_lane()), own_key = threadIdx.x / 32 * 16 + quad();
  float* own_scores = scores + (base - first + own_token) * width + own_key;
  while (waiting) {  // once for each sequence among the tokens
    const int sequence = __shfl_sync(ALL_LANES, slot, __ffs(waiting) - 1);
    const int served = slot == sequence ? count : 0, most = int(max_over<32>(float(served)));
    waiting &= ~__ballot_sync(ALL_LANES, slot == sequence);
    int limits[OWN];
#pragma unroll
    for (int j = 0; j < OWN; ++j) limits[j] = __shfl_sync(ALL_LANES, served, own_token + j);
    if (2 * quad_lane() % RUN) limits[0] = 0;  // another lane of the quad stores the same sum

    // Rows are looked up two tiles ahead, and keys are loaded one ahead.
    const int* own_pages = page_table + sequence * table_stride;
    u32 entries[2], found[2];
    const auto look_up = [&](int start) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        entries[i] = min(start + own_key + 8 * i, most - 1);
        if (LISTED && TOKENS == 1 && blocks)
          entries[i] = blocks[entries[i] / BLOCK] * BLOCK + entries[i] % BLOCK;
        found[i] = own_pages[entries[i] / PAGE_ROWS];
      }
    };
    KeyFragments next;
    const auto load_next = [&] {
      next.load(
          pages, page_stride,
          {found[0] * PAGE_ROWS + entries[0] % PAGE_ROWS, found[1] * PAGE_ROWS + entries[1] % PAGE_ROWS});
    };
    look_up(first_key), load_next(), look_up(first_key + step);
    for (int start = first_key; start < most; start += step) {
      const KeyFragments keys = next;
      if (start + step < most) load_next(), look_up(start + 2 * step);
      float totals[2][2] = {};
      score_tile(keys, weights, totals);
#pragma unroll
      for (int i = 0; i < 2 * OWN; ++i) {
        // -0 must tie with 0, and a sequence that has gone to NaN must still choose rows of its own.
        const float score = totals[i % 2][i / 2] * keys.scales[i % 2];
        if (start + own_key + i % 2 * 8 < limits[i / 2])
          own_scores[i / 2 * width + start + i % 2 * 8] = fabsf(score) > 0 ? score : 0.0f;
      }
    }
  }
}
