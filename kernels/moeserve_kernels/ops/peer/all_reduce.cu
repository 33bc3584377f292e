// All-reduce of BF16 rows through peer memory, optionally fused with the residual, RMSNorm and FP8 output.
//
// One shot: every rank sends each row to all, and sums for itself. Bound by one trip's latency.
// Two shots: a row goes to one rank, which sends its sum to all. Bound by the links' bandwidth.
// Both sum in rank order, so they give the same bits, on every rank and in any batch.
//
// `x` holds `chunks` of 16 bytes, `width` to a row, and a cluster takes a row.
// The grid must fit the GPU at once, since its CTAs wait.
#include "ops/peer/rows.cuh"
#include "ops/peer/sum.cuh"

DEVICE uint4 sum_of_ranks(const Slot& slot) {
  uint4 parts[RANKS];
  slot.receive(parts);
  Sum sum;
#pragma unroll
  for (const uint4& part : parts) sum.add(part);
  return sum.rounded();
}

extern "C" __global__ void __launch_bounds__(THREADS, SPLITS / 2) __cluster_dims__(SPLITS, 1, 1)
    all_reduce(const Windows* windows, i64 site, uint4* x, i64 chunks, i64 width, i64 two_shots,
               uint4* residual, const float4* gains, i64 eps_bits, i64 scale_bits, uint4* plain,
               uint2* values, float* scales, i64 power_of_two) {
  const Link<RowWindow> link(windows, site, chunks);
  const int rows = ceil_div(chunks, width);
  const auto index = [&](int row) { return row * int(width) + column(); };
  const auto length = [&](int row) { return min(int(width), int(chunks) - row * int(width)); };
  const auto is_live = [&](int row) { return column() < length(row); };
  const auto warp_is_live = [&](int row) { return warp_in_row() * 32 < length(row); };
  float4 gain[2] = {};
  if (residual) {
    pdl_trigger();
    if (column() < width) gain[0] = gains[2 * column()], gain[1] = gains[2 * column() + 1];
    cluster_leave();  // a CTA's shared memory may be written only once it has started
  }
  pdl_wait();

  for (int row = first_row(); row < rows && warp_is_live(row); row += row_step())
    Slot(link, row).send(is_live(row) ? x[index(row)] : uint4{}, two_shots ? 1u << row % RANKS : EVERYONE);

  for (int row = first_row(); two_shots && row < rows && warp_is_live(row); row += row_step()) {
    if (row % RANKS != link.rank) continue;
    const Slot slot(link, row);
    const uint4 total = sum_of_ranks(slot);
    slot.send(total, EVERYONE ^ 1u << link.rank);
    if (is_live(row)) x[index(row)] = total;
  }

  for (int row = first_row(), turn = 0; row < rows; row += row_step(), turn ^= 1) {
    const int at = index(row);
    const bool live = is_live(row);
    const uint4 before = residual && live ? residual[at] : uint4{};
    uint4 total[1] = {};
    const Slot slot(link, row);
    if (warp_is_live(row)) {
      if (!two_shots) {
        total[0] = sum_of_ranks(slot);
      } else if (row % RANKS != link.rank) {
        slot.receive(total, row % RANKS);
      } else if (live) {
        total[0] = x[at];
      }
    }
    if (!residual) {
      if (warp_is_live(row)) slot.finish();
      if (live) x[at] = total[0];
      continue;
    }

    Sum stream;
    stream.add(before);
    stream.add(total[0], __uint_as_float(scale_bits));
    const uint4 after = stream.rounded();
    u32 pairs[4] = {after.x, after.y, after.z, after.w};
    float squares = 0;
#pragma unroll
    for (u32 pair : pairs) squares += first_of(pair) * first_of(pair) + second_of(pair) * second_of(pair);
    float* by_warp = reinterpret_cast<float*>(shared_memory()) + turn * WARPS;
    squares = sum_over<32>(squares);
    if (lane_id() < SPLITS) write_to_cta(lane_id(), by_warp + warp_in_row(), squares);
    cluster_sync();  // it would wait for any stores ahead of it
    if (warp_is_live(row)) slot.finish();
    if (live) residual[at] = after;
    const float unit =
        rsqrtf(sum_over<32>(by_warp[lane_id()]) / (8 * int(width)) + __uint_as_float(eps_bits));
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      const float4 g = gain[p / 2];
      pairs[p] = to_bf16_pair(first_of(pairs[p]) * unit * (p % 2 ? g.z : g.x),
                              second_of(pairs[p]) * unit * (p % 2 ? g.w : g.y));
    }
    if (live) plain[at] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    if (!values) continue;
    u16 bytes[4];
    const float scale =
        power_of_two ? quantize_group<true>(pairs, bytes) : quantize_group<false>(pairs, bytes);
    if (live) values[at] = {bytes[0] | u32(bytes[1]) << 16, bytes[2] | u32(bytes[3]) << 16};
    if (live && lane_id() % 16 == 0) scales[at / 16] = scale;
  }
}
