// Causal attention over paged keys. A work item is 128 rows: consecutive tokens times one key head's queries.
// One warpgroup loads; two own 64 rows each and take turns at the tensor cores, so that one's softmax runs
// under the other's products. Key tiles start at fixed positions, so a row's result does not depend on the
// chunking.
#include "runtime/cuda/common.cuh"

constexpr int ROWS = 128, KEYS = DIM > 128 ? 64 : 128, STAGES = DIM > 128 ? 2 : 3;
constexpr int TILES_ACROSS = DIM / 64, SHARING = HEADS / KV_HEADS;
constexpr float NO_SCORE = -1e30f;

using KeyTile = u8[TILES_ACROSS][KEYS * 128];

struct Shared {
  u8 queries[TILES_ACROSS][ROWS * 128];
  KeyTile keys[STAGES], values[STAGES];
  Ring<1> query_ring;
  Ring<STAGES> key_ring, value_ring;
};

struct Operands {
  const u16 *queries, *cache;
  const int* page_table;
  int table_stride;
  const int *slots, *lengths, *starts;  // without `starts`, each sequence has `width` queries
  int sequences, width, blocks;
  u8* output;
  float* output_scales;
};

struct Item {
  int sequence, kv_head;
  int start, past;      // the sequence's first token on the token axis, and that token's position
  int first_row, rows;  // within the sequence
  int keys;

  DEVICE int tiles() const { return max(ceil_div(keys, KEYS), 1); }

  DEVICE int position(int row) const { return past + (first_row + row) / SHARING; }

  DEVICE i64 offset(int row) const {
    const u32 flat = first_row + row;
    return (i64(start + flat / SHARING) * HEADS + kv_head * SHARING + flat % SHARING) * DIM;
  }
};

// Sequence s owns the blocks from (its first row / ROWS + s) on, which leaves room for its partial one.
DEVICE Item find_item(const Operands& op, int index) {
  Item item = {.kv_head = index % KV_HEADS};
  int block = op.blocks - 1 - index / KV_HEADS, count = op.width;
  if (op.starts) {
    const int origin = op.starts[0];
    item.sequence = -1;
    for (int begun = 32; begun == 32; item.sequence += begun) {
      const int s = item.sequence + 1 + lane_id();
      begun = __popc(__ballot_sync(
          ALL_LANES, s < op.sequences && (op.starts[s] - origin) * SHARING / ROWS + s <= block));
    }
    item.start = op.starts[item.sequence];
    count = op.starts[item.sequence + 1] - item.start;
    block -= (item.start - origin) * SHARING / ROWS + item.sequence;
  } else {
    const int blocks_each = ceil_div(op.width * SHARING, ROWS);
    item.sequence = block / blocks_each, item.start = item.sequence * op.width, block %= blocks_each;
  }
  item.past = op.lengths[item.sequence] - count;
  item.first_row = block * ROWS;
  item.rows = min(ROWS, count * SHARING - item.first_row);
  item.keys = item.position(item.rows - 1) + 1;
  return item;
}

// Items come longest first, and are dealt back and forth over the blocks, which evens out their work.
template <typename Work>
DEVICE void for_each_item(const Operands& op, Work work) {
  for (int round = 0; round * gridDim.x < op.blocks * KV_HEADS; ++round) {
    const int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= op.blocks * KV_HEADS) return;
    const Item item = find_item(op, index);
    if (item.rows > 0) work(item);
  }
}

// Rows past the end become zeros: unwritten cache may hold NaN, which a zero weight would not remove.
DEVICE void load_items(Shared& shared, const Operands& op) {
  constexpr int PAGES = (KEYS + PAGE - 1) / PAGE, HALF_PAGE = KV_HEADS * PAGE * DIM;
  const int row = threadIdx.x % WARPGROUP / 8, chunk = threadIdx.x % 8;
  Cursor<1> query_at;
  Cursor<STAGES> at;
  for_each_item(op, [&](const Item& item) {
    const int* page_row = op.page_table + i64(op.slots[item.sequence]) * op.table_stride;
    const u16* head = op.cache + (item.kv_head * PAGE + row) * DIM + chunk * 8;
#pragma unroll 1
    for (int first = 0; first < item.tiles() * KEYS; first += KEYS, at.advance()) {
      int pages[PAGES];
#pragma unroll
      for (int i = 0; i < PAGES; ++i)
        pages[i] = first + i * PAGE < item.keys ? page_row[first / PAGE + i] : 0;
      const auto load = [&](Ring<STAGES>& ring, KeyTile& tile, const u16* origin) {
        u64* filled = ring.await_empty(at);
#pragma unroll
        for (int key = 0; key < KEYS; key += 16) {
          const u16* source = origin + i64(pages[key / PAGE]) * (2 * HALF_PAGE) + key % PAGE * DIM;
#pragma unroll
          for (int i = 0; i < TILES_ACROSS; ++i) {
            copy_16(tile[i] + key * 128 + swizzled(row, chunk), source + 64 * i,
                    first + key + row < item.keys);
          }
        }
        barrier_arrive_after_copies(filled);
      };
      load(shared.key_ring, shared.keys[at.stage], head + first % PAGE * DIM);
      if (first == 0) {
        u64* filled = shared.query_ring.await_empty(query_at);
#pragma unroll 1
        for (int r = row; r < (item.rows > 64 ? ROWS : 64); r += 16) {
          const u16* source = op.queries + item.offset(min(r, item.rows - 1)) + chunk * 8;
#pragma unroll
          for (int i = 0; i < TILES_ACROSS; ++i)
            copy_16(shared.queries[i] + swizzled(r, chunk), source + 64 * i, r < item.rows);
        }
        barrier_arrive_after_copies(filled);
        query_at.advance();
      }
      load(shared.value_ring, shared.values[at.stage], head + HALF_PAGE + first % PAGE * DIM);
    }
  });
}

// The running softmax of a lane's two rows. Totals are summed over the quad only at the end.
struct Softmax {
  float peak[2] = {NO_SCORE, NO_SCORE}, total[2] = {}, fade[2];

  // Turns a tile's scores into weights. `visible` counts the keys of this tile that each row sees.
  DEVICE void weigh(float (&scores)[KEYS / 2], const int (&visible)[2], bool masked) {
    if (masked) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) {
        if (i / 4 * 8 + i % 2 >= visible[i % 4 / 2] - 2 * quad_lane())
          scores[i] = __uint_as_float(0xFF800000);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = scores[2 * half];
#pragma unroll
      for (int i = 1; i < KEYS / 4; ++i) highest = fmaxf(highest, scores[i / 2 * 4 + 2 * half + i % 2]);
      highest = fmaxf(peak[half], quad_max(highest) * SCALE);
      fade[half] = fast_exp2(peak[half] - highest);
      peak[half] = highest;
      float sum = 0;
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i) {
        float& score = scores[i / 2 * 4 + 2 * half + i % 2];
        score = fast_exp2(fmaf(score, SCALE, -highest));
        sum += score;
      }
      total[half] = fmaf(total[half], fade[half], sum);
    }
  }
};

DEVICE void start_scores(float (&scores)[KEYS / 2], const Shared& shared, int group, int stage) {
  pin(scores);
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < DIM / 16; ++step) {
    const u64 queries = describe(shared.queries[0] + group * 64 * 128) + step / 4 * (ROWS * 8) + step % 4 * 2;
    wgmma_bf16(scores, queries, describe(shared.keys[stage][0]) + step / 4 * (KEYS * 8) + step % 4 * 2,
               step > 0);
  }
  wgmma_commit();
}

DEVICE void start_mixing(float (&mixed)[DIM / 2], u32 (&weights)[KEYS / 16][4], const KeyTile& values) {
  pin(mixed);
  pin(weights);
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step) {
    wgmma_bf16<true>(mixed, weights[step], describe(values[0], sizeof(values[0])) + step * 16 * 8, true);
  }
  wgmma_commit();
}

template <int PAIRS = FP8_OUTPUT ? 16 : 8>
DEVICE void store_rows(const Operands& op, const Item& item, int row, const float (&mixed)[DIM / 2],
                       const Softmax& softmax) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float share = __frcp_rn(fmaxf(quad_sum(softmax.total[half]), 1e-30f));
    const bool live = row + 8 * half < item.rows;
#pragma unroll
    for (int first = 0; first < DIM; first += 8 * PAIRS) {
      const i64 start = item.offset(row + 8 * half) + first;
      u32 pairs[PAIRS];
#pragma unroll
      for (int i = 0; i < PAIRS; ++i) {
        pairs[i] = to_bf16_pair(mixed[first / 2 + 4 * i + 2 * half] * share,
                                mixed[first / 2 + 4 * i + 2 * half + 1] * share);
      }
#pragma unroll
      for (int i = 0; i < PAIRS; i += 4) transpose_in_quad(pairs + i);
      if constexpr (FP8_OUTPUT) {
        store_fp8_group<POWER_OF_TWO>(op.output, op.output_scales, start, pairs, live);
      } else if (live) {
        store_bf16(reinterpret_cast<u16*>(op.output) + start, pairs, 8 * PAIRS);
      }
    }
  }
}

struct Places {
  Cursor<1> query;
  Cursor<STAGES> key, value;
};

DEVICE void skip_item(Shared& shared, const Item& item, Places& at) {
  shared.query_ring.await_full(at.query), shared.query_ring.release(at.query), at.query.advance();
  for (int tile = 0; tile < item.tiles(); ++tile, at.key.advance(), at.value.advance()) {
    shared.key_ring.await_full(at.key), shared.key_ring.release(at.key);
    shared.value_ring.await_full(at.value), shared.value_ring.release(at.value);
  }
}

// Tile j's scores are computed, and weighed, while tile j - 1's values are mixed in.
DEVICE void attend(Shared& shared, const Operands& op, const Item& item, int warp, Places& at) {
  const int group = warp / 4, row = warp * 16 + quad(), tiles = item.tiles();
  const int seen[2] = {item.position(row) + 1, item.position(row + 8) + 1},
            seen_by_all = item.position(warp * 16) + 1;
  const bool taking_turns = item.rows > 64;
  float scores[KEYS / 2], mixed[DIM / 2] = {};
  u32 weights[KEYS / 16][4];
  Softmax softmax;
  const auto weigh = [&](int tile) {
    pin(scores);
    shared.key_ring.release(at.key), at.key.advance();
    if (tile == tiles - 1) shared.query_ring.release(at.query), at.query.advance();
    softmax.weigh(scores, {seen[0] - tile * KEYS, seen[1] - tile * KEYS}, (tile + 1) * KEYS > seen_by_all);
  };
  const auto round_weights = [&] {
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) weights[i / 4][i % 4] = to_bf16_pair(scores[2 * i], scores[2 * i + 1]);
  };
  const auto finish_mixing = [&] {
    wgmma_wait<0>();
    pin(mixed);
    shared.value_ring.release(at.value), at.value.advance();
  };

  shared.query_ring.await_full(at.query);
  shared.key_ring.await_full(at.key);
  start_scores(scores, shared, group, at.key.stage);
  wgmma_wait<0>();
  weigh(0);
  round_weights();
#pragma unroll 1
  for (int tile = 1; tile < tiles; ++tile) {
    shared.key_ring.await_full(at.key);
    shared.value_ring.await_full(at.value);
    if (taking_turns) named_wait(1 + group, 2 * WARPGROUP);
    start_scores(scores, shared, group, at.key.stage);
    start_mixing(mixed, weights, shared.values[at.value.stage]);
    if (taking_turns) named_arrive(2 - group, 2 * WARPGROUP);
    wgmma_wait<1>();
    weigh(tile);
    pin(scores);
    finish_mixing();
#pragma unroll
    for (int i = 0; i < DIM / 2; ++i) mixed[i] *= softmax.fade[i % 4 / 2];
    round_weights();
  }
  shared.value_ring.await_full(at.value);
  start_mixing(mixed, weights, shared.values[at.value.stage]);
  finish_mixing();
  store_rows(op, item, row, mixed, softmax);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    hopper_prefill(const u16* queries, const u16* cache, const int* page_table, int table_stride,
                   const int* slots, const int* lengths, const int* starts, int sequences, int width,
                   int blocks, u8* output, float* output_scales) {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  const Operands op = {queries, cache,     page_table, table_stride, slots,  lengths,
                       starts,  sequences, width,      blocks,       output, output_scales};
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int warp = warp_id();
  if (threadIdx.x == 0)
    shared.query_ring.init(WARPGROUP, 8), shared.key_ring.init(WARPGROUP, 8),
        shared.value_ring.init(WARPGROUP, 8);
  __syncthreads();
  pdl_wait();

  if (warp >= 8) {
    give_up_registers<56>();
    load_items(shared, op);
  } else {
    take_registers<224>();
    if (warp >= 4) named_arrive(1, 2 * WARPGROUP);  // the first turn is the other warpgroup's
    Places at;
    for_each_item(op, [&](const Item& item) {
      warp / 4 * 64 < item.rows ? attend(shared, op, item, warp, at) : skip_item(shared, item, at);
    });
    if (warp < 4) named_wait(1, 2 * WARPGROUP);  // takes up the last turn offered
  }
}
