// Gated delta net decode: convolution, recurrence, gated RMSNorm and quantisation in one launch.
//
// A CTA holds one head's 128 x 128 FP32 matrix in registers, for one sequence's 1 + DRAFTS tokens at most.
// Reading the matrix bounds it, so writes are deferred: a token only logs its rank-1 update, every step
// replays the log in one FP16 GEMM, and the matrix is stored only when the log could overflow. Rejected
// drafts are not replayed. Another GEMM multiplies the matrix by the keys and queries of four tokens, and the
// products of those vectors with each other then account for the updates between them.
#include "ops/gated_delta_net/delta_state.cuh"

constexpr int WARPS = THREADS / 32, AT_ONCE = 4;
constexpr int QUERY = 0, KEY = 1, VALUE = 2;

// Rows are padded against bank conflicts.
struct Shared {
  Update log[MOST_UPDATES + AT_ONCE];
  float taps[TAPS][3][DIM], norm[DIM];
  u16 inputs[BEFORE + AT_ONCE][3][DIM], output_gates[AT_ONCE][DIM];
  u16 vectors[AT_ONCE][2][DIM + 8];  // FP16 queries and keys
  float values[AT_ONCE][DIM + 8], reads[AT_ONCE][DIM + 8];
  float decays[AT_ONCE], strengths[AT_ONCE];
};

DEVICE float4& four(float* x, int index) { return reinterpret_cast<float4*>(x)[index]; }

DEVICE float4 four(const float* x, int index) { return reinterpret_cast<const float4*>(x)[index]; }

DEVICE uint2& four(u16* x, int index) { return reinterpret_cast<uint2*>(x)[index]; }

DEVICE float4 widen(uint2 x) { return {first_of(x.x), second_of(x.x), first_of(x.y), second_of(x.y)}; }

DEVICE uint2 to_f16(float4 x) { return {to_f16_pair(x.x, x.y), to_f16_pair(x.z, x.w)}; }

DEVICE float4 multiply_add(float4 a, float4 b, float4 c) {
  return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w)};
}

DEVICE float4 times(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

DEVICE float squares(float4 x) { return sum_over<32>(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w); }

// A warp's 16 rows.
struct Matrix {
  float cells[DIM / 8][4];

  DEVICE void load(const HeadState& state) {
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) {
      const uint4 bits = stream_16(state.matrix[threadIdx.x / 32][i] + lane_id());
#pragma unroll
      for (int j = 0; j < 4; ++j) cells[i][j] = __uint_as_float(word(bits, j));
    }
  }

  DEVICE void store(HeadState& state) const {
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i)
      state.matrix[threadIdx.x / 32][i][lane_id()] = {cells[i][0], cells[i][1], cells[i][2], cells[i][3]};
  }

  // Takes 1 to 16 updates. The decays after each are folded into its correction.
  DEVICE void replay(const Update* log, int count) {
    float decay = lane_id() < count ? log[lane_id()].decay : 1;  // then from this update to the last
#pragma unroll
    for (int distance = 1; distance < 16; distance *= 2)
      decay *= __shfl_sync(ALL_LANES, decay, min(lane_id() + distance, 31));
    const auto weight = [&](int update) {
      const float later = __shfl_sync(ALL_LANES, decay, update + 1);
      return update < count ? later : 0;
    };
    // The last stands in for absent ones, which may hold NaN.
    const auto entry = [&](int update) -> const Update& { return log[min(update, count - 1)]; };
    const uint4 pairs = load_matrices_transposed(entry(lane_id() / 16 * 8 + lane_id() % 8).correction +
                                                 threadIdx.x / 32 * 16 + lane_id() / 8 % 2 * 8);
    u32 corrections[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = from_f16_pair(word(pairs, i));
      const int first = i / 2 * 8 + 2 * quad_lane();
      corrections[i] = to_f16_pair(pair.x * weight(first), pair.y * weight(first + 1));
    }
    decay = __shfl_sync(ALL_LANES, decay, 0);
#pragma unroll
    for (int i = 0; i < DIM / 8; i += 2) {
      const uint4 keys = load_matrices_transposed(entry(lane_id() % 16).key + 8 * (i + lane_id() / 16));
#pragma unroll
      for (int j = 0; j < 8; ++j) cells[i + j / 4][j % 4] *= decay;
      mma_f16(cells[i], corrections, keys.x, keys.y), mma_f16(cells[i + 1], corrections, keys.z, keys.w);
    }
  }

  // Sixteen keys of it, as the left side of a GEMM.
  DEVICE void round(u32 (&pairs)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = to_f16_pair(cells[2 * step + i / 2][i % 2 * 2], cells[2 * step + i / 2][i % 2 * 2 + 1]);
  }
};

// One head of one sequence, and the tokens that are taken at once.
struct Pass {
  Slot& slot;
  int head, position, count;
  i64 token;
  Update *log, *shared_log;  // where their updates go

  DEVICE void advance() { position += count, token += count, log += count; }

  template <typename Write>
  DEVICE void log_both(int step, Write write) const {
    write(log[step]);
    if (DRAFTS >= AT_ONCE) write(shared_log[step]);
  }
};

// Starts to copy rows of the query's, key's and value's channels.
template <typename T, typename Source>
DEVICE void fetch_rows(T (*rows)[3][DIM], int count, int head, Source source) {
  constexpr int WIDTH = 16 / sizeof(T), CHUNKS = DIM / WIDTH;
#pragma unroll 1
  for (int i = threadIdx.x; i < count * 3 * CHUNKS; i += THREADS) {
    const int row = i / (3 * CHUNKS), part = i / CHUNKS % 3, channel = i % CHUNKS * WIDTH;
    copy_16(rows[row][part] + channel, source(row) + first_channel(head, part) + channel);
  }
}

// A warp takes one token's query, key or value.
DEVICE void convolve(Shared& shared, const Pass& pass, int step, int part) {
  float4 x = {};
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    x = multiply_add(widen(four(shared.inputs[step + tap][part], lane_id())),
                     four(shared.taps[tap][part], lane_id()), x);
  }
  x = {x.x * sigmoid(x.x), x.y * sigmoid(x.y), x.z * sigmoid(x.z), x.w * sigmoid(x.w)};
  if (part == VALUE) {
    four(shared.values[step], lane_id()) = x;
  } else {
    x = times(x, rsqrtf(squares(x) + LENGTH_EPS));
    four(shared.vectors[step][part], lane_id()) = to_f16(x);
  }
  if (part == KEY) pass.log_both(step, [&](Update& update) { four(update.key, lane_id()) = to_f16(x); });
  if (part == VALUE || pass.head % SHARING == 0) {
    four(pass.slot.input(pass.position + step) + first_channel(pass.head, part), lane_id()) =
        four(shared.inputs[BEFORE + step][part], lane_id());
  }
}

// Each lane of a quad follows one token, for two rows of the matrix.
DEVICE void recur(Shared& shared, const Pass& pass, const Matrix& matrix) {
  float products[4] = {}, matches[4] = {};  // of those rows, and of vector `quad`, with its query and key
#pragma unroll
  for (int step = 0; step < DIM / 16; step += 2) {
    const u16* row = shared.vectors[lane_id() % 8 / 2][lane_id() % 2];
    const uint4 vectors = load_matrices(row + 16 * step + lane_id() / 8 * 8);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 first = word(vectors, 2 * i), second = word(vectors, 2 * i + 1);
      u32 rows[4];
      matrix.round(rows, step + i);
      mma_f16(products, rows, first, second), mma_f16(matches, {first, 0, second, 0}, first, second);
    }
  }
  const int own = quad_lane(), warp = threadIdx.x / 32;
  const float strength = shared.strengths[own];
  const float values[2] = {shared.values[own][value_of(warp, 0)], shared.values[own][value_of(warp, 1)]};
  float corrections[2] = {};
#pragma unroll
  for (int step = 0; step < min(AT_ONCE, 1 + DRAFTS); ++step) {
    if (step == pass.count) break;
    const int with_key = 4 * (2 * step + KEY) + own;
    const float query_match = __shfl_sync(ALL_LANES, matches[QUERY], with_key);
    const float key_match = __shfl_sync(ALL_LANES, matches[KEY], with_key), decay = shared.decays[step];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float &read = products[2 * i + QUERY], &known = products[2 * i + KEY];
      if (step == own) corrections[i] = strength * (values[i] - decay * known);
      const float correction = __shfl_sync(ALL_LANES, corrections[i], 4 * quad() + step);
      if (step > own) continue;
      read = fmaf(correction, query_match, decay * read), known = fmaf(correction, key_match, decay * known);
    }
  }
  if (own >= pass.count) return;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    shared.reads[own][value_of(warp, i)] = products[2 * i + QUERY];
    const u16 rounded = to_f16_pair(corrections[i], 0);
    pass.log_both(own, [&](Update& update) { update.correction[16 * warp + 8 * i + quad()] = rounded; });
  }
}

DEVICE float4 gated_norm(Shared& shared, int step) {
  const auto gate = output_gate<SILU>;
  const float4 read = four(shared.reads[step], lane_id()), weights = four(shared.norm, lane_id());
  const float4 z = widen(four(shared.output_gates[step], lane_id()));
  const float4 gains = {gate(z.x) * weights.x, gate(z.y) * weights.y, gate(z.z) * weights.z,
                        gate(z.w) * weights.w};
  return multiply_add(times(read, inverse_rms(squares(read), EPS)), gains, {});
}

// Takes the row of `output` for one token and head.
DEVICE void store_head(u8* output, float* scales, i64 row, float4 x) {
  const u32 pairs[2] = {to_bf16_pair(x.x, x.y), to_bf16_pair(x.z, x.w)};
  if constexpr (FP8_OUTPUT) {
    u16 bytes[2];
    const float scale = quantize_group<POWER_OF_TWO>(pairs, bytes);
    reinterpret_cast<u32*>(output)[row * 32 + lane_id()] = bytes[0] | u32(bytes[1]) << 16;
    if (lane_id() == 0) scales[row] = scale;
  } else {
    reinterpret_cast<uint2*>(output)[row * 32 + lane_id()] = {pairs[0], pairs[1]};
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    delta_decode(const u16* qkvz, int stride, const u16* ba, int ba_stride, Slot* pool, const int* slots,
                 const int* lengths, int width, const float* taps, const float* rates, const float* biases,
                 const float* norm, u8* output, float* output_scales) {
  static_assert(THREADS == 256 && BEFORE <= AT_ONCE && sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int sequence = blockIdx.x / HEADS, head = blockIdx.x % HEADS, warp = warp_id();
  const int slot = slots[sequence], position = lengths[sequence] - width;
  const i64 first_token = i64(sequence) * width;
  if (slot == 0) {
    pdl_wait();
    for (int step = warp; step < width; step += WARPS)
      store_head(output, output_scales, (first_token + step) * HEADS + head, {});
    return;
  }

  HeadState& state = pool[slot].heads[head];
  const int pending = state.pending(position), kept = pending + width <= MOST_UPDATES ? pending : 0;
  Matrix matrix;
  matrix.load(state);
  const float rate = rates[head], bias = biases[head];
  fetch_rows(shared.taps, TAPS, head, [&](int tap) { return taps + tap * CHANNELS; });
  fetch_rows(shared.inputs, BEFORE, head, [&](int row) { return pool[slot].input(position - BEFORE + row); });
  if (threadIdx.x < DIM / 4) copy_16(shared.norm + 4 * threadIdx.x, norm + 4 * threadIdx.x);
#pragma unroll 1
  for (int i = threadIdx.x; i < pending * int(sizeof(Update) / 16); i += THREADS)
    copy_16(reinterpret_cast<uint4*>(shared.log) + i, reinterpret_cast<const uint4*>(state.log) + i);
  pdl_wait();

  Pass pass = {pool[slot], head, position, 0, first_token, state.log + kept, shared.log + MOST_UPDATES};
#pragma unroll 1
  for (int done = 0;; done += AT_ONCE) {
    pass.count = min(width - done, AT_ONCE);
    const int again = done ? BEFORE : 0;  // the last pass's tokens that the convolution reaches
    const u16* rows = qkvz + pass.token * stride;
    fetch_rows(shared.inputs + BEFORE - again, again + pass.count, head,
               [&](int row) { return rows + i64(row - again) * stride; });
    if (const int step = threadIdx.x / 16, first = threadIdx.x % 16 * 8; step < pass.count)
      copy_16(shared.output_gates[step] + first, rows + i64(step) * stride + CHANNELS + head * DIM + first);
    const int gated_step = THREADS - 1 - threadIdx.x;
    if (gated_step < pass.count) {
      const u16* own = ba + (pass.token + gated_step) * ba_stride + head;
      const Gates gates = gates_of(first_of(own[HEADS]), first_of(own[0]), rate, bias);
      shared.decays[gated_step] = fast_exp2(gates.log2_decay), shared.strengths[gated_step] = gates.strength;
    }
    await_copies();
    __syncthreads();

    if (gated_step < pass.count)
      pass.log_both(gated_step, [&](Update& update) { update.decay = shared.decays[gated_step]; });
#pragma unroll 1
    for (int i = warp; i < 3 * pass.count; i += WARPS) convolve(shared, pass, i / 3, i % 3);
#pragma unroll 1
    for (int i = 0; i < pending && done == 0; i += 16) matrix.replay(shared.log + i, min(pending - i, 16));
    if (done == 0 && kept < pending) {
      matrix.store(state);
      if (threadIdx.x < 2) state.applied[threadIdx.x] = position;
    }
    __syncthreads();
    recur(shared, pass, matrix);
    __syncthreads();
    if (warp < pass.count)
      store_head(output, output_scales, (pass.token + warp) * HEADS + head, gated_norm(shared, warp));
    if (DRAFTS < AT_ONCE || done + AT_ONCE >= width) return;
    matrix.replay(pass.shared_log, AT_ONCE);
    pass.advance();
    __syncthreads();
  }
}
