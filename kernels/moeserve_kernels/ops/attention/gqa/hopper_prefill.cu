// Causal prefill attention over a paged cache, after FlashAttention-3. Heads have 64, 128 or 256 channels.
//
// A persistent CTA takes items of 128 query rows. One warpgroup loads; two own 64 rows each and take turns at
// the tensor cores (ping-pong), so that one's softmax runs under the other's wgmma, which bounds the kernel.
// Key tiles start at fixed positions, so a row's result does not depend on the chunking.
// With SPARSE the keys are gathered from the item's `Unions`, and each row masks those it did not choose.
#include "ops/attention/gqa/prefill_items.cuh"
#include "ops/attention/gqa/tile_softmax.cuh"

constexpr int STAGES = DIM > 128 || FP8_CACHE ? 2 : 3, TILES_ACROSS = DIM / 64;
constexpr int NARROW_STAGES = DIM > 128 ? 2 : 4;  // for FP8 tiles on their way to being widened
constexpr int LOADER_REGISTERS = FP8_CACHE && DIM <= 128 ? 88 : 56;
// BF16 weights have the range to try a row's old peak first, and to do the rare tile again that outgrows it.
// Wider heads lack the registers, and their softmax is hidden anyway.
constexpr bool KEEPS_PEAKS = !FP8_CACHE && DIM <= 128;
// A lane's weights that are worked out while the last tile's are still in use. Kept scores leave less room.
constexpr int EARLY = KEEPS_PEAKS ? KEYS / 4 : KEYS / 2;

using Softmax = TileSoftmax<KEYS>;
using KeyTile = u8[TILES_ACROSS][KEYS * 128];

struct Shared {
  u8 queries[TILES_ACROSS][ROWS * 128];
  KeyTile keys[STAGES], values[STAGES];
  uint4 narrow[NARROW_STAGES][FP8_CACHE ? KEYS * DIM / 16 : 1];
  Ring<1> query_ring;
  Ring<STAGES> key_ring, value_ring;
  u64 narrow_filled[NARROW_STAGES];
  Ring<2> item_ring;
  int items[2];
};

struct Operands {
  const u16* queries;
  const u8* cache;
  const TensorMap* cache_rows;
  const int* page_table;
  int table_stride;
  Sequences sequences;
  u32* tickets;
  Unions unions;
  const u16* gates;
  int gate_stride;
  float score_scale, value_scale;
  u8* output;
  float* output_scales;
};

DEVICE int tiles_of(const Item& item) { return max(ceil_div(item.keys, KEYS), 1); }

DEVICE i64 offset_of(const Item& item, int row) { return (item.token(row) * HEADS + item.head(row)) * DIM; }

// A CTA that is free takes the next item, and each sequence's come longest first. A launch draws as many
// tickets as it has items, which brings their counter back to 0.
template <typename Work>
DEVICE void for_each_item(Shared& shared, const Operands& op, bool draws, Work work) {
  const int blocks = op.sequences.blocks, count = blocks * KV_HEADS;
  Cursor<2> at;
  for (int index = blockIdx.x; index < count; at.advance()) {
    Item item = find_item(op.sequences, blocks - 1 - index / KV_HEADS, index % KV_HEADS);
    if (SPARSE && item.rows > 0) {  // positions now count the gathered keys
      const int gathered = op.unions.keys[item.block];
      item.past += gathered - item.keys, item.keys = gathered;
    }
    if (item.rows > 0) work(item);
    if (draws) {
      u64* filled = shared.item_ring.await_empty(at);
      shared.items[at.stage] = gridDim.x + atomicInc(op.tickets, count - 1);
      barrier_arrive(filled);
    }
    shared.item_ring.await_full(at);
    index = __shfl_sync(ALL_LANES, shared.items[at.stage], 0);
    shared.item_ring.release(at);
  }
}

// Where a loading thread finds its part of a tile: 16 bytes in every 64 channels of every STEP-th key.
struct TileSource {
  static constexpr int LANES = FP8_CACHE ? 4 : 8, STEP = WARPGROUP / LANES;
  static constexpr bool BY_ROW = SPARSE || PAGE < STEP;  // a step of keys may span pages
  static constexpr int SPAN = BY_ROW ? STEP : PAGE < KEYS ? PAGE : KEYS, RUN = SPARSE ? Unions::BLOCK : PAGE;

  const u8* head;
  int present, runs[KEYS / SPAN];

  DEVICE static int row() { return threadIdx.x % WARPGROUP / LANES; }

  DEVICE static int chunk() { return threadIdx.x % LANES; }

  // `index` names the sequence's pages, or the item's blocks.
  DEVICE TileSource(const Operands& op, const Item& item, const int* index, int first)
      : head(op.cache + (item.kv_head * PAGE + (BY_ROW ? 0 : first % PAGE + row())) * ROW_BYTES +
             chunk() * 16),
        present(item.keys - first) {
#pragma unroll
    for (int i = 0; i < KEYS / SPAN; ++i) {
      const int key = i * SPAN + (BY_ROW ? row() : 0);
      runs[i] = key < present ? index[u32(first + key) / RUN] : 0;
    }
  }

  // Rows past the end become zeros: unwritten cache may hold NaN, which a zero weight would not remove.
  template <typename Destination>
  DEVICE void copy(bool values, u64* filled, Destination destination) const {
#pragma unroll
    for (int key = 0; key < KEYS; key += STEP) {
      const u32 run = runs[key / SPAN], page = run / (PAGE / RUN);
      const int within = BY_ROW ? run % (PAGE / RUN) * RUN + row() % RUN : key % PAGE;
      const u8* source = head + (2 * i64(page) + values) * HALF_PAGE_BYTES + within * ROW_BYTES;
#pragma unroll
      for (int i = 0; i < TILES_ACROSS; ++i)
        copy_16(destination(key, i), source + 16 * LANES * i, key + row() < present);
    }
    barrier_arrive_after_copies(filled);
  }
};

struct Loader {
  Shared& shared;
  const Operands& op;
  Cursor<1> query_at;
  Cursor<STAGES> at;
  Cursor<NARROW_STAGES> fetch_at, widen_at;

  DEVICE void load_queries(const Item& item) {
    const int chunk = threadIdx.x % 8;
    u64* filled = shared.query_ring.await_empty(query_at);
#pragma unroll 1
    for (int row = threadIdx.x % WARPGROUP / 8; row < (item.rows > 64 ? ROWS : 64); row += 16) {
      const u16* source = op.queries + offset_of(item, min(row, item.rows - 1)) + chunk * 8;
#pragma unroll
      for (int i = 0; i < TILES_ACROSS; ++i)
        copy_16(shared.queries[i] + swizzled(row, chunk), source + 64 * i, row < item.rows);
    }
    barrier_arrive_after_copies(filled);
    query_at.advance();
  }

  // `copy` fills one tile, of keys or of values, and arrives at its barrier.
  template <typename Copy>
  DEVICE void load_tiles(const Item& item, int first, Copy copy) {
    copy(false, shared.key_ring.await_empty(at), shared.keys[at.stage]);
    if (first == 0) load_queries(item);
    copy(true, shared.value_ring.await_empty(at), shared.values[at.stage]);
    at.advance();
  }

  // A box is 64 channels of one page's keys, and takes a thread.
  DEVICE void load_by_tma(const Item& item, const int* pages, int first) {
    constexpr int SPAN = PAGE < KEYS ? PAGE : KEYS;
    const int box = threadIdx.x % WARPGROUP, key = box / TILES_ACROSS * SPAN, across = box % TILES_ACROSS;
    const int page = key < KEYS ? pages[u32(first + key) / PAGE] : 0;
    load_tiles(item, first, [&](bool values, u64* filled, KeyTile& tile) {
      box == 0 ? barrier_arrive_expecting(filled, sizeof(tile)) : barrier_arrive(filled);
      const int row = ((2 * page + values) * KV_HEADS + item.kv_head) * PAGE + u32(first + key) % PAGE;
      if (key < KEYS) copy_box(tile[across] + key * 128, op.cache_rows, row, across * 128, filled, false);
    });
  }

  // TMA cannot gather rows, nor leave out those past the sequence's end.
  DEVICE void load_bf16(const Item& item, const int* index) {
#pragma unroll 1
    for (int first = 0; first < tiles_of(item) * KEYS; first += KEYS) {
      if (!SPARSE && first + KEYS <= item.length) {
        load_by_tma(item, index, first);
        continue;
      }
      const TileSource source(op, item, index, first);
      load_tiles(item, first, [&](bool values, u64* filled, KeyTile& tile) {
        source.copy(values, filled, [&](int key, int i) {
          return tile[i] + key * 128 + swizzled(source.row(), source.chunk());
        });
      });
    }
  }

  // Each thread widens the bytes that it fetched itself, so a narrow stage needs no release.
  DEVICE uint4* narrow(Cursor<NARROW_STAGES> stage, int key, int i) {
    return shared.narrow[stage.stage] + (key / TileSource::STEP * TILES_ACROSS + i) * WARPGROUP +
           threadIdx.x % WARPGROUP;
  }

  DEVICE void widen_into(Ring<STAGES>& ring, KeyTile& tile) {
    barrier_wait(shared.narrow_filled + widen_at.stage, widen_at.parity);
    uint4 bytes[KEYS / TileSource::STEP][TILES_ACROSS];
#pragma unroll
    for (int key = 0; key < KEYS; key += TileSource::STEP) {
#pragma unroll
      for (int i = 0; i < TILES_ACROSS; ++i) bytes[key / TileSource::STEP][i] = *narrow(widen_at, key, i);
    }
    u64* filled = ring.await_empty(at);
#pragma unroll
    for (int key = 0; key < KEYS; key += TileSource::STEP) {
#pragma unroll
      for (int i = 0; i < 2 * TILES_ACROSS; ++i) {
        const uint4& own = bytes[key / TileSource::STEP][i / 2];
        const uint2 low = fp8_to_f16_pairs(word(own, i % 2 * 2)),
                    high = fp8_to_f16_pairs(word(own, i % 2 * 2 + 1));
        u8* chunk = tile[i / 2] + key * 128 + swizzled(TileSource::row(), 2 * TileSource::chunk() + i % 2);
        *reinterpret_cast<uint4*>(chunk) = {low.x, low.y, high.x, high.y};
      }
    }
    publish_shared();
    barrier_arrive(filled);
    widen_at.advance();
  }

  // Tiles of keys and of values alternate, and fetching runs NARROW_STAGES of them ahead.
  DEVICE void load_fp8(const Item& item, const int* index) {
    const int count = 2 * tiles_of(item);
#pragma unroll 1
    for (int n = -NARROW_STAGES; n < count; ++n) {
      if (n >= 0) {
        widen_into(n % 2 ? shared.value_ring : shared.key_ring,
                   (n % 2 ? shared.values : shared.keys)[at.stage]);
        if (n % 2) at.advance();
      }
      if (const int ahead = n + NARROW_STAGES; ahead < count) {
        TileSource(op, item, index, ahead / 2 * KEYS)
            .copy(ahead % 2, shared.narrow_filled + fetch_at.stage,
                  [&](int key, int i) { return narrow(fetch_at, key, i); });
        fetch_at.advance();
      }
      if (n == 0) load_queries(item);
    }
  }

  DEVICE void load(const Item& item) {
    const int* index = SPARSE ? op.unions.blocks_of(item)
                              : op.page_table + i64(op.sequences.slots[item.sequence]) * op.table_stride;
    FP8_CACHE ? load_fp8(item, index) : load_bf16(item, index);
  }
};

DEVICE void start_scores(float (&scores)[KEYS / 2], const Shared& shared, int group, int stage) {
  pin(scores);
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < DIM / 16; ++step) {
    const u64 queries = describe(shared.queries[0] + group * 64 * 128) + step / 4 * (ROWS * 8) + step % 4 * 2;
    const u64 keys = describe(shared.keys[stage][0]) + step / 4 * (KEYS * 8) + step % 4 * 2;
    FP8_CACHE ? wgmma_f16(scores, queries, keys, step > 0) : wgmma_bf16(scores, queries, keys, step > 0);
  }
  wgmma_commit();
}

DEVICE void start_mixing(float (&mixed)[DIM / 2], u32 (&weights)[KEYS / 16][4], const KeyTile& values) {
  pin(mixed);
  pin(weights);
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step) {
    const u64 tile = describe(values[0], sizeof(values[0])) + step * 16 * 8;
    FP8_CACHE ? wgmma_f16<true>(mixed, weights[step], tile, true)
              : wgmma_bf16<true>(mixed, weights[step], tile, true);
  }
  wgmma_commit();
}

template <int PAIRS = FP8_OUTPUT ? 16 : 8>
DEVICE void store_rows(const Operands& op, const Item& item, int row, const float (&mixed)[DIM / 2],
                       const Softmax& softmax) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float share = op.value_scale * __frcp_rn(fmaxf(quad_sum(softmax.total[half]), 1e-30f));
    const bool live = row + 8 * half < item.rows;
    const int own = min(row + 8 * half, item.rows - 1);
    const u16* gates = op.gates + item.token(own) * op.gate_stride + item.head(own) * DIM;
#pragma unroll
    for (int first = 0; first < DIM; first += 8 * PAIRS) {
      const i64 start = offset_of(item, own) + first;
      uint4 logits[PAIRS / 4];
#pragma unroll
      for (int i = 0; i < PAIRS * GATED; i += 4)
        logits[i / 4] = __ldg(reinterpret_cast<const uint4*>(gates + first + pair_channel(i)));
      u32 pairs[PAIRS];
#pragma unroll
      for (int i = 0; i < PAIRS; ++i) {
        pairs[i] = to_bf16_pair(mixed[first / 2 + 4 * i + 2 * half] * share,
                                mixed[first / 2 + 4 * i + 2 * half + 1] * share);
      }
#pragma unroll
      for (int i = 0; i < PAIRS; i += 4) {
        transpose_in_quad(pairs + i);
        if constexpr (GATED) apply_gates(pairs + i, logits[i / 4]);
      }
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
  for (int tile = 0; tile < tiles_of(item); ++tile, at.key.advance(), at.value.advance()) {
    shared.key_ring.await_full(at.key), shared.key_ring.release(at.key);
    shared.value_ring.await_full(at.value), shared.value_ring.release(at.value);
  }
}

// Tile j's scores are computed, and weighed, while tile j - 1's values are mixed in.
DEVICE void attend(Shared& shared, const Operands& op, const Item& item, int warp, Places& at) {
  const int group = warp / 4, row = warp * 16 + quad(), tiles = tiles_of(item);
  const int seen[2] = {item.position(row) + 1, item.position(row + 8) + 1},
            seen_by_all = item.position(warp * 16) + 1;
  const bool taking_turns = item.rows > 64;
  float scores[KEYS / 2], mixed[DIM / 2] = {};
  u32 weights[KEYS / 16][4];
  Softmax softmax = {op.score_scale};
  u32 chosen[2];
  const auto load_chosen = [&](int tile) {
#pragma unroll
    for (int half = 0; half < 2 * SPARSE; ++half) {
      const int token = item.step(row + 8 * half) - item.step(0);
      chosen[half] = op.unions.members_of(item)[tile * KEYS / 128 * Item::MOST_TOKENS + token];
    }
  };
  const auto take_scores = [&](int tile) {
    pin(scores);
    shared.key_ring.release(at.key), at.key.advance();
    if (tile == tiles - 1) shared.query_ring.release(at.query), at.query.advance();
#pragma unroll
    for (int i = 0; i < KEYS / 2 * SPARSE; ++i) {
      const u32 own = chosen[i % 4 / 2] >> (tile * KEYS / Unions::BLOCK % 32 + quad_lane() / 2);
      if (!(own & 1 << i / 4 * 2)) scores[i] = masked_score();
    }
    if ((tile + 1) * KEYS > seen_by_all)
      Softmax::mask(scores, {seen[0] - tile * KEYS, seen[1] - tile * KEYS});
  };
  const auto finish_mixing = [&] {
    wgmma_wait<0>();
    pin(mixed);
    shared.value_ring.release(at.value), at.value.advance();
  };

  load_chosen(0);
  shared.query_ring.await_full(at.query);
  shared.key_ring.await_full(at.key);
  start_scores(scores, shared, group, at.key.stage);
  wgmma_wait<0>();
  take_scores(0);
  softmax.raise_peaks(scores);
  softmax.weigh(scores, weights);
  softmax.count_tile();
#pragma unroll 1
  for (int tile = 1; tile < tiles; ++tile) {
    load_chosen(tile);
    if (STAGES < 3 || tile == 1) shared.key_ring.await_full(at.key);
    shared.value_ring.await_full(at.value);
    if (taking_turns) named_wait(1 + group, 2 * WARPGROUP);
    start_scores(scores, shared, group, at.key.stage);
    start_mixing(mixed, weights, shared.values[at.value.stage]);
    if (taking_turns) named_arrive(2 - group, 2 * WARPGROUP);
    wgmma_wait<1>();
    take_scores(tile);
    if (!KEEPS_PEAKS) softmax.raise_peaks(scores);
    float early[EARLY];
#pragma unroll
    for (int i = 0; i < EARLY; ++i) early[i] = softmax.weight(scores, i);
    pin(early);
    // Any barrier here keeps ptxas from waiting for the values' wgmma ahead of the softmax. Without a spare
    // stage the next keys would come too late, so it is one that has already passed.
    if (STAGES < 3) {
      shared.value_ring.await_full(at.value);
    } else if (tile + 1 < tiles) {
      shared.key_ring.await_full(at.key);
    }
    finish_mixing();
    if (!KEEPS_PEAKS) softmax.rescale(mixed);
    softmax.weigh<EARLY>(scores, weights, early);
    if (KEEPS_PEAKS && softmax.overflowed()) {
      softmax.raise_peaks<true>(scores);
      softmax.rescale(mixed);
      softmax.weigh(scores, weights);
    }
    softmax.count_tile();
  }
#pragma unroll
  for (int half = 0; half < 2 * GATED; ++half) {
    const int own = min(row + 8 * half, item.rows - 1);
    prefetch_to_l1(op.gates + item.token(own) * op.gate_stride + item.head(own) * DIM +
                   quad_lane() * DIM / 4);
  }
  shared.value_ring.await_full(at.value);
  start_mixing(mixed, weights, shared.values[at.value.stage]);
  finish_mixing();
  store_rows(op, item, row, mixed, softmax);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    hopper_prefill(const u16* queries, const u8* cache, const __grid_constant__ TensorMap cache_rows,
                   const int* page_table, int table_stride, const int* slots, const int* lengths,
                   const int* starts, int sequences, int width, int blocks, u32* tickets, int* union_keys,
                   int* union_blocks, u32* union_members, int union_capacity, const u16* gates,
                   int gate_stride, u32 score_scale, u32 value_scale, u8* output, float* output_scales) {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  const Operands op = {queries,
                       cache,
                       &cache_rows,
                       page_table,
                       table_stride,
                       {slots, lengths, starts, sequences, width, blocks},
                       tickets,
                       {union_keys, union_blocks, union_members, union_capacity},
                       gates,
                       gate_stride,
                       __uint_as_float(score_scale),
                       __uint_as_float(value_scale),
                       output,
                       output_scales};
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int warp = warp_id();
  if (threadIdx.x == 0) {
    shared.query_ring.init(WARPGROUP, 8), shared.key_ring.init(WARPGROUP, 8);
    shared.value_ring.init(WARPGROUP, 8), shared.item_ring.init(1, THREADS / 32);
    for (u64& filled : shared.narrow_filled) barrier_init(&filled, WARPGROUP);
  }
  __syncthreads();
  pdl_wait();

  if (warp >= 8) {
    give_up_registers<LOADER_REGISTERS>();
    Loader loader = {shared, op};
    for_each_item(shared, op, threadIdx.x == 2 * WARPGROUP, [&](const Item& item) { loader.load(item); });
  } else {
    take_registers<(504 - LOADER_REGISTERS) / 2>();
    if (warp >= 4) named_arrive(1, 2 * WARPGROUP);  // the first turn is the other warpgroup's
    Places at;
    for_each_item(shared, op, false, [&](const Item& item) {
      warp / 4 * 64 < item.rows ? attend(shared, op, item, warp, at) : skip_item(shared, item, at);
    });
    if (warp < 4) named_wait(1, 2 * WARPGROUP);  // takes up the last turn offered
  }
}
