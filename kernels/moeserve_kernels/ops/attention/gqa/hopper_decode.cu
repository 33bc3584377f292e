// A decode step's attention, with its head norms, RoPE and cache append.
//
// One warp copies the keys and values of earlier steps into a ring, and starts before the previous kernel has
// finished. Four more take 16 keys each of every unit.
#include "ops/attention/gqa/decode_softmax.cuh"

constexpr int WARPS = 4;  // that multiply
constexpr int SLOTS = 5;
constexpr int HALF_PAGE = KV_HEADS * PAGE * DIM;

using Unit = Pieces<UNIT / 8>;
using Fresh = Pieces<1>;

struct Shared {
  Unit slots[SLOTS];  // keys and values in turn
  Ring<SLOTS> ring;
  Fresh queries, keys, values;
  Part parts[WARPS];
};

struct Operands {
  Step step;
  const u16* qkv;
  int qkv_stride;
  u16* cache;
  const int* page_table;
  int table_stride;
  const int* slots;
  const float *angles, *norms;

  DEVICE const int* pages(const Segment& segment) const {
    return page_table + i64(slots[segment.sequence]) * table_stride;
  }

  DEVICE u16* key(const int* pages, int kv_head, int position) const {
    return cache + i64(pages[position / PAGE]) * (2 * HALF_PAGE) + (kv_head * PAGE + position % PAGE) * DIM;
  }

  DEVICE int first_new(const Segment& segment) const { return segment.length - step.width; }

  DEVICE int end_of_old(const Segment& segment) const { return min(segment.end, first_new(segment)); }

  DEVICE int position(const Segment& segment, int row) const {
    return first_new(segment) + (segment.first_row + row) / SHARING;
  }
};

DEVICE void load_old_keys(Shared& shared, const Operands& op, const Segment& segment, Cursor<SLOTS>& at) {
  constexpr int RUN = UNIT / 8;
  const int* pages = op.pages(segment);
  const int end = op.end_of_old(segment);
  for (int first = segment.begin; first < end; first += UNIT) {
    const int position = first + lane_id() * RUN, keys = lane_id() < 8 ? min(end - position, RUN) : 0;
    const u16* source = keys > 0 ? op.key(pages, segment.kv_head, position) : nullptr;
    for (int values = 0; values < 2; ++values, at.advance()) {
      u64* filled = shared.ring.await_empty(at);
      if (lane_id() == 0) barrier_arrive_expecting(filled, min(end - first, UNIT) * DIM * 2);
      __syncwarp();
      if (keys > 0)
        copy_bulk(shared.slots[at.stage].pieces[lane_id()], source + values * HALF_PAGE, keys * DIM * 2,
                  filled, /*read_once=*/true);
    }
  }
}

// Sixteen neighbouring lanes hold a head, eight channels each.
DEVICE uint4 normalise_and_turn(const Operands& op, uint4 raw, bool is_key, int position) {
  const int first = threadIdx.x % 16 * 8;
  float x[8], squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    x[i] = i % 2 ? second_of(word(raw, i / 2)) : first_of(word(raw, i / 2));
    squares += x[i] * x[i];
  }
  if constexpr (NORMED) {
    const float shrink = rsqrtf(sum_over<16>(squares) / DIM + EPS);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] *= shrink * __ldg(op.norms + is_key * DIM + first + i);
  }
  if constexpr (ROTARY > 0) {
    constexpr int HALF = ROTARY / 2 + !ROTARY;
    const float* cosines = op.angles + i64(max(position, 0)) * ROTARY + first % HALF;
    const bool leads = first < HALF;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float other = __shfl_sync(ALL_LANES, x[i], (lane_id() + (leads ? HALF : -HALF) / 8) % 32);
      if (first < ROTARY)
        x[i] = x[i] * __ldg(cosines + i) + (leads ? -other : other) * __ldg(cosines + HALF + i);
    }
  }
  return {to_bf16_pair(x[0], x[1]), to_bf16_pair(x[2], x[3]), to_bf16_pair(x[4], x[5]),
          to_bf16_pair(x[6], x[7])};
}

// The norms' weights and the first new token's angles, so that nothing after the wait goes to memory for
// them.
DEVICE void prefetch_constants(const Operands& op, const Segment& segment) {
  if (NORMED && threadIdx.x < 2 * DIM / 8) prefetch_to_l1(op.norms + threadIdx.x * 8);
  if (threadIdx.x < ROTARY / 8)
    prefetch_to_l1(op.angles + i64(max(op.first_new(segment), 0)) * ROTARY + threadIdx.x * 8);
}

DEVICE uint4 read_head(const Operands& op, const Segment& segment, int token, int head) {
  const i64 row = segment.sequence * op.step.width + min(token, op.step.width - 1);
  return reinterpret_cast<const uint4*>(op.qkv + row * op.qkv_stride + head * DIM)[threadIdx.x % 16];
}

DEVICE void put_row(Fresh& rows, uint4 chunk) {
  reinterpret_cast<uint4*>(rows.pieces[threadIdx.x / 16])[threadIdx.x % 16] = chunk;
}

// Makes the keys and values of eight of the step's tokens, for this block and for the cache.
DEVICE void append(Shared& shared, const Operands& op, const Segment& segment, const int* pages, int first) {
  const int wanted = first + threadIdx.x / 16, position = min(wanted, segment.end - 1);
  const int token = position - op.first_new(segment);
  uint4* target = reinterpret_cast<uint4*>(op.key(pages, segment.kv_head, position)) + threadIdx.x % 16;
  const uint4 value = read_head(op, segment, token, HEADS + KV_HEADS + segment.kv_head);
  const uint4 key =
      normalise_and_turn(op, read_head(op, segment, token, HEADS + segment.kv_head), true, position);
  put_row(shared.keys, key), put_row(shared.values, value);
  if (position == wanted) target[0] = key, target[HALF_PAGE / 8] = value;
}

DEVICE void sync_multiplying_warps() { named_wait(1, 32 * WARPS); }

// Prepares the segment's queries, and takes in those of the step's tokens that fall to this block.
DEVICE void start(Softmax& softmax, Shared& shared, const Operands& op, const Segment& segment, int warp) {
  const int row = threadIdx.x / 16, flat = segment.first_row + row;
  const int* pages = op.pages(segment);
  int first = max(op.first_new(segment), segment.begin);
  prefetch_constants(op, segment);
  if (first < segment.end) prefetch_to_l1(pages + first / PAGE);
  pdl_wait();
  const uint4 query = read_head(op, segment, flat / SHARING, segment.kv_head * SHARING + flat % SHARING);
  if (first < segment.end) append(shared, op, segment, pages, first);
  put_row(shared.queries,
          normalise_and_turn(op, query, false, min(op.position(segment, row), segment.length - 1)));
  sync_multiplying_warps();
#pragma unroll
  for (int i = 0; i < 4; ++i)
    softmax.queries[i] = load_matrices(shared.queries.pieces[lane_id() % 8] + 32 * i + lane_id() / 8 * 8);

  while (first < segment.end) {
    if (warp == 0) {
      const int present = min(segment.end - first, 8);
      const auto visible = [&](int j) {
        return min(op.position(segment, 2 * quad_lane() + j) + 1 - first, present);
      };
      softmax.weigh(shared.keys, warp, present, {visible(0), visible(1)});
      softmax.mix(shared.values, warp, present);
    }
    if ((first += 8) >= segment.end) break;
    sync_multiplying_warps();
    append(shared, op, segment, pages, first);
    sync_multiplying_warps();
  }
}

DEVICE void attend(Shared& shared, const Operands& op, const Segment& segment, int warp, Cursor<SLOTS>& at) {
  Softmax softmax;
  start(softmax, shared, op, segment, warp);
#pragma unroll 1
  for (int present = op.end_of_old(segment) - segment.begin; present > 0; present -= UNIT) {
    shared.ring.await_full(at);
    softmax.weigh(shared.slots[at.stage], warp, present, {present, present});
    shared.ring.release(at), at.advance();
    shared.ring.await_full(at);
    softmax.mix(shared.slots[at.stage], warp, present);
    shared.ring.release(at), at.advance();
  }
  softmax.save(shared.parts[warp]);
  sync_multiplying_warps();

  Merged merged;
#pragma unroll
  for (const Part& part : shared.parts) merged.add(Merged::of(part));
  if (segment.first_block == segment.last_block) {
    merged.store(op.step, segment);
  } else {
    merged.save(segment.part(op.step, blockIdx.x));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    hopper_decode(const int* lengths, int sequences, int width, Part* parts, u8* output, float* output_scales,
                  const u16* qkv, int qkv_stride, u16* cache, const int* page_table, int table_stride,
                  const int* slots, const float* angles, const float* norms) {
  static_assert(THREADS == 32 * (WARPS + 1) && sizeof(Shared) <= SHARED_BYTES);
  const Step step = {lengths, sequences, width, parts, output, output_scales};
  const Operands op = {step, qkv, qkv_stride, cache, page_table, table_stride, slots, angles, norms};
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int warp = warp_id();
  if (threadIdx.x == 0) shared.ring.init(1, WARPS);
  __syncthreads();
  Cursor<SLOTS> at;
  for_each_segment(step, [&](const Segment& segment) {
    warp == WARPS ? load_old_keys(shared, op, segment, at) : attend(shared, op, segment, warp, at);
  });
  pdl_wait();  // for a block that had no share
}
