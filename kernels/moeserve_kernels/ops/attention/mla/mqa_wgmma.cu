// V4's sparse MLA in MQA mode for many tokens, in one launch: query norm and RoPE, attention over one or two
// caches of 512 channels, inverse RoPE and the FP8 cast.
//
// A block serves 64 heads, a tile of 64 keys at a time. Their sums fill half of an SM's registers, so two
// warpgroups hold 256 channels each. The first also scores the keys, and hands the weights to the second. A
// third gathers and widens the next tile. With SPLITS, a cluster shares one token's tiles and merges through
// shared memory; otherwise a block takes token after token. The tensor cores and shared memory bound it.
#include "ops/attention/mla/mqa.cuh"

constexpr int HEADS = 64, STRIPS = VALUE_DIM / 64, STAGES = 2;
constexpr int SCORER_REGISTERS = 200, FOLLOWER_REGISTERS = 176, LOADER_REGISTERS = 128;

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
  float4 lses[HEADS];           // to the base 2, in x
  float masks[STAGES][KEYS];    // added to the scores
  Ring<STAGES> ring;
  Ring<1> handed, query_ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == 3 * WARPGROUP && CHANNELS == VALUE_DIM);

DEVICE int member() { return threadIdx.x % WARPGROUP; }

// The same, but what is computed from it cannot be hoisted out of a loop, where it would crowd the sums.
DEVICE u32 member_here() {
  u32 index = member();
  pin(index);
  return index;
}

DEVICE float inverse_or_zero(float total) { return total == 0 ? 0 : __fdividef(1, total); }

DEVICE int first_token() { return blockIdx.x / SPLITS; }

DEVICE int token_step() { return gridDim.x / SPLITS; }

// An empty share gets a tile without keys, for its result to go out through.
DEVICE int last_tile(const Share& share) { return max(share.end - 1, share.first); }

// The loader. A thread has 16 channels of every strip, of two keys.
struct Gather {
  uint4 values[2][STRIPS];
  u32 scales[2][8];
  const u8* records[2];

  DEVICE static int key(int i) { return member() / 4 + 32 * i; }

  DEVICE static int channel(int strip) { return 64 * strip + 16 * quad_lane(); }

  template <RowFormat FORMAT>
  DEVICE static constexpr int quantized_strips() {
    return FORMAT.body_type == Element::BF16 ? 0 : FORMAT.body / 64;
  }

  template <RowFormat FORMAT>
  DEVICE void fetch(int i, Row row) {
    records[i] = row.record;
    if constexpr (quantized_strips<FORMAT>() > 0) {
#pragma unroll
      for (int strip = 0; strip < quantized_strips<FORMAT>(); ++strip) {
        StoredRun run = {};
        run.load_values<FORMAT.body_type>(row.record, channel(strip));
        values[i][strip] = run.low;
      }
#pragma unroll
      for (int j = 0; j < VALUE_DIM / FORMAT.group / 8; ++j) {
        const uint2 eight = __ldg(reinterpret_cast<const uint2*>(row.scales) + j);
        scales[i][2 * j] = eight.x, scales[i][2 * j + 1] = eight.y;
      }
    }
  }

  template <RowFormat FORMAT>
  DEVICE void store(int i, Rows& tile) const {
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      if (strip < quantized_strips<FORMAT>()) {
        constexpr int GROUP = FORMAT.group ? FORMAT.group : 64;
        const int first = 64 * strip / GROUP, byte = first % 4 + 16 * quad_lane() / GROUP;
        u32 pairs[8];
        StoredRun{values[i][strip], {}, scales[i][first / 4] >> 8 * byte & 0xFF}.widen<FORMAT, false>(pairs);
        tile.chunk(key(i), channel(strip)) = {pairs[0], pairs[1], pairs[2], pairs[3]};
        tile.chunk(key(i), channel(strip) + 8) = {pairs[4], pairs[5], pairs[6], pairs[7]};
      } else {
        const u8* source = records[i] + (64 * strip < FORMAT.body ? 0 : FORMAT.tail_offset - 2 * FORMAT.body);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int own = 64 * strip + 32 * half + 8 * quad_lane();
          copy_16(&tile.chunk(key(i), own), source + 2 * own);
        }
      }
    }
  }
};

DEVICE void copy_queries(Shared& shared, const Arguments& op, int token) {
  const u16* own = op.queries + token * op.query_stride + blockIdx.y * HEADS * VALUE_DIM;
  const int heads = op.heads - blockIdx.y * HEADS, channel = member() % 64 * 8;
#pragma unroll 8
  for (int head = member() / 64; head < HEADS; head += 2)
    copy_16(&shared.queries.chunk(head, channel), own + min(head, heads - 1) * VALUE_DIM + channel);
}

// While one tile is stored, the next one's rows are being looked up, and that may be the next token's.
DEVICE void load(Shared& shared, const Arguments& op) {
  if (!op.early) pdl_wait();
  Share share = Share::of(op, first_token());
  int tile = share.first, found[2];
  const auto look_up = [&] {
    found[0] = share.look_up(op, tile, Gather::key(0)), found[1] = share.look_up(op, tile, Gather::key(1));
  };
  look_up();
  Cursor<STAGES> at;
  Cursor<1> query_at;
  for (bool more = true, waited = !op.early; more; at.advance()) {
    const bool extra = EXTRA != MAIN && tile < Share::extra_tiles(op), opens = tile == share.first;
    const int token = share.token;
    Gather gather;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Row row = locate(op, tile, Gather::key(i), found[i]);
      extra ? gather.fetch<EXTRA>(i, row) : gather.fetch<MAIN>(i, row);
    }
    if (!waited) pdl_wait(), waited = true;
    const bool queries_first = opens && token == first_token();
    if (queries_first) copy_queries(shared, op, token), query_at.advance();
    if (tile++ == last_tile(share) && (more = token + token_step() < op.tokens))
      share = Share::of(op, token + token_step()), tile = share.first;
    look_up();

    u64* filled = shared.ring.await_empty(at);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      extra ? gather.store<EXTRA>(i, shared.keys[at.stage]) : gather.store<MAIN>(i, shared.keys[at.stage]);
      if (quad_lane() == 0)
        shared.masks[at.stage][Gather::key(i)] = gather.records[i] == zero_row() ? 2 * NO_PEAK : 0;
    }
    if (opens && !queries_first)
      shared.query_ring.await_empty(query_at), copy_queries(shared, op, token), query_at.advance();
    publish_shared();
    barrier_arrive(filled), barrier_arrive_after_copies(filled);
  }
}

// The shuffle keeps a descriptor in uniform registers, and its 32 offsets from being hoisted out of the loop.
DEVICE u64 uniform(u64 descriptor) {
  return descriptor & ~u64(0xFFFFFFFF) | __shfl_sync(ALL_LANES, u32(descriptor), 0);
}

// products[head][row] = queries[head] . rows[row]
DEVICE void multiply(float (&products)[32], const Rows& queries, const Rows& rows) {
  const u64 a = uniform(describe(&queries)), b = uniform(describe(&rows));
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < 4 * STRIPS; ++k) {
    const int offset = k / 4 * sizeof(rows.strips[0]) / 16 + k % 4 * 2;
    wgmma_bf16(products, a + offset, b + offset, k > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(products);
}

DEVICE void rotate_queries(Rows& queries, const float4& cos, const float4& sin) {
  const u32 own = member_here();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint4& x = queries.chunk(own / 8 + 16 * i, VALUE_DIM - ROTARY + own % 8 * 8);
    x = {rotate_pair(first_of(x.x), second_of(x.x), cos.x, sin.x),
         rotate_pair(first_of(x.y), second_of(x.y), cos.y, sin.y),
         rotate_pair(first_of(x.z), second_of(x.z), cos.z, sin.z),
         rotate_pair(first_of(x.w), second_of(x.w), cos.w, sin.w)};
  }
  publish_shared();
  named_wait(1, WARPGROUP);
}

// The norm only scales a head's scores. Its sum of squares is on the diagonal of the queries' own products.
DEVICE void apply_norm(const Rows& queries, float (&scales)[2]) {
  float products[32], squares[2] = {};
  multiply(products, queries, queries);
  const u32 own = member_here(),
            offset = own / 32 * 16 + own % 32 / 4 - 2 * (own % 4);  // of a head from a column
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    if (offset + i % 4 / 2 * 8 == i / 4 * 8 + i % 2) squares[i % 4 / 2] = products[i];
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) scales[i] *= rsqrtf(quad_sum(squares[i]) / VALUE_DIM + EPS);
}

// One warpgroup's 256 channels of the output.
template <int HALF>
struct Sums {
  static constexpr int FIRST = HALF * VALUE_DIM / 2;
  float values[128] = {};

  DEVICE void add(const u32 (&weights)[4][4], float4 factors, const Rows& keys) {
    if (__ballot_sync(ALL_LANES, factors.x != 1 || factors.y != 1)) {
#pragma unroll
      for (int i = 0; i < 128; ++i) values[i] *= i % 4 < 2 ? factors.x : factors.y;
    }
    const u64 b = describe(keys.strips[FIRST / 64], sizeof(keys.strips[0]));
    pin(values);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < 4; ++k) wgmma_bf16<true>(values, weights[k], b + k * 16 * 128 / 16, true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(values);
  }

  // The results pass through shared memory, to be merged and to go out in whole rows.
  DEVICE void finish(Shared& shared, const Arguments& op, int token, float4 factors, Cursor<STAGES> last) {
    Rows& staging = SPLITS > 1 ? shared.queries : shared.keys[last.stage];
    const float inverses[2] = {inverse_or_zero(quad_sum(factors.z)), inverse_or_zero(quad_sum(factors.w))};
    const u32 own = member_here(), warp = own / 32, lane = own % 32;
    named_wait(1 + HALF, WARPGROUP);  // every warp has read the values that were there
#pragma unroll
    for (int i = 0; i < 128; i += 2) {
      const float inverse = inverses[i % 4 / 2];
      uint4& chunk = staging.chunk(warp * 16 + i % 4 / 2 * 8 + lane / 4, FIRST + i / 4 * 8);
      reinterpret_cast<u32*>(&chunk)[lane % 4] = to_bf16_pair(values[i] * inverse, values[i + 1] * inverse);
    }
    const int channel = FIRST + 8 * lane, pair = (channel - (VALUE_DIM - ROTARY)) / 2;
    float4 cos = {1, 1, 1, 1}, sin = {};
    if (ROTATED && HALF == 1 && pair >= 0) {
      const float4* angles = reinterpret_cast<const float4*>(op.angles(token) + pair);
      cos = angles[0], sin = angles[ROTARY / 2 / 4];
    }
    SPLITS > 1 ? cluster_sync() : named_wait(1 + HALF, WARPGROUP);
#pragma unroll 2
    for (int pass = 0; pass < HEADS / 4 / SPLITS; ++pass) {
      const int head = blockIdx.x % SPLITS * (HEADS / SPLITS) + 4 * pass + warp;
      float x[8];
      merge(shared, &staging.chunk(head, channel), head, x);
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float c = i == 0 ? cos.x : i == 1 ? cos.y : i == 2 ? cos.z : cos.w;
        const float s = i == 0 ? sin.x : i == 1 ? sin.y : i == 2 ? sin.z : sin.w;
        pairs[i] = HALF ? rotate_pair(x[2 * i], x[2 * i + 1], c, -s) : to_bf16_pair(x[2 * i], x[2 * i + 1]);
      }
      store_output(op, token, blockIdx.y * HEADS + head, channel, pairs);
    }
    shared.ring.release(last);
  }

  DEVICE static void merge(const Shared& shared, const uint4* chunk, int head, float (&x)[8]) {
    float4 parts[SPLITS];
    float weights[SPLITS], peak = NO_PEAK, total = 0;
#pragma unroll
    for (int split = 0; split < SPLITS; ++split) {
      parts[split] = read_split(split, chunk);
      if (SPLITS > 1) peak = fmaxf(peak, weights[split] = read_split(split, shared.lses + head).x);
    }
#pragma unroll
    for (float& weight : weights) total += weight = SPLITS > 1 ? fast_exp2(weight - peak) : 1;
    const float inverse = SPLITS == 1 ? 1 : inverse_or_zero(total);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
#pragma unroll
      for (int split = 0; split < SPLITS; ++split) {
        const float4 part = parts[split];
        const u32 pair = __float_as_uint(i < 2 ? part.x : i < 4 ? part.y : i < 6 ? part.z : part.w);
        const float term = (i % 2 ? second_of(pair) : first_of(pair)) * (weights[split] * inverse);
        x[i] = split ? x[i] + term : term;
      }
    }
  }
};

DEVICE void score(Shared& shared, const Arguments& op) {
  Cursor<STAGES> at;
  Cursor<1> handed_at;
  const int head = member() / 32 * 16 + quad();
  for (int token = first_token(); token < op.tokens; token += token_step()) {
    const Share share = Share::of(op, token);
    float scales[2] = {op.scale, op.scale}, peaks[2], totals[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool has_sink = op.sinks && blockIdx.x % SPLITS == 0;
      const float sink = has_sink
                             ? op.sinks[min(int(blockIdx.y) * HEADS + head + 8 * i, op.heads - 1)] * LOG2_E
                             : 2 * NO_PEAK;
      peaks[i] = fmaxf(sink, NO_PEAK), totals[i] = quad_lane() == 0 ? fast_exp2(sink - peaks[i]) : 0;
    }
    if constexpr (ROTATED) {
      const float4* angles = reinterpret_cast<const float4*>(op.angles(token)) + member() % 8;
      const float4 cos = angles[0], sin = angles[ROTARY / 2 / 4];
      shared.ring.await_full(at);  // the queries come with the first tile
      rotate_queries(shared.queries, cos, sin);
      if (NORMED) apply_norm(shared.queries, scales);
    }
    Sums<0> sums;
    for (int left = last_tile(share) - share.first;; --left) {
      shared.ring.await_full(at);
      publish_shared();
      float scores[32], rescales[2];
      multiply(scores, shared.queries, shared.keys[at.stage]);
      if (left == 0) shared.query_ring.release({});
#pragma unroll
      for (int i = 0; i < 32; ++i)
        scores[i] =
            scores[i] * scales[i % 4 / 2] + shared.masks[at.stage][i / 4 * 8 + 2 * quad_lane() + i % 2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float peak = peaks[row], total = 0;
#pragma unroll
        for (int i = 0; i < 16; ++i) peak = fmaxf(peak, scores[i / 2 * 4 + 2 * row + i % 2]);
        peak = quad_max(peak);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          float& x = scores[i / 2 * 4 + 2 * row + i % 2];
          total += x = fast_exp2(x - peak);
        }
        rescales[row] = fast_exp2(peaks[row] - peak);
        peaks[row] = peak, totals[row] = totals[row] * rescales[row] + total;
      }
      u32 weights[4][4];
#pragma unroll
      for (int i = 0; i < 16; ++i) weights[i / 4][i % 4] = to_bf16_pair(scores[2 * i], scores[2 * i + 1]);
      const float4 factors = {rescales[0], rescales[1], totals[0], totals[1]};
      u64* handed = shared.handed.await_empty(handed_at);
#pragma unroll
      for (int k = 0; k < 4; ++k)
        shared.weights[k][member()] = {weights[k][0], weights[k][1], weights[k][2], weights[k][3]};
      shared.factors[member()] = factors;
      barrier_arrive(handed), handed_at.advance();
      sums.add(weights, factors, shared.keys[at.stage]);
      if (left == 0) break;
      shared.ring.release(at), at.advance();
    }
    if constexpr (SPLITS > 1) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float lse = peaks[i] + log2f(quad_sum(totals[i]));
        if (quad_lane() == 0) shared.lses[head + 8 * i].x = lse;
      }
    }
    sums.finish(shared, op, token, {0, 0, totals[0], totals[1]}, at), at.advance();
  }
}

DEVICE void follow(Shared& shared, const Arguments& op) {
  Cursor<STAGES> at;
  Cursor<1> handed_at;
  for (int token = first_token(); token < op.tokens; token += token_step()) {
    const Share share = Share::of(op, token);
    Sums<1> sums;
    float4 factors;
    for (int left = last_tile(share) - share.first;; --left) {
      shared.ring.await_full(at), shared.handed.await_full(handed_at);
      publish_shared();
      u32 weights[4][4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const uint4 four = shared.weights[k][member()];
#pragma unroll
        for (int i = 0; i < 4; ++i) weights[k][i] = word(four, i);
      }
      factors = shared.factors[member()];
      shared.handed.release(handed_at), handed_at.advance();
      sums.add(weights, factors, shared.keys[at.stage]);
      if (left == 0) break;
      shared.ring.release(at), at.advance();
    }
    sums.finish(shared, op, token, factors, at), at.advance();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(SPLITS, 1, 1)
    mqa_wgmma(MQA_PARAMETERS) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Arguments op{MQA_ARGUMENTS};
  if (threadIdx.x == 0)
    shared.ring.init(2 * WARPGROUP, 8), shared.handed.init(WARPGROUP, 4), shared.query_ring.init(1, 4);
  __syncthreads();
  const int role = warp_id() / 4;
  if (role == 2) {
    give_up_registers<LOADER_REGISTERS>();
    load(shared, op);
    if (SPLITS > 1) cluster_sync();
  } else if (role == 1) {
    take_registers<FOLLOWER_REGISTERS>();
    pdl_wait();
    follow(shared, op);
  } else {
    take_registers<SCORER_REGISTERS>();
    pdl_wait();
    score(shared, op);
  }
  if (SPLITS > 1) cluster_leave();
}
