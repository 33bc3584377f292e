// Gated delta net decode: convolution, recurrence, gated RMSNorm and quantisation in one launch.
//
// A CTA holds one head's 128 x 128 FP32 matrix in registers, for one sequence's 1 + DRAFTS tokens at most.
// Reading the matrix bounds it, so writes are deferred: a token only logs its rank-1 update, every step
// replays the log, and the matrix is stored once in FLUSH_EVERY tokens. Rejected drafts are not replayed.
// All of that is older than the previous kernel, so it is done before that one has finished.
#include "ops/gated_delta_net/delta_state.cuh"

// Before the recurrence warps 0 to 2 convolve the query, key and value, and the next one takes the gates.
constexpr int GATE_WARP = 3;

struct Shared {
  Update log[MOST_UPDATES];
  float inputs[3][DIM], read[DIM];
  float decay, strength;
  u64 log_loaded;
};

DEVICE float at(const float4& x, int i) { return i == 0 ? x.x : i == 1 ? x.y : i == 2 ? x.z : x.w; }

DEVICE float4& four(float* x, int index) { return reinterpret_cast<float4*>(x)[index]; }

DEVICE float4 four(const float* x, int index) { return reinterpret_cast<const float4*>(x)[index]; }

DEVICE float4 widen(uint2 x) { return {first_of(x.x), second_of(x.x), first_of(x.y), second_of(x.y)}; }

DEVICE float4 multiply_add(float4 a, float4 b, float4 c) {
  return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w)};
}

DEVICE float4 times(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

DEVICE float dot(float4 a, float4 b, float sum = 0) {
  return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
}

// A thread's four rows by 16 keys. Eight neighbouring lanes share the rows.
struct Matrix {
  float4 cells[4][4];

  DEVICE static int rows() { return threadIdx.x / 8; }

  DEVICE static int keys(int j) { return 8 * j + threadIdx.x % 8; }

  DEVICE void load(const HeadState& state) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint4 bits = stream_16(state.matrix[4 * rows() + i / 4] + 4 * keys(i % 4));
      cells[i / 4][i % 4] = {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
                             __uint_as_float(bits.w)};
    }
  }

  DEVICE void store(HeadState& state) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) four(state.matrix[4 * rows() + i / 4], keys(i % 4)) = cells[i / 4][i % 4];
  }

  DEVICE void scale(float factor) {
#pragma unroll
    for (int i = 0; i < 16; ++i) cells[i / 4][i % 4] = times(cells[i / 4][i % 4], factor);
  }

  DEVICE void add(float4 correction, const float* key) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float4 k = four(key, keys(j));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float c = at(correction, i);
        cells[i][j] = multiply_add({c, c, c, c}, k, cells[i][j]);
      }
    }
  }

  // Decays are folded into the corrections, which leaves one FMA for each cell and update.
  DEVICE void replay(const Update* log, int count) {
    float decay = 1;
    for (int i = 0; i < count; ++i) decay *= log[i].decay;
    scale(decay);
    decay = 1;
#pragma unroll 1
    for (int i = count - 1; i >= 0; decay *= log[i--].decay)
      add(times(four(log[i].correction, rows()), decay), log[i].key);
  }

  DEVICE float4 times_vector(const float* x) const {
    float sums[4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float4 part = four(x, keys(j));
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = dot(cells[i][j], part, sums[i]);
    }
    return {sum_over<8>(sums[0]), sum_over<8>(sums[1]), sum_over<8>(sums[2]), sum_over<8>(sums[3])};
  }
};

// A lane's four channels of the query, the key or the value.
struct Convolution {
  const u16* inputs;  // of the step's first token
  int stride, channel, position;
  const float* taps;
  Slot& slot;

  DEVICE float4 tap(int index) const { return four(taps + index * CHANNELS + channel, 0); }

  DEVICE uint2 input(int step) const {
    const u16* row = step < 0 ? slot.input(position + step) : inputs + i64(step) * stride;
    return *reinterpret_cast<const uint2*>(row + channel);
  }

  DEVICE float4 of_earlier_tokens(int step) const {
    float4 sum = {};
#pragma unroll
    for (int back = 1; back < TAPS; ++back)
      sum = multiply_add(widen(input(step - back)), tap(TAPS - 1 - back), sum);
    return sum;
  }
};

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
  static_assert(THREADS == 256 && sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int sequence = blockIdx.x / HEADS, head = blockIdx.x % HEADS, warp = warp_id();
  const int slot = slots[sequence], position = lengths[sequence] - width;
  const i64 first_token = i64(sequence) * width;
  if (slot == 0) {
    pdl_wait();
    for (int step = warp; step < width; step += THREADS / 32)
      store_head(output, output_scales, (first_token + step) * HEADS + head, {});
    return;
  }

  HeadState& state = pool[slot].heads[head];
  int logged = state.pending(position);
  Matrix matrix;
  matrix.load(state);
  const int column = warp < 2 ? warp * KEY_HEADS + head / SHARING : 2 * KEY_HEADS + (warp - 2) * HEADS + head;
  const Convolution conv = {
      qkvz + first_token * stride, stride, column * DIM + 4 * lane_id(), position, taps, pool[slot]};
  float4 earlier = {}, weights = {};  // the newest tap's, or the norm's
  float rate = 0, bias = 0;
  if (warp < GATE_WARP) earlier = conv.of_earlier_tokens(0), weights = conv.tap(TAPS - 1);
  if (warp == GATE_WARP) weights = four(norm, lane_id()), rate = rates[head], bias = biases[head];
  if (threadIdx.x == 4 * 32) {
    barrier_init(&shared.log_loaded, 1);
    barrier_arrive_expecting(&shared.log_loaded, logged * sizeof(Update));
    if (logged) copy_bulk(shared.log, state.log, logged * sizeof(Update), &shared.log_loaded, true);
  }
  if (blockIdx.x >= FIRST_WAVE) {  // the previous kernel ended before this CTA could start
    pdl_wait();
    if (warp <= GATE_WARP) prefetch_to_l1(conv.inputs + conv.channel);
    if (warp == GATE_WARP) prefetch_to_l1(ba + first_token * ba_stride + head + lane_id() % 2 * HEADS);
  }
  __syncthreads();
  barrier_wait(&shared.log_loaded, 0);
  matrix.replay(shared.log, logged);
  if (logged >= FLUSH_EVERY) {
    matrix.store(state), logged = 0;
    if (threadIdx.x < 2) state.applied[threadIdx.x] = position;
  }
  pdl_wait();

#pragma unroll 1
  for (int step = 0;;) {
    Update& update = state.log[logged + step];
    const uint2 raw = warp <= GATE_WARP ? conv.input(step) : uint2{};
    float4 x = widen(raw);
    if (warp < GATE_WARP) {
      x = multiply_add(x, weights, earlier);
      x = {x.x * sigmoid(x.x), x.y * sigmoid(x.y), x.z * sigmoid(x.z), x.w * sigmoid(x.w)};
      if (warp < 2) x = times(x, rsqrtf(sum_over<32>(dot(x, x)) + LENGTH_EPS));
      four(shared.inputs[warp], lane_id()) = x;
      if (warp == 1) four(update.key, lane_id()) = x;
      if (warp == 2 || head % SHARING == 0)
        *reinterpret_cast<uint2*>(conv.slot.input(position + step) + conv.channel) = raw;
    } else if (warp == GATE_WARP) {
      const u16* own = ba + (first_token + step) * ba_stride + head;
      const Gates gates = gates_of(first_of(own[HEADS]), first_of(own[0]), rate, bias);
      if (lane_id() == 0)
        update.decay = shared.decay = fast_exp2(gates.log2_decay), shared.strength = gates.strength;
    }
    __syncthreads();

    // The output is the updated matrix times the query, found without waiting for the update.
    const float *query = shared.inputs[0], *key = shared.inputs[1];
    const float decay = shared.decay, match = sum_over<32>(dot(four(query, lane_id()), four(key, lane_id())));
    const float4 known = matrix.times_vector(key), seen = times(matrix.times_vector(query), decay);
    const float4 error =
        multiply_add(known, {-decay, -decay, -decay, -decay}, four(shared.inputs[2], Matrix::rows()));
    const float4 correction = times(error, shared.strength);
    if (threadIdx.x % 8 == 0) {
      four(shared.read, Matrix::rows()) = multiply_add(correction, {match, match, match, match}, seen);
      four(update.correction, Matrix::rows()) = correction;
    }
    const bool more = DRAFTS && step + 1 < width;
    if (more) matrix.scale(decay), matrix.add(correction, key);
    if (warp == GATE_WARP) {
      const auto gate = output_gate<SILU>;
      x = {gate(x.x) * weights.x, gate(x.y) * weights.y, gate(x.z) * weights.z, gate(x.w) * weights.w};
    }
    __syncthreads();

    if (warp == GATE_WARP) {
      const float4 read = four(shared.read, lane_id());
      const float4 normed = times(read, inverse_rms(sum_over<32>(dot(read, read)), EPS));
      store_head(output, output_scales, (first_token + step) * HEADS + head, multiply_add(normed, x, {}));
    }
    if (!more) return;
    ++step;
    if (warp < GATE_WARP) earlier = conv.of_earlier_tokens(step);
  }
}
