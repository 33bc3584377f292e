// Which output rows each expert makes, as a CTA of a persistent GEMM keeps it in shared memory.
//
// With OWN_SORT there are at most 32 tokens, and every CTA sorts their top-k ids for itself, which is quicker
// than a launch that does it once.
#pragma once
#include "ops/gemm/gemm.cuh"

struct Groups {
  static constexpr int RUN = (EXPERTS + 31) / 32;  // experts that a lane counts

  static_assert(RUN <= 32);

  int counts[EXPERTS], tile_ends[EXPERTS];
  u32 token_masks[OWN_SORT ? EXPERTS : 1];
  u16 starts[OWN_SORT ? EXPERTS : 1], members[OWN_SORT ? 32 * TOP_K : 1];

  DEVICE int member(const Operands& op, int expert, int rank) const {
    return OWN_SORT ? members[starts[expert] + rank] : op.members[expert * op.tokens + rank];
  }

  // For a whole warp, which first finds the run of experts and then the expert.
  DEVICE int expert_of(int tile) const {
    const int last = min(lane_id() * RUN + RUN, EXPERTS) - 1;
    const int first = __popc(__ballot_sync(ALL_LANES, tile_ends[last] <= tile)) * RUN;
    return first + __popc(__ballot_sync(ALL_LANES, tile_ends[min(first + lane_id(), EXPERTS - 1)] <= tile));
  }

  // For one warp. An expert has `column_tiles` tiles for every `block_m` rows.
  DEVICE void fill(const Operands& op, int block_m, int column_tiles) {
    int ids[TOP_K];
    if (OWN_SORT) mark_tokens(op, ids);
    int own[RUN], rows = 0, tiles = 0;
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      const int expert = lane_id() * RUN + i;
      own[i] = expert >= EXPERTS ? 0 : OWN_SORT ? __popc(token_masks[expert]) : op.counts[expert];
      rows += own[i], tiles += ceil_div(own[i], block_m) * column_tiles;
    }
    rows = running_sum(rows), tiles = running_sum(tiles);
#pragma unroll
    for (int i = RUN - 1; i >= 0; --i) {
      const int expert = lane_id() * RUN + i;
      if (expert >= EXPERTS) continue;
      counts[expert] = own[i], tile_ends[expert] = tiles;
      rows -= own[i], tiles -= ceil_div(own[i], block_m) * column_tiles;
      if (OWN_SORT) starts[expert] = rows;
    }
    if (OWN_SORT) list_members(ids);
  }

  // Each lane takes one token.
  DEVICE void mark_tokens(const Operands& op, int (&ids)[TOP_K]) {
#pragma unroll
    for (int i = 0; i < TOP_K; ++i) ids[i] = lane_id() < op.tokens ? op.topk_ids[lane_id() * TOP_K + i] : -1;
    for (int expert = lane_id(); expert < EXPERTS; expert += 32) token_masks[expert] = 0;
    __syncwarp();
#pragma unroll
    for (int expert : ids) {
      if (expert >= 0) atomicOr(token_masks + expert, 1u << lane_id());
    }
    __syncwarp();
  }

  DEVICE void list_members(const int (&ids)[TOP_K]) {
    __syncwarp();
    int places[TOP_K];
#pragma unroll
    for (int i = 0; i < TOP_K; ++i) {
      const int expert = max(ids[i], 0);
      places[i] = starts[expert] + __popc(token_masks[expert] & lanes_below(lane_id()));
    }
#pragma unroll
    for (int i = 0; i < TOP_K; ++i) {
      if (ids[i] >= 0) members[places[i]] = lane_id() * TOP_K + i;
    }
  }
};
