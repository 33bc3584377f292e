// Chunked gated delta net prefill, second pass: carries each head's matrix through its tiles, in order.
//
// A warpgroup keeps 64 value rows of the transposed matrix in its accumulators. Every GEMM has that shape
// on the left, so results feed the next wgmma from registers, and another warp streams in the tiles by TMA.
// The chain of five dependent GEMMs a tile bounds it, so with SMs to spare a head is split over two.
#include "ops/gated_delta_net/delta_tiles.cuh"

constexpr int STAGES = 3;

struct alignas(1024) Stage {
  KeyTile keys;
  HeadTile head;
};

struct Shared {
  Stage stages[STAGES];
  Ring<STAGES> ring;
};

// Accumulator pair i is in row `quad + 8 * (i % 2)` of the warp's 16, and begins at this column.
DEVICE int pair_column(int i) { return i / 2 * 8 + 2 * quad_lane(); }

DEVICE float2 pair_at(const float* row, int i) {
  return *reinterpret_cast<const float2*>(row + pair_column(i));
}

// d (+)= a @ tile^T, where the tile's squares lie along the contracted axis.
template <int STEPS>
DEVICE void start_gemm(float (&d)[TILE / 2], u32 (&a)[STEPS][4], const u8* tile, bool accumulate) {
  pin(d), pin(a);
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
    wgmma_f16(d, a[step], describe(tile) + step / 4 * (TILE * 8) + step % 4 * 2, accumulate || step > 0);
  wgmma_commit();
}

struct Matrix {
  float cells[DIM / 2];
  int first_value;  // of the warp's 16

  DEVICE int value(int i) const { return first_value + quad() / 2 * 4 + i % 2 * 2 + quad() % 2; }

  // With the updates that decodes left in the log.
  DEVICE void load(const HeadState& state, int pending) {
#pragma unroll
    for (int i = 0; i < DIM / 4; ++i) {
      const float2 pair = pair_at(state.matrix[value(i)], i);
      cells[2 * i] = pair.x, cells[2 * i + 1] = pair.y;
    }
#pragma unroll 1
    for (const Update* update = state.log; update < state.log + pending; ++update) {
#pragma unroll
      for (int i = 0; i < DIM / 2; ++i) {
        cells[i] = fmaf(update->correction[value(i / 2)], update->key[pair_column(i / 2) + i % 2],
                        cells[i] * update->decay);
      }
    }
  }

  DEVICE void store(HeadState& state) const {
#pragma unroll
    for (int i = 0; i < DIM / 4; ++i)
      *reinterpret_cast<float2*>(state.matrix[value(i)] + pair_column(i)) = {cells[2 * i], cells[2 * i + 1]};
  }
};

// `reads` is the tile's first row, at this warp's channels.
DEVICE void scan_tile(Matrix& matrix, const Stage& stage, u16* reads, int present) {
  const HeadTile& head = stage.head;
  float errors[TILE / 2], read[TILE / 2], corrections[TILE / 2];
  u32 before[DIM / 16][4], operand[TILE / 16][4], lasting[TILE / 16][4];
#pragma unroll
  for (int i = 0; i < DIM / 4; ++i)
    before[i / 4][i % 4] = to_f16_pair(matrix.cells[2 * i], matrix.cells[2 * i + 1]);
  start_gemm(errors, before, stage.keys.keys[0], false);
  start_gemm(read, before, stage.keys.queries[0], false);

  wgmma_wait<1>();
  pin(errors);
#pragma unroll
  for (int step = 0; step < TILE / 16; ++step) {
    const int token = 16 * step + lane_id() / 16 * 8 + lane_id() % 8;
    const uint4 values =
        load_matrices_transposed(head.values[matrix.first_value / 64] +
                                 swizzled(token, matrix.first_value % 64 / 8 + lane_id() / 8 % 2));
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const int i = 4 * step + m;
      const float2 value = from_f16_pair(word(values, m)), fade = pair_at(head.from_start, i);
      operand[step][m] =
          to_f16_pair(fmaf(-fade.x, errors[2 * i], value.x), fmaf(-fade.y, errors[2 * i + 1], value.y));
    }
  }
  start_gemm(corrections, operand, head.solver, false);
  const float decay = head.from_start[TILE - 1];
#pragma unroll
  for (float& cell : matrix.cells) cell *= decay;

  wgmma_wait<1>();
  pin(read), pin(before);
#pragma unroll
  for (int i = 0; i < TILE / 4; ++i) {
    const float2 fade = pair_at(head.from_start, i);
    read[2 * i] *= fade.x, read[2 * i + 1] *= fade.y;
  }

  wgmma_wait<0>();
  pin(corrections), pin(operand);
#pragma unroll
  for (int i = 0; i < TILE / 4; ++i)
    operand[i / 4][i % 4] = to_f16_pair(corrections[2 * i], corrections[2 * i + 1]);
  start_gemm(read, operand, head.matches, true);
#pragma unroll
  for (int i = 0; i < TILE / 4; ++i) {
    const float2 fade = pair_at(head.to_end, i);
    lasting[i / 4][i % 4] = to_f16_pair(corrections[2 * i] * fade.x, corrections[2 * i + 1] * fade.y);
  }
  pin(matrix.cells), pin(lasting);
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < TILE / 16; ++step) {
    wgmma_f16<true>(matrix.cells, lasting[step], describe(stage.keys.keys[0], sizeof(Square)) + step * 16 * 8,
                    true);
  }
  wgmma_commit();

  wgmma_wait<1>();
  pin(read), pin(operand);
#pragma unroll
  for (int i = 0; i < TILE / 8; ++i) {
    const uint2 channels = {transpose_8x8(to_f16_pair(read[4 * i], read[4 * i + 1])),
                            transpose_8x8(to_f16_pair(read[4 * i + 2], read[4 * i + 3]))};
    const int token = 8 * i + quad();
    if (token < present) reinterpret_cast<uint2*>(reads + token * HEADS * DIM)[quad_lane()] = channels;
  }
  wgmma_wait<0>();
  pin(matrix.cells), pin(lasting);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_scan(Slot* pool, const int* slots, const int* lengths, const int* starts, int sequences,
               const KeyTile* key_tiles, const HeadTile* head_tiles, u16* reads, int num_sms) {
  static_assert(THREADS == 3 * WARPGROUP && sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Chunks chunks = {slots, lengths, starts, sequences};
  int used = 0;  // chunks up to the last that is not padding
  for (int i = lane_id(); i < sequences; i += 32) used = slots[i] ? i + 1 : used;
  used = __shfl_sync(ALL_LANES, int(max_over<32>(used)), 0);  // wgmma needs branches known to be uniform
  const int parts = 2 * HEADS * used <= num_sms ? 2 : 1, warps = 8 / parts, warp = warp_id();
  const int chunk = blockIdx.x / parts / HEADS, head = blockIdx.x / parts % HEADS;
  const int count = chunk < sequences && slots[chunk] ? starts[chunk + 1] - starts[chunk] : 0;
  if (threadIdx.x == 0) shared.ring.init(1, warps);
  __syncthreads();
  pdl_wait();
  if (count == 0) return;

  Cursor<STAGES> at;
  if (warp >= 8) {
    give_up_registers<40>();
    if (threadIdx.x > 2 * WARPGROUP) return;
    const i64 first = chunks.first_tile(chunk);
    for (i64 tile = first; tile < first + ceil_div(count, TILE); ++tile, at.advance()) {
      u64* filled = shared.ring.await_empty(at);
      Stage& stage = shared.stages[at.stage];
      barrier_arrive_expecting(filled, sizeof(KeyTile) + sizeof(HeadTile));
      copy_bulk(&stage.keys, key_tiles + tile * KEY_HEADS + head / SHARING, sizeof(KeyTile), filled, false);
      copy_bulk(&stage.head, head_tiles + tile * HEADS + head, sizeof(HeadTile), filled, false);
    }
  } else {
    take_registers<232>();
    if (warp >= warps) return;
    HeadState& state = pool[slots[chunk]].heads[head];
    Matrix matrix;
    matrix.first_value = 16 * (blockIdx.x % parts * 4 + warp);
    const int half = matrix.first_value / 64, length = lengths[chunk];
    matrix.load(state, state.pending(length - count, half));
    reads += (i64(starts[chunk]) * HEADS + head) * DIM + matrix.first_value;
#pragma unroll 1
    for (int present = count; present > 0; present -= TILE, reads += TILE * HEADS * DIM, at.advance()) {
      shared.ring.await_full(at);
      scan_tile(matrix, shared.stages[at.stage], reads, present);
      shared.ring.release(at);
    }
    matrix.store(state);
    named_wait(1 + half, WARPGROUP);  // every warp has read `applied`
    if (threadIdx.x % WARPGROUP == 0) state.applied[half] = length;
  }
}
