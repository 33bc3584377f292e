// Sparse MLA in MQA mode for few tokens, in one launch: query norm and RoPE, split-KV attention
// over one or two caches, the merge, inverse RoPE and the FP8 cast.
//
// A block serves 16 heads of one token, and the SPLITS blocks of a cluster share its tiles of keys and
// merge through each other's shared memory. Each warp owns 64 channels. It loads its slice of the keys
// straight into mma.sync fragments, where they serve as keys and, transposed, as values, so only scores pass
// through shared memory. One token is bound by latency, and more by widening the rows once for every 16
// heads.
#include "ops/attention/mla/mqa.cuh"

constexpr int HEADS = 16, WARPS = VALUE_DIM / 64;
// Channels past the values only add to the scores. A warp takes them for eight of a tile's keys.
constexpr bool KEY_TAIL = CHANNELS > VALUE_DIM;
static_assert(!KEY_TAIL || !(ROTATED || NORMED));
constexpr int LOOKED_UP = THREADS / KEYS;  // tiles whose rows are being looked up, by a thread for each key
constexpr int OCTETS = KEYS / 8;

struct Shared {
  union {                                             // rows are padded against bank conflicts
    float scores[WARPS + KEY_TAIL][HEADS][KEYS + 8];  // each warp's part of the sum over channels
    float sums[HEADS][VALUE_DIM + 4];
  };
  u16 weights[HEADS][KEYS + 8];
  float4 states[HEADS];  // a head's peak and total
  float rescales[HEADS], squares[WARPS][HEADS];
  const u8 *records[LOOKED_UP][KEYS], *scales[LOOKED_UP][KEYS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == 32 * WARPS);

// This thread's 16 channels of every eighth key, from `quad` on.
struct KeyStream {
  Shared& shared;
  const Arguments& op;
  const Share share;
  const int first, end, channel;
  int found;
  StoredRun stored[OCTETS], stored_tail;
  u32 keys[OCTETS][8], tail[8];

  DEVICE bool owns(int tile) const { return tile < end && threadIdx.x / KEYS == (tile - first) % LOOKED_UP; }

  DEVICE void look_up(int tile) {
    if (owns(tile)) found = share.look_up(op, tile, threadIdx.x % KEYS);
  }

  // The tile's threads share what they have looked up, and start those rows on their way to L1.
  DEVICE void publish(int tile) {
    if (!owns(tile)) return;
    const Row row = locate(op, tile, threadIdx.x % KEYS, found);
    shared.records[threadIdx.x / KEYS][threadIdx.x % KEYS] = row.record;
    shared.scales[threadIdx.x / KEYS][threadIdx.x % KEYS] = row.scales;
    if (tile == first) return;
    const int last_byte = (tile < Share::extra_tiles(op) ? EXTRA_RECORD_BYTES : MAIN_RECORD_BYTES) - 1;
#pragma unroll
    for (int byte = 0; byte < LONGEST_RECORD + 127; byte += 128)
      prefetch_to_l1(row.record + min(byte, last_byte));
    prefetch_to_l1(row.scales);
  }

  // Widens the fetched tile, or fetches the one whose rows are at `place`.
  template <bool WIDEN, RowFormat FORMAT, bool IN_TAIL = false>
  DEVICE void move(int place) {
    if constexpr (FORMAT.body < VALUE_DIM && !IN_TAIL) {
      if (channel >= FORMAT.body) return move<WIDEN, FORMAT, true>(place);
    }
#pragma unroll
    for (int j = 0; j < OCTETS; ++j) {
      if constexpr (WIDEN) {
        stored[j].widen<FORMAT, IN_TAIL>(keys[j]);
      } else {
        const int key = 8 * j + quad();
        stored[j].load<FORMAT, IN_TAIL>(shared.records[place][key], shared.scales[place][key], channel);
      }
    }
    if constexpr (KEY_TAIL && WIDEN) stored_tail.widen<FORMAT, true>(tail);
    if constexpr (KEY_TAIL && !WIDEN)
      stored_tail.load<FORMAT, true>(shared.records[place][threadIdx.x / 4 % KEYS], nullptr,
                                     VALUE_DIM + channel % 64);
  }

  template <bool WIDEN>
  DEVICE void move_tile(int tile) {
    if (tile >= end) return;
    if constexpr (EXTRA != MAIN) {
      if (tile < Share::extra_tiles(op)) return move<WIDEN, EXTRA>((tile - first) % LOOKED_UP);
    }
    move<WIDEN, MAIN>((tile - first) % LOOKED_UP);
  }

  // Widens this tile, and fetches the next. Using any load waits for all that are in flight, hence the order.
  DEVICE void advance_to(int tile) {
    if (tile >= first) move_tile<true>(tile), publish(tile + 2);
    move_tile<false>(tile + 1);
    if (tile >= first) look_up(tile + LOOKED_UP);
  }
};

// The same 16 channels of heads `quad` and `quad + 8`.
struct Query {
  u32 pairs[2][8];

  DEVICE void load(const u16* queries, int heads, int channel) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4* source = reinterpret_cast<const uint4*>(queries + (quad() + 8 * i) * CHANNELS + channel);
      const bool live = quad() + 8 * i < heads;
      const uint4 low = live ? source[0] : uint4{}, high = live ? source[1] : uint4{};
#pragma unroll
      for (int j = 0; j < 8; ++j) pairs[i][j] = word(j < 4 ? low : high, j % 4);
    }
  }

  // The norm only scales a head's scores, so it is left to the softmax.
  DEVICE void prepare(Shared& shared, const float* angles, int channel) {
    const int first_pair = (channel - (CHANNELS - ROTARY)) / 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float squares = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const u32 pair = pairs[i][j];
        squares += first_of(pair) * first_of(pair) + second_of(pair) * second_of(pair);
      }
      if (NORMED) shared.squares[channel / 64][quad() + 8 * i] = quad_sum(squares);
    }
    if (!ROTATED || first_pair < 0) return;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float cos = angles[first_pair + i % 8], sin = angles[ROTARY / 2 + first_pair + i % 8];
      const float a = first_of(pairs[i / 8][i % 8]), b = second_of(pairs[i / 8][i % 8]);
      pairs[i / 8][i % 8] = rotate_pair(a, b, cos, sin);
    }
  }
};

// Scores the eight keys from 8 * j on.
DEVICE void score(float (&part)[HEADS][KEYS + 8], const Query& query, const u32 (&keys)[8], int j) {
  float scores[4] = {};
#pragma unroll
  for (int k = 0; k < 8; k += 2) {
    const u32 a[4] = {query.pairs[0][k], query.pairs[1][k], query.pairs[0][k + 1], query.pairs[1][k + 1]};
    mma_bf16(scores, a, keys[k], keys[k + 1]);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i)
    *reinterpret_cast<float2*>(part[quad() + 8 * i] + 8 * j + 2 * quad_lane()) = {scores[2 * i],
                                                                                  scores[2 * i + 1]};
}

// The online softmax, in which a thread has a sixteenth of the keys, for one head.
struct Softmax {
  float scale, peak = NO_PEAK, total = 0;

  DEVICE void apply_norm(const Shared& shared) {
    float squares = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) squares += shared.squares[warp][threadIdx.x / 16];
    scale *= rsqrtf(squares / CHANNELS + EPS);
  }

  DEVICE void step(Shared& shared, int place) {
    constexpr int OWN = KEYS / 16;
    struct alignas(4 * OWN) Scores {
      float of[OWN];
    };
    const int head = threadIdx.x / 16, key = threadIdx.x % 16 * OWN;
    float scores[OWN] = {}, new_peak = peak;
#pragma unroll
    for (int warp = 0; warp < WARPS + KEY_TAIL; ++warp) {
      const Scores part = *reinterpret_cast<const Scores*>(shared.scores[warp][head] + key);
#pragma unroll
      for (int i = 0; i < OWN; ++i) scores[i] += part.of[i];
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      scores[i] = shared.records[place][key + i] != zero_row() ? scores[i] * scale : 2 * NO_PEAK;
      new_peak = fmaxf(new_peak, scores[i]);
    }
    new_peak = max_over<16>(new_peak);
    const float rescale = fast_exp2(peak - new_peak);
    peak = new_peak, total *= rescale;
#pragma unroll
    for (float& x : scores) total += x = fast_exp2(x - peak);
#pragma unroll
    for (int i = 0; i < OWN; i += 2)
      *reinterpret_cast<u32*>(shared.weights[head] + key + i) = to_bf16_pair(scores[i], scores[i + 1]);
    if (key == 0) shared.rescales[head] = rescale;
  }
};

// sums[k] holds channels 2k and 2k + 1 of the thread's 16, for both of its heads.
DEVICE void add_values(const Shared& shared, const u32 (&values)[OCTETS][8], float (&sums)[8][4]) {
  const float rescales[2] = {shared.rescales[quad()], shared.rescales[quad() + 8]};
#pragma unroll
  for (int i = 0; i < 32; ++i) sums[i / 4][i % 4] *= rescales[i % 4 / 2];
#pragma unroll
  for (int j = 0; j < OCTETS; j += 2) {
    const uint4 w = load_matrices(shared.weights[lane_id() % 16] + 8 * (j + lane_id() / 16));
#pragma unroll
    for (int k = 0; k < 8; ++k)
      mma_bf16(sums[k], {w.x, w.y, w.z, w.w}, transpose_8x8(values[j][k]), transpose_8x8(values[j + 1][k]));
  }
}

// A warp finishes 128 channels of a head, which are one group of FP8 values.
DEVICE void finish(const Shared& shared, const Arguments& op, int token, int head, int channel, float sink,
                   const float* angles) {
  float4 states[SPLITS], parts[SPLITS];
  float peak = fmaxf(sink, NO_PEAK), x[4] = {};
#pragma unroll
  for (int split = 0; split < SPLITS; ++split) {
    states[split] = read_split(split, shared.states + head),
    parts[split] = read_split(split, shared.sums[head] + channel);
    peak = fmaxf(peak, states[split].x);
  }
  float total = fast_exp2(sink - peak);
#pragma unroll
  for (int split = 0; split < SPLITS; ++split) {
    const float weight = fast_exp2(states[split].x - peak);
    total += weight * states[split].y, x[0] += weight * parts[split].x, x[1] += weight * parts[split].y;
    x[2] += weight * parts[split].z, x[3] += weight * parts[split].w;
  }
  const float inverse = total == 0 ? 0 : __frcp_rn(total);
  u32 pairs[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int pair = (channel - (VALUE_DIM - ROTARY)) / 2 + i;
    const bool rotated = ROTATED && pair >= 0;
    const float cos = rotated ? angles[pair] : 1, sin = rotated ? angles[ROTARY / 2 + pair] : 0;
    pairs[i] = rotate_pair(x[2 * i] * inverse, x[2 * i + 1] * inverse, cos, -sin);
  }
  head += blockIdx.y * HEADS;
  store_output(op, token, head, channel, pairs);
  if (channel == 0) store_lse(op, token, head, peak + log2f(total));
}

extern "C" __global__ void __launch_bounds__(THREADS, 64 / KEYS) __cluster_dims__(SPLITS, 1, 1)
    mqa_decode(MQA_PARAMETERS) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Arguments op{MQA_ARGUMENTS};
  const int split = blockIdx.x % SPLITS, token = blockIdx.x / SPLITS, first_head = blockIdx.y * HEADS;
  const int warp = warp_id(), channel = 64 * warp + 16 * quad_lane();
  if (!early) pdl_wait();
  const float* angles = op.angles(token);
  const Share share = Share::of(op, token);
  const int first = share.first, end = share.end;
  KeyStream stream{shared, op, share, first, end, channel};
  stream.look_up(first + threadIdx.x / KEYS);
  if (ROTATED && threadIdx.x < 2) prefetch_to_l1(angles + threadIdx.x * ROTARY / 2);
  if (threadIdx.x < 2 * KEYS) stream.publish(first + threadIdx.x / KEYS);
  __syncthreads();

  Query query, query_tail;
  Softmax softmax{op.scale};
  float sums[8][4] = {};
  // The first round only fetches. One loop keeps the code short, which a lone token must load cold.
#pragma unroll 1
  for (int tile = first - 1; tile < end; ++tile) {
    stream.advance_to(tile);
    if (tile < first) {
      if (early) pdl_wait();
      const u16* own = queries + token * query_stride + first_head * CHANNELS;
      query.load(own, heads - first_head, channel);
      if (KEY_TAIL) query_tail.load(own, heads - first_head, VALUE_DIM + channel % 64);
      query.prepare(shared, angles, channel);
      if (KEY_TAIL) query_tail.prepare(shared, angles, channel);
      continue;
    }
#pragma unroll
    for (int j = 0; j < OCTETS; ++j) score(shared.scores[warp], query, stream.keys[j], j);
    if (KEY_TAIL && warp < OCTETS) score(shared.scores[WARPS + KEY_TAIL - 1], query_tail, stream.tail, warp);
    __syncthreads();
    if (NORMED && tile == first) softmax.apply_norm(shared);
    softmax.step(shared, (tile - first) % LOOKED_UP);
    __syncthreads();
    add_values(shared, stream.keys, sums);
  }

  const float total = sum_over<16>(softmax.total);
  if (threadIdx.x % 16 == 0) shared.states[threadIdx.x / 16] = {softmax.peak, total};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int k = i / 2 * 2, side = i % 2 * 2;
    *reinterpret_cast<float4*>(shared.sums[quad() + 4 * side] + channel + 2 * k) = {
        sums[k][side], sums[k][side + 1], sums[k + 1][side], sums[k + 1][side + 1]};
  }
  constexpr int ROUNDS = HEADS * 4 / WARPS / SPLITS;
  const int own_head = 2 * ROUNDS * split + warp / 4, quarter = warp % 4;
  float sink_scores[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    const int head = first_head + own_head + 2 * i;
    sink_scores[i] = sinks && head < heads ? sinks[head] * LOG2_E : 2 * NO_PEAK;
  }
  if (SPLITS > 1)
    cluster_sync();
  else
    __syncthreads();
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    const int head = own_head + 2 * i;
    if (first_head + head >= heads) break;
    finish(shared, op, token, head, 128 * quarter + 4 * lane_id(), sink_scores[i], angles);
  }
  if (SPLITS > 1) cluster_leave();
}
