// Chunked gated delta net prefill, second pass: carries each head's matrix through its tiles, in order.
//
// Four warps keep 64 value rows of the transposed matrix in their accumulators. Every GEMM has that shape
// on the left, so results feed the next one from registers. The chain of five dependent GEMMs a tile bounds
// it. `Cores` runs them: by wgmma in delta_scan_wgmma.cu, and by mma.sync in delta_scan_mma.cu.
#pragma once
#include "ops/gated_delta_net/delta_tiles.cuh"

// Accumulator pair i is in row `quad + 8 * (i % 2)` of the warp's 16, and begins at this column.
DEVICE int pair_column(int i) { return i / 2 * 8 + 2 * quad_lane(); }

DEVICE float2 pair_at(const float* row, int i) {
  return *reinterpret_cast<const float2*>(row + pair_column(i));
}

struct Matrix {
  float cells[DIM / 2];
  int first_value;  // of the warp's 16

  // With the updates that decodes left in the log.
  DEVICE void load(const HeadState& state, int pending) {
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) {
      const float4 x = state.matrix[first_value / 16][i][lane_id()];
      cells[4 * i] = x.x, cells[4 * i + 1] = x.y, cells[4 * i + 2] = x.z, cells[4 * i + 3] = x.w;
    }
#pragma unroll 1
    for (const Update* update = state.log; update < state.log + pending; ++update) {
#pragma unroll
      for (int i = 0; i < DIM / 4; ++i) {
        const float correction = from_f16_pair(update->correction[first_value + i % 2 * 8 + quad()]).x;
        const float2 key = from_f16_pair(*reinterpret_cast<const u32*>(update->key + pair_column(i)));
        cells[2 * i] = fmaf(correction, key.x, cells[2 * i] * update->decay);
        cells[2 * i + 1] = fmaf(correction, key.y, cells[2 * i + 1] * update->decay);
      }
    }
  }

  // `applied` may be written only after every warp of this half has loaded.
  DEVICE void store(HeadState& state, int applied) const {
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) {
      state.matrix[first_value / 16][i][lane_id()] = {cells[4 * i], cells[4 * i + 1], cells[4 * i + 2],
                                                      cells[4 * i + 3]};
    }
    if (threadIdx.x % WARPGROUP == 0) state.applied[first_value / 64] = applied;
  }
};

// Where a warp puts its channels of what a tile's queries read.
struct Reads {
  u16* first;
  int stride, present;
};

// `head` is not read before `await_head` is called. `await_room` gives the `Reads`.
template <typename Cores, typename Wait, typename Room>
DEVICE void scan_tile(Matrix& matrix, const KeyTile& keys, const HeadTile& head, Wait await_head,
                      Room await_room) {
  float errors[TILE / 2], read[TILE / 2], corrections[TILE / 2];
  u32 before[DIM / 16][4], operand[TILE / 16][4], lasting[TILE / 16][4];
#pragma unroll
  for (int i = 0; i < DIM / 4; ++i)
    before[i / 4][i % 4] = to_f16_pair(matrix.cells[2 * i], matrix.cells[2 * i + 1]);
  Cores::start(errors, before, keys.keys[0], false);
  Cores::start(read, before, keys.queries[0], false);
  await_head();

  Cores::template wait<1>();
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
  Cores::start(corrections, operand, head.solver, false);
  const float decay = head.from_start[TILE - 1];
#pragma unroll
  for (float& cell : matrix.cells) cell *= decay;

  Cores::template wait<1>();
  pin(read), pin(before);
#pragma unroll
  for (int i = 0; i < TILE / 4; ++i) {
    const float2 fade = pair_at(head.from_start, i);
    read[2 * i] *= fade.x, read[2 * i + 1] *= fade.y;
  }

  Cores::template wait<0>();
  pin(corrections), pin(operand);
#pragma unroll
  for (int i = 0; i < TILE / 4; ++i)
    operand[i / 4][i % 4] = to_f16_pair(corrections[2 * i], corrections[2 * i + 1]);
  Cores::start(read, operand, head.matches, true);
#pragma unroll
  for (int i = 0; i < TILE / 4; ++i) {
    const float2 fade = pair_at(head.to_end, i);
    lasting[i / 4][i % 4] = to_f16_pair(corrections[2 * i] * fade.x, corrections[2 * i + 1] * fade.y);
  }
  Cores::start_update(matrix.cells, lasting, keys.keys);
  const Reads reads = await_room();

  Cores::template wait<1>();
  pin(read), pin(operand);
#pragma unroll
  for (int i = 0; i < TILE / 8; ++i) {
    const uint2 channels = {transpose_8x8(to_f16_pair(read[4 * i], read[4 * i + 1])),
                            transpose_8x8(to_f16_pair(read[4 * i + 2], read[4 * i + 3]))};
    const int token = 8 * i + quad();
    if (token < reads.present)
      reinterpret_cast<uint2*>(reads.first + token * reads.stride)[quad_lane()] = channels;
  }
  Cores::template wait<0>();
  pin(matrix.cells), pin(lasting);
}

// Puts a head's inputs before the chunk's token `end` in the convolution's ring.
DEVICE void keep_inputs(Slot& slot, const Chunk& chunk, int end, int head, const u16* qkvz, int stride) {
  for (int i = threadIdx.x % WARPGROUP; i < min(BEFORE, end) * 3 * 16; i += WARPGROUP) {
    const int step = end - 1 - i / 48, part = i / 16 % 3, channel = first_channel(head, part) + i % 16 * 8;
    if (part < 2 && head % SHARING) continue;
    *reinterpret_cast<uint4*>(slot.input(chunk.past + step) + channel) =
        *reinterpret_cast<const uint4*>(qkvz + i64(chunk.start + step) * stride + channel);
  }
}

// A warp's whole work. `take_tile(matrix, tile, reads)` is to call `scan_tile`.
template <typename Take>
DEVICE void scan_chunk(const Chunk& chunk, int head, int first_value, Slot* pool, Slot* snapshots,
                       const u16* qkvz, int stride, u16* reads, Take take_tile) {
  const int half = first_value / 64;
  HeadState& state = pool[chunk.slot].heads[head];
  Matrix matrix;
  matrix.first_value = first_value;
  matrix.load(state, state.pending(chunk.past, half));
  if (half == 0) keep_inputs(pool[chunk.slot], chunk, chunk.count, head, qkvz, stride);
  if (half == 1) keep_inputs(snapshots[chunk.snapshot], chunk, chunk.cut, head, qkvz, stride);
  named_wait(1 + half, WARPGROUP);
  reads += (i64(chunk.start) * HEADS + head) * DIM + first_value;
#pragma unroll 1
  for (int tile = 0; tile < chunk.tiles(); ++tile) {
    const int begin = chunk.begin(tile);
    take_tile(matrix, tile, Reads{reads + i64(begin) * HEADS * DIM, HEADS * DIM, chunk.end(tile) - begin});
    if (tile + 1 == chunk.tiles_before_cut())
      matrix.store(snapshots[chunk.snapshot].heads[head], chunk.past + chunk.cut);
  }
  matrix.store(state, chunk.past + chunk.count);
}
