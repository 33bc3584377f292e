// The jobs and shared memory of mqa_wgmma.cu, and the warpgroup that fills it with queries and tiles of keys.
//
// BF16 channels are copied asynchronously. Quantised ones pass through registers, a key at a time, so that
// one key's loads are under way while another is widened. Widening them is the loader's bound.
#pragma once
#include "ops/attention/mla/mqa.cuh"

constexpr int HEADS = 64, STRIPS = CHANNELS / 64, STAGES = 2;
constexpr int KEPT_ANGLES = 4;  // jobs: the loader may be three ahead of the follower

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
  Ring<1> handed, query_ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == 3 * WARPGROUP && KEYS == 64);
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

// A loader's thread has two keys of a tile.
DEVICE int own_key(int i) { return member() / 4 + 32 * i; }

// A tile, and what its list says of a thread's keys.
struct Listed {
  int tile, found[2];
  bool exists, opens, closes;  // its job

  DEVICE bool extra(const Arguments& op) const { return EXTRA != MAIN && tile < Share::extra_tiles(op); }
};

// Walks over a block's tiles, job after job. An empty share gets a tile without keys, to carry its result.
struct Walk {
  Job job;
  Share share;
  int tile = -1;

  DEVICE Listed next(const Arguments& op) {
    if (!job.exists(op)) return {0, {-1, -1}};
    const bool opens = tile < 0;
    if (opens) share = Share::of(op, job.token(), job.is_whole()), tile = share.first;
    const int found[2] = {share.look_up(op, tile, own_key(0)), share.look_up(op, tile, own_key(1))};
    const Listed listed = {tile, {found[0], found[1]}, true, opens, tile + 1 >= share.end};
    ++tile;
    if (listed.closes) job = job.next(), tile = -1;
    return listed;
  }
};

template <RowFormat FORMAT>
constexpr int QUANTIZED_STRIPS = FORMAT.body_type == Element::BF16 ? 0 : FORMAT.body / 64;

// A thread's 16 channels of every strip of one key.
struct Gathered {
  uint4 values[VALUE_DIM / 64];
  u32 scales[8];
  const u8* record;

  DEVICE static int channel(int strip) { return 64 * strip + 16 * quad_lane(); }

  template <RowFormat FORMAT>
  DEVICE void fetch(Row row) {
    if constexpr (QUANTIZED_STRIPS<FORMAT> > 0) {
#pragma unroll
      for (int strip = 0; strip < QUANTIZED_STRIPS<FORMAT>; ++strip) {
        StoredRun run = {};
        run.load_values<FORMAT.body_type>(row.record, channel(strip));
        values[strip] = run.low;
      }
      constexpr int SCALE_BYTES = VALUE_DIM / FORMAT.group * (FORMAT.scale_type == Element::FLOAT32 ? 4 : 1);
#pragma unroll
      for (int j = 0; j < SCALE_BYTES / 8; ++j) {
        const uint2 eight = __ldg(reinterpret_cast<const uint2*>(row.scales) + j);
        scales[2 * j] = eight.x, scales[2 * j + 1] = eight.y;
      }
    }
  }

  template <RowFormat FORMAT>
  DEVICE u32 scale(int strip) const {
    constexpr int GROUP = FORMAT.group ? FORMAT.group : 64;
    const int first = 64 * strip / GROUP;
    if constexpr (FORMAT.scale_type == Element::FLOAT32) return scales[first];
    return scales[first / 4] >> 8 * (first % 4 + 16 * quad_lane() / GROUP) & 0xFF;
  }

  template <RowFormat FORMAT>
  DEVICE void store(Rows& tile, int key) const {
#pragma unroll
    for (int first = 64 * QUANTIZED_STRIPS<FORMAT>; first < CHANNELS; first += 32) {
      const int own = first + 8 * quad_lane();
      copy_16(&tile.chunk(key, own),
              record + (first < FORMAT.body ? 0 : FORMAT.tail_offset - 2 * FORMAT.body) + 2 * own);
    }
    uint4* chunks[2] = {&tile.chunk(key, channel(0)), &tile.chunk(key, channel(0) + 8)};
#pragma unroll
    for (int strip = 0; strip < QUANTIZED_STRIPS<FORMAT>; ++strip) {
      constexpr int PITCH = sizeof(tile.strips[0]) / sizeof(uint4);
      u32 pairs[8];
      StoredRun{values[strip], {}, scale<FORMAT>(strip)}.widen<FORMAT, false>(pairs);
      chunks[0][strip * PITCH] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      chunks[1][strip * PITCH] = {pairs[4], pairs[5], pairs[6], pairs[7]};
    }
  }

  DEVICE void fetch(const Arguments& op, const Listed& listed, int i) {
    const Row row = locate(op, listed.tile, own_key(i), listed.found[i]);
    record = row.record;
    listed.extra(op) ? fetch<EXTRA>(row) : fetch<MAIN>(row);
  }

  DEVICE void store(Shared& shared, const Arguments& op, const Listed& listed, int i, int stage) const {
    Rows& tile = shared.keys[stage];
    if (quad_lane() == 0) shared.masks[stage][own_key(i)] = record == zero_row() ? 2 * NO_PEAK : 0;
    listed.extra(op) ? store<EXTRA>(tile, own_key(i)) : store<MAIN>(tile, own_key(i));
  }
};

// Copies job after job's queries and angles. The next job's position is looked up ahead.
struct QueryStream {
  Job job;
  Cursor<1> at;
  int position;

  DEVICE const u16* queries(const Arguments& op, int head) const {
    return op.queries + job.token() * op.query_stride + min(job.first_head() + head, op.heads - 1) * CHANNELS;
  }

  DEVICE void look_up(const Arguments& op) {
    if (ROTATED) position = op.rope_positions[job.token()];
  }

  DEVICE void copy(Shared& shared, const Arguments& op) {
    const u32 own = member_here();
    shared.query_ring.await_empty(at), at.advance();
#pragma unroll 1
    for (int head = own / 8; head < HEADS; head += 16) {
#pragma unroll
      for (int channel = 0; channel < CHANNELS; channel += 64)
        copy_16(&shared.queries.chunk(head, channel + own % 8 * 8),
                queries(op, head) + channel + own % 8 * 8);
    }
    if (ROTATED && own < ROTARY / 4)
      copy_16(job.angles(shared) + 4 * own, op.rope_table + i64(position) * ROTARY + 4 * own);
    job = job.next();
    if (job.exists(op)) look_up(op);
  }
};

// While one tile is stored, the next is being fetched, and the one after that looked up.
DEVICE void load(Shared& shared, const Arguments& op) {
  if (!op.early) pdl_wait();
  Walk walk{{whole_jobs(op)}};
  QueryStream queries{walk.job};
  Gathered gathered[2];
  queries.look_up(op);
  Listed listed = walk.next(op), next = walk.next(op);
  gathered[0].fetch(op, listed, 0), gathered[1].fetch(op, listed, 1);
  if (op.early) pdl_wait();
  queries.copy(shared, op), listed.opens = false;
  for (Cursor<STAGES> at; listed.exists; at.advance()) {
    u64* filled = shared.ring.await_empty(at);
    if (member() == 0) shared.closes[at.stage] = listed.closes;
    gathered[0].store(shared, op, listed, 0, at.stage);
    gathered[0].fetch(op, next, 0);
    gathered[1].store(shared, op, listed, 1, at.stage);
    if (listed.opens) queries.copy(shared, op);
    // The scorer publishes the tile to the tensor cores. Here, that fence would wait for the loads under way.
    barrier_arrive(filled), barrier_arrive_after_copies(filled);
    gathered[1].fetch(op, next, 1);
    listed = next, next = walk.next(op);
  }
}
