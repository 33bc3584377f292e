// Split-KV decode attention (flash-decoding) with the head norms, RoPE, cache append and output gate fused.
//
// Heads have 128 or 256 channels, and a sequence has a few queries. Memory bandwidth bounds it: one warp
// streams earlier steps' keys and values into a ring by TMA, starting before the previous kernel has
// finished, and four more multiply. Over a shared prefix (cascade attention) each of those serves another
// sequence or draft, and otherwise they split each unit between them. hopper_schedule.cu says which
// keys each CTA takes, and hopper_merge.cu joins the parts.
#include "ops/attention/gqa/decode_softmax.cuh"

constexpr int SLOTS = FP8_CACHE ? 10 : 5;

using Unit = Pieces<UNIT / 8>;
using Fresh = Pieces<1>;
using OwnSoftmax = Softmax<1, 1>;

struct Shared {
  Unit slots[SLOTS];  // keys and values in turn
  Ring<SLOTS> ring;
  Queries queries;
  Fresh keys, values;
  union {
    Part parts[WARPS];
    Queries member_queries[WARPS];
  };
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

  DEVICE void store_wide(u8* row) const {
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const auto pair = [&](int i) { return to_operand_pair(x[half][2 * i], x[half][2 * i + 1]); };
      reinterpret_cast<uint4*>(row)[16 * half + threadIdx.x % 16] = {pair(0), pair(1), pair(2), pair(3)};
    }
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

DEVICE void load_keys(Shared& shared, const Operands& op, const Segment& segment, int end, bool read_once,
                      Cursor<SLOTS>& at) {
  constexpr int RUN = UNIT / 8;
#pragma unroll 1
  for (int first = segment.begin; first < end; first += UNIT) {
    const int position = first + lane_id() * RUN, keys = lane_id() < 8 ? min(end - position, RUN) : 0;
    const u8* source = keys > 0 ? op.key(segment, position) : nullptr;
    for (int values = 0; values < 2; ++values, at.advance()) {
      u64* filled = shared.ring.await_empty(at);
      if (lane_id() == 0) barrier_arrive_expecting(filled, min(end - first, UNIT) * ROW_BYTES);
      __syncwarp();
      if (keys > 0)
        copy_bulk(shared.slots[at.stage].pieces[lane_id()], source + values * HALF_PAGE_BYTES,
                  keys * ROW_BYTES, filled, read_once);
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
  key.store_cached(shared.keys.pieces[row], op.key_factor);
  value.store_cached(shared.values.pieces[row], op.value_factor);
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
  query.store_wide(shared.queries.pieces[row]);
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
};

// The segment is the group's first member's. A prefix is whole units.
DEVICE void attend_prefix(Shared& shared, const Operands& op, const Segment& segment, int warp,
                          Cursor<SLOTS>& at) {
  const Member member = Member::of(op.step, segment, warp);
  pdl_wait();
#pragma unroll
  for (int i = 0; i < ROWS / 2; ++i) {
    const int row = 2 * i + lane_id() / 16;
    const i64 token = op.query_token(member.sequence, member.first_row + row);
    Head query = op.query(token, segment, member.first_row + row);
    op.prepare(query, false, op.angles_of(token));
    query.store_wide(shared.member_queries[warp].pieces[row]);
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
  if (!member.present) return;
  const u32 index = ((segment.number + blockIdx.x) * WARPS + warp) * HALVES;
  softmax.save(op.step.prefix_parts + index);
  if (blockIdx.x == segment.first_cta && lane_id() == 0) {
    const int own = member.sequence * segments_each(op.step.width) + member.first_row / ROWS * KV_HEADS;
    op.step.found[own + segment.kv_head] = {index, u32(segment.last_cta - segment.first_cta + 1)};
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, DIM > 128 ? 2 : 3)
    hopper_decode(const Segment* schedule, int sequences, int width, const u16* qkv, int qkv_stride,
                  Part* parts, const int* plan, Part* prefix_parts, uint2* found, u32 value_scale, u8* output,
                  float* output_scales, u8* cache, const int* page_table, const int* rope_positions,
                  const float* angles, const float* norms, u32 score_scale, u32 key_factor,
                  u32 value_factor) {
  static_assert(THREADS == 32 * (WARPS + 1) && sizeof(Shared) <= SHARED_BYTES && ROTARY <= 128);
  const Step step = {schedule, sequences,    width,        qkv,   qkv_stride,
                     parts,    plan,         prefix_parts, found, __uint_as_float(value_scale),
                     output,   output_scales};
  const Operands op = {step,
                       cache,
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
    } else {
      own ? attend_own(shared, op, segment, warp, at) : attend_prefix(shared, op, segment, warp, at);
    }
  }
  pdl_wait();  // for a CTA that had no share
}
