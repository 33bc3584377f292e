// Flash attention with no mask, for heads of 64 or 72 channels and up to 65,536 or so patches.
//
// A CTA takes 256 queries of one head. Its four warpgroups share each tile of keys and values, and drift
// apart, so that some take exponentials while others multiply. Those two bound the kernel about equally.
// They need every register, so no warp is kept for loading: the first thread also starts the bulk copies.
#include "ops/attention/vision/packed.cuh"

constexpr int ROWS = THREADS / WARPGROUP * 64, TILE_BYTES = KEYS * ROW_BYTES;
// Tiles are fetched AHEAD of the first warpgroup. The other stages let the rest lag behind it.
constexpr int STAGES = 4, AHEAD = 2;
// Weights may reach 2^SLACK before a row's peak is raised, so that its sums seldom need rescaling.
constexpr float SLACK = 8;

struct Shared {
  u8 queries[ROWS * ROW_BYTES], keys[STAGES][TILE_BYTES], values[STAGES][TILE_BYTES];
  Ring<STAGES> ring;
  u64 queries_filled;
};

// Describes unswizzled core matrices to wgmma, by their strides along the sum and across it.
DEVICE u64 describe_cores(const void* first, int along, int across) {
  return u64(across / 16) << 32 | u32(along / 16) << 16 | (shared_address(first) & 0x3FFFF) / 16;
}

DEVICE Cursor<STAGES> place_of(u32 tile) { return {int(tile % STAGES), int(tile / STAGES % 2)}; }

// A lane's share of two queries' running softmax. Totals are summed over the quad only at the end.
struct Rows {
  float peak[2] = {-1e30f, -1e30f}, total[2] = {}, mixed[DIM / 2] = {};

  // Only the tile's first `present` keys exist.
  DEVICE void weigh(float (&scores)[KEYS / 2], int present, u32 (&weights)[KEYS / 16][4]) {
    if (present < KEYS) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) {
        if (i / 4 * 8 + i % 2 >= present - 2 * quad_lane()) scores[i] = __uint_as_float(0xFF800000);
      }
    }
    float highest[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) highest[i % 4 / 2] = fmaxf(highest[i % 4 / 2], scores[i]);
    raise_peaks({quad_max(highest[0]) * SCALE, quad_max(highest[1]) * SCALE});
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
      const float first = fast_exp2(fmaf(scores[2 * i], SCALE, -peak[i % 2]));
      const float second = fast_exp2(fmaf(scores[2 * i + 1], SCALE, -peak[i % 2]));
      total[i % 2] += first + second;
      weights[i / 4][i % 4] = to_bf16_pair(first, second);
    }
  }

  DEVICE void raise_peaks(const float (&highest)[2]) {
    const bool passed[2] = {highest[0] > peak[0] + SLACK, highest[1] > peak[1] + SLACK};
    if (!__ballot_sync(ALL_LANES, passed[0] || passed[1])) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = passed[half] ? highest[half] : peak[half], fade = fast_exp2(peak[half] - raised);
      peak[half] = raised;
      total[half] *= fade;
#pragma unroll
      for (int i = 0; i < DIM / 4; ++i) mixed[i / 2 * 4 + 2 * half + i % 2] *= fade;
    }
  }

  DEVICE void attend(const u8* queries, const u8* keys, const u8* values, int present) {
    float scores[KEYS / 2];
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < CHUNKS / 2; ++step) {
      wgmma_bf16(scores, describe_cores(queries, CORE_BYTES, 8 * ROW_BYTES) + step * 16,
                 describe_cores(keys, CORE_BYTES, 8 * ROW_BYTES) + step * 16, step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(scores);

    u32 weights[KEYS / 16][4];
    weigh(scores, present, weights);
    pin(mixed), pin(weights);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) {
      const u64 tile = describe_cores(values, 8 * ROW_BYTES, CORE_BYTES) + step * ROW_BYTES;
      wgmma_bf16<true>(mixed, weights[step], tile, true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(mixed);
  }

  DEVICE void store(u16* output, int head, int first_row, int rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float share = __frcp_rn(quad_sum(total[half]));
      const int row = first_row + quad() + 8 * half;
      u32* pairs = reinterpret_cast<u32*>(output + (i64(row) * HEADS + head) * DIM) + quad_lane();
#pragma unroll
      for (int i = 0; i < DIM / 8; ++i) {
        const u32 pair = to_bf16_pair(mixed[4 * i + 2 * half] * share, mixed[4 * i + 2 * half + 1] * share);
        if (row < rows) pairs[4 * i] = pair;
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attend_patches(const u8* packed, int patches, int first_query, int queries, u16* output) {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int warp = warp_id(), head = blockIdx.y, tiles = ceil_div(patches, KEYS);
  const auto source = [&](Part part, int patch) {
    return packed + packed_offset(part, head, patch, tiles * KEYS);
  };
  const auto fetch = [&](int tile) {
    if (threadIdx.x == 0 && tile < tiles) {
      const Cursor<STAGES> at = place_of(tile);
      u64* filled = shared.ring.await_empty(at);
      barrier_arrive_expecting(filled, 2 * TILE_BYTES);
      copy_bulk(shared.keys[at.stage], source(KEY, tile * KEYS), TILE_BYTES, filled, false);
      copy_bulk(shared.values[at.stage], source(VALUE, tile * KEYS), TILE_BYTES, filled, false);
    }
    __syncwarp();
  };

  if (threadIdx.x == 0) shared.ring.init(1, THREADS / 32), barrier_init(&shared.queries_filled, 1);
  __syncthreads();
  pdl_wait();
  if (threadIdx.x == 0) {
    const int first = first_query + blockIdx.x * ROWS, bytes = min(ROWS, tiles * KEYS - first) * ROW_BYTES;
    barrier_arrive_expecting(&shared.queries_filled, bytes);
    copy_bulk(shared.queries, source(QUERY, first), bytes, &shared.queries_filled, false);
  }
  for (int tile = 0; tile < AHEAD; ++tile) fetch(tile);
  barrier_wait(&shared.queries_filled, 0);

  Rows rows;
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const Cursor<STAGES> at = place_of(tile);
    fetch(tile + AHEAD);
    shared.ring.await_full(at);
    rows.attend(shared.queries + warp / 4 * 64 * ROW_BYTES, shared.keys[at.stage], shared.values[at.stage],
                patches - tile * KEYS);
    shared.ring.release(at);
  }
  rows.store(output, head, blockIdx.x * ROWS + warp * 16, queries);
}
