// Split-KV decode attention (flash-decoding) with the head norms, RoPE, cache append and output gate fused.
//
// Heads have 128 or 256 channels, and a sequence has a few queries. Memory bandwidth bounds it: one warp
// streams earlier steps' keys and values into a ring by TMA, starting before the previous kernel has
// finished, and four more multiply. Over a shared prefix (cascade attention) each of those serves other
// sequences or drafts, and otherwise they split each unit between them. hopper_schedule.cu says which
// keys each CTA takes, and hopper_merge.cu joins the parts.
#include "ops/attention/gqa/decode_softmax.cuh"
#include "ops/attention/gqa/tile_softmax.cuh"

constexpr int SLOTS = FP8_CACHE ? 10 : 5;
// Whether a prefix is multiplied by wgmma, with two members to a warp, or by mma.sync, with one.
constexpr bool TILED = CASCADE && MEMBERS > WARPS;

using Fresh = Padded<ROW_BYTES>;
using OwnSoftmax = Softmax<1, 1>;

struct Shared {
  Swizzled<UNIT> slots[SLOTS];  // keys and values in turn
  union {
    Part parts[WARPS];
    Queries member_queries[WARPS];
    Swizzled<TILED ? MEMBERS * ROWS : 8> group_queries;
  };
  Ring<SLOTS> ring;
  Queries queries;
  Fresh keys, values;
};

// A lane's eight channels in each 128 of a head.
struct Head {
  float x[HALVES][8];

  DEVICE explicit Head(const uint4* chunk) {
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const uint4 raw = chunk[16 * half];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        x[half][i] = i % 2 ? second_of(word(raw, i / 2)) : first_of(word(raw, i / 2));
    }
  }

  DEVICE void normalise(const float* weights) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8 * HALVES; ++i) squares += x[i / 8][i % 8] * x[i / 8][i % 8];
    const float shrink = rsqrtf(sum_over<16>(squares) / DIM + EPS);
#pragma unroll
    for (int i = 0; i < 8 * HALVES; ++i)
      x[i / 8][i % 8] *= shrink * __ldg(weights + i / 8 * 128 + threadIdx.x % 16 * 8 + i % 8);
  }

  DEVICE void rotate(const float* angles) {
    constexpr int PAIRS = ROTARY / 2 + !ROTARY;
    const int first = threadIdx.x % 16 * 8;
    const float* cosines = angles + first % PAIRS;
    const bool leads = first < PAIRS;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float other = __shfl_sync(ALL_LANES, x[0][i], (lane_id() + (leads ? PAIRS : -PAIRS) / 8) % 32);
      if (first < ROTARY)
        x[0][i] = x[0][i] * __ldg(cosines + i) + (leads ? -other : other) * __ldg(cosines + PAIRS + i);
    }
  }

  DEVICE uint4 wide(int half) const {
    const auto pair = [&](int i) { return to_operand_pair(x[half][2 * i], x[half][2 * i + 1]); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  DEVICE void store_wide(u8* row) const {
#pragma unroll
    for (int half = 0; half < HALVES; ++half)
      reinterpret_cast<uint4*>(row)[16 * half + threadIdx.x % 16] = wide(half);
  }

  // In the cache's format. An FP8 cache holds the head times `factor`.
  DEVICE void store_cached(u8* row, float factor) const {
    if (!FP8_CACHE) store_wide(row);
#pragma unroll
    for (int half = 0; half < HALVES * FP8_CACHE; ++half) {
      const auto pair = [&](int i) {
        return u32(to_fp8_pair(x[half][2 * i] * factor, x[half][2 * i + 1] * factor));
      };
      reinterpret_cast<uint2*>(row)[16 * half + threadIdx.x % 16] = {pair(0) | pair(1) << 16,
                                                                     pair(2) | pair(3) << 16};
    }
  }
};

struct Operands {
  Step step;
  u8* cache;
  const TensorMap* cache_rows;
  const int* page_table;
  const int* rope_positions;
  const float *angles, *norms;
  float score_scale, key_factor, value_factor;

  DEVICE const int* page(const Segment& segment, u32 position) const {
    return page_table + segment.pages + position / PAGE;
  }

  DEVICE u8* key(const Segment& segment, u32 position) const {
    return cache + i64(*page(segment, position)) * (2 * HALF_PAGE_BYTES) +
           (segment.kv_head * PAGE + position % PAGE) * ROW_BYTES;
  }

  DEVICE int first_new(const Segment& segment) const { return segment.length - step.width; }

  DEVICE int end_of_old(const Segment& segment) const { return min(segment.end, first_new(segment)); }

  DEVICE const float* angles_of(i64 token) const {
    return ROTARY ? angles + i64(rope_positions[token]) * ROTARY : nullptr;
  }

  DEVICE void prepare(Head& head, bool is_key, const float* angles) const {
    if constexpr (NORMED) head.normalise(norms + is_key * DIM);
    if constexpr (ROTARY > 0) head.rotate(angles);
  }

  // `row` counts from the sequence's first under this key head.
  DEVICE i64 query_token(int sequence, int row) const { return step.token(sequence, row / SHARING); }

  DEVICE Head query(i64 token, const Segment& segment, int row) const {
    return Head(step.chunk(token, segment.kv_head * SHARING + row % SHARING));
  }
};

// A box is 128 bytes of each of BOX keys on one page, and takes a lane. The last may run past the `end`.
DEVICE void load_keys(Shared& shared, const Operands& op, const Segment& segment, int end, bool read_once,
                      Cursor<SLOTS>& at) {
  const int key = lane_id() / (ROW_BYTES / 128) * BOX, across = lane_id() % (ROW_BYTES / 128);
#pragma unroll 1
  for (int first = segment.begin; first < end; first += UNIT) {
    const int keys = ceil_div(min(end - first, UNIT), BOX) * BOX;
    const int page = key < keys ? *op.page(segment, first + key) : 0;
    prefetch_to_l1(op.page(segment, min(first + 8 * PAGE, end - 1)));  // a miss would drain the ring
    for (int values = 0; values < 2; ++values, at.advance()) {
      u64* filled = shared.ring.await_empty(at);
      if (lane_id() == 0) barrier_arrive_expecting(filled, keys * ROW_BYTES);
      __syncwarp();
      const int row = ((2 * page + values) * KV_HEADS + segment.kv_head) * PAGE + u32(first + key) % PAGE;
      u8* box = shared.slots[at.stage].tiles[across] + key * 128;
      if (key < keys) copy_box(box, op.cache_rows, row, across * 128, filled, read_once);
    }
  }
}

// Makes the keys and values of eight of the step's tokens, for this CTA and for the cache.
DEVICE void append(Shared& shared, const Operands& op, const Segment& segment, int first) {
  const int row = threadIdx.x / 16, position = min(first + row, segment.end - 1);
  const i64 token = op.step.token(segment.sequence, position - op.first_new(segment));
  u8* target = op.key(segment, position);
  const float* angles = op.angles_of(token);
  const Head value(op.step.chunk(token, HEADS + KV_HEADS + segment.kv_head));
  Head key(op.step.chunk(token, HEADS + segment.kv_head));
  op.prepare(key, true, angles);
  key.store_cached(shared.keys.rows[row], op.key_factor);
  value.store_cached(shared.values.rows[row], op.value_factor);
  if (position == first + row)
    key.store_cached(target, op.key_factor), value.store_cached(target + HALF_PAGE_BYTES, op.value_factor);
}

DEVICE void sync_multiplying_warps() { named_wait(1, 32 * WARPS); }

// Prepares the segment's queries, and takes in those of the step's tokens that fall to this CTA.
DEVICE void start(OwnSoftmax& softmax, Shared& shared, const Operands& op, const Segment& segment, int warp) {
  const int row = threadIdx.x / 16;
  const i64 token = op.query_token(segment.sequence, segment.first_row + row);
  const float* angles = op.angles_of(token);
  int first = max(op.first_new(segment), segment.begin);
  // So that nothing after the wait goes to memory but for the projection.
  if (NORMED && threadIdx.x < 2 * DIM / 8) prefetch_to_l1(op.norms + threadIdx.x * 8);
  if (threadIdx.x % 16 < ROTARY / 8) prefetch_to_l1(angles + threadIdx.x % 16 * 8);
  if (first < segment.end) prefetch_to_l1(op.page(segment, first));
  pdl_wait();
  Head query = op.query(token, segment, segment.first_row + row);
  if (first < segment.end) append(shared, op, segment, first);
  op.prepare(query, false, angles);
  query.store_wide(shared.queries.rows[row]);
  for (int half = 0; half < HALVES * GATED; ++half) prefetch_to_l1(op.step.gates(segment, half));
  sync_multiplying_warps();
  softmax.load_queries(shared.queries);

  while (first < segment.end) {
    if (warp % KEY_WARPS == 0) {
      const int present = min(segment.end - first, 8);
      const auto visible = [&](int j) {
        const int position = op.first_new(segment) + (segment.first_row + 2 * quad_lane() + j) / SHARING;
        return min(position + 1 - first, present);
      };
      softmax.weigh(shared.keys, 0, op.score_scale, present, {visible(0), visible(1)});
      softmax.mix(shared.values, 0, warp / KEY_WARPS, present);
    }
    if ((first += 8) >= segment.end) break;
    sync_multiplying_warps();
    append(shared, op, segment, first);
    sync_multiplying_warps();
  }
}

DEVICE void attend_own(Shared& shared, const Operands& op, const Segment& segment, int warp,
                       Cursor<SLOTS>& at) {
  const bool finishes = segment.first_cta == segment.last_cta && segment.keys == Keys::ALL;
  OwnSoftmax softmax;
  start(softmax, shared, op, segment, warp);
#pragma unroll 1
  for (int present = op.end_of_old(segment) - segment.begin; present > 0; present -= UNIT) {
    shared.ring.await_full(at);
    softmax.weigh(shared.slots[at.stage], warp % KEY_WARPS, op.score_scale, present, {present, present});
    shared.ring.release(at), at.advance();
    shared.ring.await_full(at);
    softmax.mix(shared.slots[at.stage], warp % KEY_WARPS, warp / KEY_WARPS, present);
    shared.ring.release(at), at.advance();
  }
  softmax.save(shared.parts + warp);
  sync_multiplying_warps();

#pragma unroll
  for (int half = 0; half < HALVES; ++half) {
    Merged merged, of_warps[KEY_WARPS];
#pragma unroll
    for (int i = 0; i < KEY_WARPS; ++i) of_warps[i] = Merged::of(shared.parts[half * KEY_WARPS + i]);
    merged.add(of_warps);
    if (finishes) {
      merged.store(op.step, segment, half, GATED ? *op.step.gates(segment, half) : uint4{});
    } else {
      merged.save(op.step.parts_of(segment, blockIdx.x)[half]);
    }
  }
}

// Eight of a group's query rows. Absent ones repeat others, and leave no part.
struct Member {
  int sequence, first_row;
  bool present;

  DEVICE static Member of(const Step& step, const Segment& segment, int rank) {
    if (groups_drafts(step.width)) {
      const int first_row = segment.first_row + rank * ROWS;
      return {segment.sequence, first_row, first_row < step.width * SHARING};
    }
    const int sequence = Cascade{step.plan, step.sequences}.member(segment.sequence, rank);
    return {sequence < 0 ? segment.sequence : sequence, segment.first_row, sequence >= 0};
  }

  DEVICE Head query(const Operands& op, const Segment& segment, int row) const {
    const i64 token = op.query_token(sequence, first_row + row);
    Head query = op.query(token, segment, first_row + row);
    op.prepare(query, false, op.angles_of(token));
    return query;
  }

  // Where this CTA's part over the prefix goes. The segment's first CTA tells the merge.
  DEVICE Part* claim_part(const Step& step, const Segment& segment, int rank) const {
    const u32 index = ((segment.number + blockIdx.x) * MEMBERS + rank) * HALVES;
    if (blockIdx.x == segment.first_cta && lane_id() == 0) {
      const int own = sequence * segments_each(step.width) + first_row / ROWS * KV_HEADS;
      step.found[own + segment.kv_head] = {index, u32(segment.last_cta - segment.first_cta + 1)};
    }
    return step.prefix_parts + index;
  }
};

// The segment is the group's first member's. A prefix is whole units.
DEVICE void attend_prefix(Shared& shared, const Operands& op, const Segment& segment, int warp,
                          Cursor<SLOTS>& at) {
  const Member member = Member::of(op.step, segment, warp);
  pdl_wait();
#pragma unroll
  for (int i = 0; i < ROWS / 2; ++i) {
    const int row = 2 * i + lane_id() / 16;
    member.query(op, segment, row).store_wide(shared.member_queries[warp].rows[row]);
  }
  __syncwarp();
  Softmax<KEY_WARPS, HALVES> softmax;
  softmax.load_queries(shared.member_queries[warp]);
#pragma unroll 1
  for (int first = segment.begin; first < segment.end; first += UNIT) {
    shared.ring.await_full(at);
    softmax.weigh(shared.slots[at.stage], 0, op.score_scale, UNIT, {UNIT, UNIT});
    shared.ring.release(at), at.advance();
    shared.ring.await_full(at);
    softmax.mix(shared.slots[at.stage], 0, 0, UNIT);
    shared.ring.release(at), at.advance();
  }
  if (member.present) softmax.save(member.claim_part(op.step, segment, warp));
}

// The same, with the group's 64 rows as one operand of wgmma.
DEVICE void attend_tiled_prefix(Shared& shared, const Operands& op, const Segment& segment, int warp,
                                Cursor<SLOTS>& at) {
  const Member members[2] = {Member::of(op.step, segment, 2 * warp),
                             Member::of(op.step, segment, 2 * warp + 1)};
  pdl_wait();
  uint4 queries[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    queries[i] = members[i / 4].query(op, segment, i % 4 * 2 + lane_id() / 16).wide(0);
  sync_multiplying_warps();  // the last segment's queries may still be in use
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    u8* tile = shared.group_queries.tiles[lane_id() / 8 % 2];
    *reinterpret_cast<uint4*>(tile + swizzled(16 * warp + 2 * i + lane_id() / 16, lane_id() % 8)) =
        queries[i];
  }
  publish_shared();
  sync_multiplying_warps();

  TileSoftmax<UNIT> softmax = {op.score_scale};
  float mixed[DIM / 2] = {};
#pragma unroll 1
  for (int first = segment.begin; first < segment.end; first += UNIT) {
    float scores[UNIT / 2];
    u32 weights[UNIT / 16][4];
    shared.ring.await_full(at);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < DIM / 16; ++step) {
      const int offset = step / 4 * (64 * 8) + step % 4 * 2;
      wgmma_bf16(scores, describe(&shared.group_queries) + offset, describe(shared.slots + at.stage) + offset,
                 step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(scores);
    shared.ring.release(at), at.advance();
    softmax.raise_peaks(scores);
    softmax.rescale(mixed);
    softmax.weigh(scores, weights);
    softmax.count_tile();
    shared.ring.await_full(at);
    pin(mixed);
    pin(weights);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < UNIT / 16; ++step)
      wgmma_bf16<true>(mixed, weights[step], describe(shared.slots + at.stage, 64 * 128) + step * 16 * 8,
                       true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(mixed);
    shared.ring.release(at), at.advance();
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = quad_sum(softmax.total[half]);
    const Member member = Member::of(op.step, segment, 2 * warp + half);
    if (!member.present) continue;
    Part& part = *member.claim_part(op.step, segment, 2 * warp + half);
    if (quad_lane() == 0) part.peak_and_total[quad()] = {softmax.peak[half], total};
    float2* pairs = reinterpret_cast<float2*>(part.mixed[quad()]) + quad_lane();
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) pairs[4 * i] = {mixed[4 * i + 2 * half], mixed[4 * i + 2 * half + 1]};
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, DIM > 128 ? 2 : 3)
    hopper_decode(const Segment* schedule, int sequences, int width, const u16* qkv, int qkv_stride,
                  Part* parts, const int* plan, Part* prefix_parts, uint2* found, u32 value_scale, u8* output,
                  float* output_scales, u8* cache, const __grid_constant__ TensorMap cache_rows,
                  const int* page_table, const int* rope_positions, const float* angles, const float* norms,
                  u32 score_scale, u32 key_factor, u32 value_factor) {
  static_assert(THREADS == 32 * (WARPS + 1) && sizeof(Shared) <= SHARED_BYTES && ROTARY <= 128);
  const Step step = {schedule, sequences,    width,        qkv,   qkv_stride,
                     parts,    plan,         prefix_parts, found, __uint_as_float(value_scale),
                     output,   output_scales};
  const Operands op = {step,
                       cache,
                       &cache_rows,
                       page_table,
                       rope_positions,
                       angles,
                       norms,
                       __uint_as_float(score_scale),
                       __uint_as_float(key_factor),
                       __uint_as_float(value_factor)};
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int warp = warp_id();
  // Starts the loads that would otherwise follow one another.
  if (warp == 0) prefetch_to_l1(schedule + blockIdx.x);
  if (32 * threadIdx.x < sequences * width) prefetch_to_l1(rope_positions + 32 * threadIdx.x);
  if (threadIdx.x == 0) shared.ring.init(1, WARPS);
  __syncthreads();
  Cursor<SLOTS> at;
#pragma unroll 1
  for (int index = blockIdx.x; index >= 0;) {
    const Segment segment = schedule[index];
    if (segment.sequence < 0) break;
    if ((index = segment.next) >= 0) prefetch_to_l1(schedule + index);
    const bool own = !CASCADE || segment.keys != Keys::PREFIX;
    if (warp == WARPS) {
      load_keys(shared, op, segment, own ? op.end_of_old(segment) : segment.end, own, at);
    } else if (own) {
      attend_own(shared, op, segment, warp, at);
    } else {
      TILED ? attend_tiled_prefix(shared, op, segment, warp, at)
            : attend_prefix(shared, op, segment, warp, at);
    }
  }
  pdl_wait();  // for a CTA that had no share
}
