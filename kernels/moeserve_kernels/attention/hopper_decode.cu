// A decode step's whole attention in one launch: head norms, RoPE, the cache append, and the attention
// itself.
//
// A segment is one sequence's keys under one key head, for eight query rows. Blocks get equal shares of the
// segments, so no mix of lengths leaves a multiprocessor idle. Where several blocks share a segment, the last
// of them to finish merges their parts.
//
// Keys and values go from memory straight into tensor-core fragments, as the first operand of both products.
#include "attention/shares.cuh"

constexpr int DIM = 128, ROWS = 8, WARPS = THREADS / 32, SHARING = HEADS / KV_HEADS;
constexpr int UNIT = 16 * WARPS;  // keys that a block takes at a time
constexpr int HALF_PAGE = KV_HEADS * PAGE * DIM;
constexpr int PARTS_AT_ONCE = 12;
constexpr float NO_SCORE = -1e30f;

// The softmax of eight rows over some of their keys.
struct alignas(16) Part {
  float mixed[ROWS][DIM + 4];  // padded against bank conflicts
  float2 peak_and_total[ROWS];
};

struct Shared {
  Part parts[WARPS];
  uint4 queries[ROWS][DIM / 8];
  bool merges;
};

struct Operands {
  const u16* qkv;
  int qkv_stride;
  u16* cache;
  const int* page_table;
  int table_stride;
  const int *slots, *lengths;
  int sequences, width;
  const float *angles, *norms;
  Part*
      parts;  // two for each block: the end of a segment that others began, and the start of one they finish
  int* finished;  // for each block, the parts done of the segment that it starts; zero between launches
  u8* output;
  float* output_scales;
};

struct Segment {
  int sequence, kv_head, first_row;
  int length, begin, end;  // the sequence's keys, and this block's
  const int* pages;

  DEVICE u16* key(const Operands& op, int position) const {
    return op.cache + i64(pages[position / PAGE]) * (2 * HALF_PAGE) +
           (kv_head * PAGE + position % PAGE) * DIM;
  }

  DEVICE int position(const Operands& op, int row) const {
    return length - op.width + (first_row + row) / SHARING;
  }
};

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

// Prepares the segment's queries, and appends those of the step's keys and values that fall to this block.
DEVICE void take_new_tokens(Shared& shared, const Operands& op, const Segment& segment) {
  const int row = threadIdx.x / 16, chunk = threadIdx.x % 16, first_new = segment.length - op.width;
  const auto read = [&](int token, int head) {
    const u16* source =
        op.qkv + i64(segment.sequence * op.width + min(token, op.width - 1)) * op.qkv_stride + head * DIM;
    return reinterpret_cast<const uint4*>(source)[chunk];
  };
  const int flat = segment.first_row + row;
  const uint4 query = read(flat / SHARING, segment.kv_head * SHARING + flat % SHARING);
  for (int first = max(first_new, segment.begin); first < segment.end; first += ROWS) {
    const int position = min(first + row, segment.end - 1), token = position - first_new;
    const uint4 value = read(token, HEADS + KV_HEADS + segment.kv_head);
    const uint4 key = normalise_and_turn(op, read(token, HEADS + segment.kv_head), true, position);
    uint4* target = reinterpret_cast<uint4*>(segment.key(op, position)) + chunk;
    if (position == first + row) target[0] = key, target[HALF_PAGE / 8] = value;
  }
  shared.queries[row][chunk] =
      normalise_and_turn(op, query, false, min(segment.position(op, row), segment.length - 1));
  __syncthreads();
}

// A lane's share of 16 keys and values. Past the end they are zeros, since unwritten cache may hold NaN.
struct Tile {
  uint4 keys[2][4], values[4][2];

  DEVICE void fetch_keys(const u16* first, int present) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int key = quad() + i / 4 * 8;
      keys[i / 4][i % 4] =
          key < present ? read_once_16(first + key * DIM + (quad_lane() + i % 4 * 4) * 8) : uint4{};
    }
  }

  DEVICE void fetch_values(const u16* first, int present) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int key = 2 * quad_lane() + i / 2 % 2 + i / 4 * 8;
      values[i / 2][i % 2] =
          key < present ? read_once_16(first + HALF_PAGE + key * DIM + (quad() + i % 2 * 8) * 8) : uint4{};
    }
  }
};

// The norms' weights and the first new token's angles, so that nothing after the wait goes to memory for
// them.
DEVICE void prefetch_constants(const Operands& op, const Segment& segment) {
  if (NORMED && threadIdx.x < 2 * DIM / 8) prefetch_to_l1(op.norms + threadIdx.x * 8);
  if (threadIdx.x < ROTARY / 8)
    prefetch_to_l1(op.angles + i64(max(segment.length - op.width, 0)) * ROTARY + threadIdx.x * 8);
}

// A warp's registers hold too few keys to cover the memory's latency, so it asks L2 for later ones.
DEVICE void prefetch_tile(const Operands& op, const Segment& segment, int first, bool values) {
  if (first >= segment.end) return;
  prefetch_to_l2(segment.key(op, first) + values * HALF_PAGE, min(segment.end - first, 16) * DIM * 2);
}

// Each warp takes every WARPS-th tile. A lane follows rows 2 * quad_lane and the next.
DEVICE void attend(Shared& shared, const Operands& op, const Segment& segment, int warp, bool& started) {
  int first = segment.begin + 16 * warp;
  Tile tile;
  const auto keys_at = [&](int first) { return first < segment.end ? segment.key(op, first) : op.cache; };
  const u16* source = keys_at(first);
  // Keys of earlier steps are on their way while the projection before this kernel still runs.
  const bool old = first + 16 <= segment.length - op.width;
  if (old) tile.fetch_keys(source, segment.end - first), tile.fetch_values(source, segment.end - first);
  if (lane_id() < 2 * AHEAD) prefetch_tile(op, segment, first + (1 + lane_id() / 2) * UNIT, lane_id() % 2);
  prefetch_constants(op, segment);
  if (!started) await_inputs(), started = true;
  take_new_tokens(shared, op, segment);
  if (!old) tile.fetch_keys(source, segment.end - first), tile.fetch_values(source, segment.end - first);

  uint4 queries[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) queries[i] = shared.queries[quad()][quad_lane() + 4 * i];
  const int last_seen[2] = {segment.position(op, 2 * quad_lane()), segment.position(op, 2 * quad_lane() + 1)};
  float mixed[8][4] = {}, peak[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
#pragma unroll 1
  for (; first < segment.end; first += UNIT) {
    source = keys_at(first + UNIT);
    float halves[2][4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 &upper = tile.keys[0][i / 2], &lower = tile.keys[1][i / 2];
      const int w = i % 2 * 2;
      const u32 keys[4] = {word(upper, w), word(lower, w), word(upper, w + 1), word(lower, w + 1)};
      mma_bf16(halves[i % 2], keys, word(queries[i / 2], w), word(queries[i / 2], w + 1));
    }
    if (AHEAD && lane_id() < 2) prefetch_tile(op, segment, first + (1 + AHEAD) * UNIT, lane_id());
    tile.fetch_keys(source, segment.end - first - UNIT);

    float weights[4], fade[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float scores[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float score = (halves[0][2 * half + row] + halves[1][2 * half + row]) * SCALE;
        scores[half] = first + quad() + 8 * half <= last_seen[row] ? score : __uint_as_float(0xFF800000);
      }
      const float highest = fmaxf(peak[row], max_over<32, 4>(fmaxf(scores[0], scores[1])));
      fade[row] = fast_exp2(peak[row] - highest), peak[row] = highest;
      weights[row] = fast_exp2(scores[0] - highest), weights[2 + row] = fast_exp2(scores[1] - highest);
      total[row] = total[row] * fade[row] + weights[row] + weights[2 + row];
    }
    const u32 early = transpose_8x8(to_bf16_pair(weights[0], weights[1])),
              late = transpose_8x8(to_bf16_pair(weights[2], weights[3]));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      u32 values[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const u32 even_key = word(tile.values[j / 2 * 2][i / 4], i % 4),
                  odd_key = word(tile.values[j / 2 * 2 + 1][i / 4], i % 4);
        values[j] = __byte_perm(even_key, odd_key, j % 2 ? 0x7632 : 0x5410);
        mixed[i][j] *= fade[j % 2];
      }
      mma_bf16(mixed[i], values, early, late);
    }
    tile.fetch_values(source, segment.end - first - UNIT);
  }

  Part& part = shared.parts[warp];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float sum = sum_over<32, 4>(total[row]);
    if (quad() == 0) part.peak_and_total[2 * quad_lane() + row] = {peak[row], sum};
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      float* channels = part.mixed[2 * quad_lane() + row] + (quad() + i / 4 * 8) * 8 + i % 4 * 2;
      *reinterpret_cast<float4*>(channels) = {mixed[i][row], mixed[i][2 + row], mixed[i + 1][row],
                                              mixed[i + 1][2 + row]};
    }
  }
  __syncthreads();
}

template <bool PAST_L1, typename T>
DEVICE T read(const T* pointer) {
  return PAST_L1 ? __ldcg(pointer) : *pointer;
}

// A thread's eight channels of one row, over one part or several.
struct Merged {
  float mixed[8] = {}, peak = NO_SCORE, total = 0;

  template <bool FROM_OTHER_BLOCKS>
  DEVICE static Merged of(const Part& part) {
    const float4* channels =
        reinterpret_cast<const float4*>(part.mixed[threadIdx.x / 16]) + threadIdx.x % 16 * 2;
    const float2 sums = read<FROM_OTHER_BLOCKS>(part.peak_and_total + threadIdx.x / 16);
    const float4 low = read<FROM_OTHER_BLOCKS>(channels), high = read<FROM_OTHER_BLOCKS>(channels + 1);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, sums.x, sums.y};
  }

  DEVICE void add(const Merged& other) {
    const float highest = fmaxf(peak, other.peak), keep = fast_exp2(peak - highest),
                take = fast_exp2(other.peak - highest);
#pragma unroll
    for (int i = 0; i < 8; ++i) mixed[i] = mixed[i] * keep + other.mixed[i] * take;
    total = total * keep + other.total * take, peak = highest;
  }

  DEVICE void save(Part& part) const {
    float4* channels = reinterpret_cast<float4*>(part.mixed[threadIdx.x / 16]) + threadIdx.x % 16 * 2;
    channels[0] = {mixed[0], mixed[1], mixed[2], mixed[3]},
    channels[1] = {mixed[4], mixed[5], mixed[6], mixed[7]};
    if (threadIdx.x % 16 == 0) part.peak_and_total[threadIdx.x / 16] = {peak, total};
  }

  DEVICE void store(const Operands& op, const Segment& segment) const {
    const int flat = segment.first_row + threadIdx.x / 16, chunk = threadIdx.x % 16;
    const i64 head = i64(segment.sequence * op.width + flat / SHARING) * HEADS + segment.kv_head * SHARING +
                     flat % SHARING;
    const float share = __frcp_rn(fmaxf(total, 1e-30f));
    u32 pairs[4];
    u16 bytes[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = to_bf16_pair(mixed[2 * i] * share, mixed[2 * i + 1] * share);
    const float scale = FP8_OUTPUT ? quantize_group<POWER_OF_TWO>(pairs, bytes) : 0;
    if (flat >= op.width * SHARING) return;
    if (FP8_OUTPUT) {
      reinterpret_cast<uint2*>(op.output)[head * 16 + chunk] = {bytes[0] | u32(bytes[1]) << 16,
                                                                bytes[2] | u32(bytes[3]) << 16};
      if (chunk == 0) op.output_scales[head] = scale;
    } else {
      reinterpret_cast<uint4*>(op.output)[head * 16 + chunk] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
};

DEVICE void finish(Shared& shared, const Operands& op, const Segment& segment, int first_block,
                   int last_block) {
  Merged merged;
#pragma unroll
  for (const Part& part : shared.parts) merged.add(Merged::of<false>(part));
  if (first_block != last_block) {
    merged.save(op.parts[2 * blockIdx.x + (blockIdx.x == first_block)]);
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      shared.merges = atomicAdd(op.finished + first_block, 1) == last_block - first_block;
      __threadfence();
      if (shared.merges) op.finished[first_block] = 0;
    }
    __syncthreads();
    if (!shared.merges) return;
    merged = {};
    for (int first = first_block; first <= last_block; first += PARTS_AT_ONCE) {
      Merged others[PARTS_AT_ONCE];  // all are asked for before any is used
#pragma unroll
      for (int i = 0; i < PARTS_AT_ONCE; ++i) {
        if (first + i <= last_block)
          others[i] = Merged::of<true>(op.parts[2 * (first + i) + (first + i == first_block)]);
      }
#pragma unroll
      for (const Merged& other : others) merged.add(other);
    }
  }
  merged.store(op, segment);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    hopper_decode(const u16* qkv, int qkv_stride, u16* cache, const int* page_table, int table_stride,
                  const int* slots, const int* lengths, int sequences, int width, const float* angles,
                  const float* norms, Part* parts, int* finished, u8* output, float* output_scales) {
  static_assert(THREADS == ROWS * 16 && sizeof(Shared) <= SHARED_BYTES && sizeof(Part) == PART_BYTES);
  const Operands op = {qkv,   qkv_stride, cache, page_table, table_stride, slots,  lengths,      sequences,
                       width, angles,     norms, parts,      finished,     output, output_scales};
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int warp = warp_id();
  Share<UNIT> share = {lengths, sequences, KV_HEADS * ceil_div(width * SHARING, ROWS)};
  share.choose_size();
  share.find_start();
  bool started = false;
  const int stop = (blockIdx.x + 1) * share.size;
  for (int unit = stop - share.size; unit < stop && share.sequence < sequences;) {
    const int sequence = share.sequence, units = share.units(sequence), length = lengths[sequence];
    const int index = (unit - share.sequence_start) / units, start = share.sequence_start + index * units;
    const int last_used = start + share.used_units(sequence) - 1;
    if (unit <= last_used) {
      const int begin = (unit - start) * UNIT, end = min((stop - start) * UNIT, length);
      const int* pages = page_table + i64(slots[sequence]) * table_stride;
      const Segment segment = {sequence, index % KV_HEADS, index / KV_HEADS * ROWS, length, begin, end,
                               pages};
      attend(shared, op, segment, warp, started);
      finish(shared, op, segment, start / share.size, last_used / share.size);
    }
    unit = start + units;
    if (index + 1 == share.segments_each) ++share.sequence, share.sequence_start = unit;
  }
  if (!started) await_inputs();
}
