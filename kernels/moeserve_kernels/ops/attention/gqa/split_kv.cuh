// Split-KV scheduling: deals decode work evenly over the CTAs, from lengths that only the device knows.
//
// A sequence has several segments of equal length, counted in units of keys. All segments are laid end to
// end and cut into equal shares, one for each CTA. Every warp works its CTA's share out for itself.
#pragma once
#include "runtime/cuda/common.cuh"

// Starting and finishing a segment takes a CTA as long as this many units.
constexpr int SEGMENT_COST = 4;
// Smaller shares would cost more to merge than they save.
constexpr int LEAST_UNITS = 2, MOST_PARTS = 64;

// An empty sequence counts as EMPTY_UNITS: one if some CTA must zero its output.
template <int UNIT, int EMPTY_UNITS>
struct Share {
  const int* lengths;
  int sequences, segments_each;
  int size;
  bool aligned;                  // segments are padded to whole shares, so that no CTA has two to start
  int sequence, sequence_start;  // the first sequence that the share touches, and that sequence's first unit

  DEVICE int used_units(int s) const {
    return s < sequences ? max(ceil_div(lengths[s], UNIT), EMPTY_UNITS) : 0;
  }

  DEVICE int units(int s) const {
    const int used = used_units(s);
    return aligned ? ceil_div(used, size) * size : used + (used > 0);
  }

  DEVICE int run() const { return ceil_div(sequences, 32); }

  // Each lane counts a run of sequences, and gets the unit at which they end.
  DEVICE int run_ends() const {
    int sum = 0;
#pragma unroll 4
    for (int i = 0; i < run(); ++i) sum += units(lane_id() * run() + i);
    return running_sum(sum * segments_each);
  }

  DEVICE static int total(int run_ends) { return __shfl_sync(ALL_LANES, run_ends, 31); }

  DEVICE void choose_size() {
    int longest = 0;
#pragma unroll 4
    for (int i = 0; i < run(); ++i) longest = max(longest, used_units(lane_id() * run() + i));
    const int fewest = max(ceil_div(int(max_over<32>(longest)), MOST_PARTS - 1), LEAST_UNITS);
    const int even = max(ceil_div(total(run_ends()), gridDim.x), fewest);
    aligned = sequences * segments_each <= gridDim.x;
    for (size = max(even - 1, fewest); aligned && size <= even + SEGMENT_COST; ++size) {
      if (total(run_ends()) <= size * gridDim.x) return;
    }
    size = even, aligned = false;
  }

  // Skips whole runs of sequences, then whole sequences within the run.
  DEVICE void find_start() {
    const int first = blockIdx.x * size;
    int ends = run_ends();
    const auto skip = [&](int sequences_a_lane) {
      const int passed = __popc(__ballot_sync(ALL_LANES, ends <= first));
      if (passed) sequence_start = __shfl_sync(ALL_LANES, ends, passed - 1);
      sequence += passed * sequences_a_lane;
      return passed;
    };
    if (skip(run()) == 32 || run() == 1) return;
    do ends = sequence_start + running_sum(units(sequence + lane_id()) * segments_each);
    while (skip(1) == 32);
  }
};
