// The delta net's scan on Hopper. A warpgroup multiplies by wgmma, and another warp streams in the tiles by
// TMA. Its chain of dependent GEMMs bounds it, so with SMs to spare a head is split over two.
#include "ops/gated_delta_net/delta_scan.cuh"

constexpr int STAGES = 3;

struct alignas(1024) Stage {
  KeyTile keys;
  HeadTile head;
};

struct Shared {
  Stage stages[STAGES];
  Ring<STAGES> ring;
};

struct Wgmma {
  // d (+)= a @ tile^T, where the tile's squares lie along the contracted axis.
  template <int STEPS>
  DEVICE static void start(float (&d)[TILE / 2], u32 (&a)[STEPS][4], const u8* tile, bool accumulate) {
    pin(d), pin(a);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      wgmma_f16(d, a[step], describe(tile) + step / 4 * (TILE * 8) + step % 4 * 2, accumulate || step > 0);
    wgmma_commit();
  }

  // d += a @ keys.
  DEVICE static void start_update(float (&d)[DIM / 2], u32 (&a)[TILE / 16][4], const Square (&keys)[2]) {
    pin(d), pin(a);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < TILE / 16; ++step)
      wgmma_f16<true>(d, a[step], describe(keys[0], sizeof(Square)) + step * 16 * 8, true);
    wgmma_commit();
  }

  template <int PENDING>
  DEVICE static void wait() {
    wgmma_wait<PENDING>();
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_scan_wgmma(const u16* qkvz, int stride, Slot* pool, const int* slots, const int* lengths,
                     const int* starts, const int* cuts, int sequences, Slot* snapshots,
                     const KeyTile* key_tiles, const HeadTile* head_tiles, u16* reads) {
  static_assert(THREADS == 3 * WARPGROUP && sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Chunks chunks = {slots, lengths, starts, cuts};
  int used = 0;  // chunks up to the last that is not padding
  for (int i = lane_id(); i < sequences; i += 32) used = slots[i] ? i + 1 : used;
  used = __shfl_sync(ALL_LANES, int(max_over<32>(used)), 0);  // wgmma needs branches known to be uniform
  const int parts = 2 * HEADS * used <= NUM_SMS ? 2 : 1, warps = 8 / parts, warp = warp_id();
  const int index = blockIdx.x / parts / HEADS, head = blockIdx.x / parts % HEADS;
  const Chunk chunk = chunks[min(index, sequences - 1)];
  if (threadIdx.x == 0) shared.ring.init(1, warps);
  __syncthreads();
  pdl_wait();
  if (index >= sequences || chunk.slot == 0 || chunk.count == 0) return;

  Cursor<STAGES> at;
  if (warp >= 8) {
    give_up_registers<40>();
    if (threadIdx.x > 2 * WARPGROUP) return;
    for (i64 tile = chunk.first_tile; tile < chunk.first_tile + chunk.tiles(); ++tile, at.advance()) {
      u64* filled = shared.ring.await_empty(at);
      Stage& stage = shared.stages[at.stage];
      barrier_arrive_expecting(filled, sizeof(KeyTile) + sizeof(HeadTile));
      copy_bulk(&stage.keys, key_tiles + tile * KEY_HEADS + head / SHARING, sizeof(KeyTile), filled, false);
      copy_bulk(&stage.head, head_tiles + tile * HEADS + head, sizeof(HeadTile), filled, false);
    }
  } else {
    take_registers<232>();
    if (warp >= warps) return;
    const auto take_tile = [&](Matrix& matrix, int, u16* reads, int present) {
      const Stage& stage = shared.stages[at.stage];
      shared.ring.await_full(at);
      scan_tile<Wgmma>(matrix, stage.keys, stage.head, reads, present, [] {});
      shared.ring.release(at), at.advance();
    };
    const int first_value = 16 * (blockIdx.x % parts * 4 + warp);
    scan_chunk(chunk, head, first_value, pool, snapshots, qkvz, stride, reads, take_tile);
  }
}
