// Split-KV scheduling, once a step: deals decode work evenly over the CTAs, from lengths that only the device
// knows. It has the decode kernel's grid, once for each pass, and a warp lists its twin's segments.
//
// A sequence has several segments of equal length, counted in units of keys. All segments are laid end to
// end and cut into equal shares, so no mix of lengths leaves an SM idle.
#include "ops/attention/gqa/segments.cuh"

// Starting and finishing a segment takes a CTA as long as this many units.
constexpr int SEGMENT_COST = 4;
// Smaller shares would cost more to merge than they save.
constexpr int LEAST_UNITS = 2, MOST_PARTS = 64;

struct Share {
  const int* lengths;
  int sequences, segments_each;
  int empty_units;  // of an empty sequence: one if some CTA must zero its output
  int size;
  bool aligned;                  // segments are padded to whole shares, so that no CTA has two to start
  int sequence, sequence_start;  // the first sequence that the share touches, and that sequence's first unit

  DEVICE int used_units(int s) const {
    return s < sequences ? max(ceil_div(lengths[s], UNIT), empty_units) : 0;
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

// Without `plan`, which is cascade.py's, there is only the pass over each sequence's own keys.
extern "C" __global__ void __launch_bounds__(THREADS)
    hopper_schedule(const int* lengths, const int* slots, int sequences, int width, int table_stride,
                    const int* plan, Segment* schedule) {
  const Cascade cascade = {plan, sequences};
  const bool prefixes = blockIdx.y == PREFIX_PASS;
  Share share = {prefixes ? cascade.prefix_lengths()
                 : plan   ? cascade.own_lengths()
                          : lengths,
                 sequences, segments_each(width), !prefixes};
  Segment* list = schedule + blockIdx.y * schedule_size(sequences, width);
  if (plan) pdl_wait();
  share.choose_size();
  share.find_start();
  pdl_wait();
  const int stop = (blockIdx.x + 1) * share.size;
  if (lane_id() > 0) return;
  list[blockIdx.x].sequence = -1;
  Segment* last = nullptr;
  for (int unit = stop - share.size; unit < stop && share.sequence < sequences;) {
    const int sequence = share.sequence, units = share.units(sequence), length = share.lengths[sequence];
    if (units == 0) {
      ++share.sequence;
      continue;
    }
    const int index = (unit - share.sequence_start) / units, start = share.sequence_start + index * units;
    const int last_used = start + share.used_units(sequence) - 1;
    if (unit <= last_used) {
      const int number = sequence * share.segments_each + index,
                prefix = prefixes ? 0 : lengths[sequence] - length;
      if (last) last->next = gridDim.x + number;
      last = list + (last ? gridDim.x + number : blockIdx.x);
      *last = {.sequence = sequence,
               .kv_head = index % KV_HEADS,
               .first_row = index / KV_HEADS * ROWS,
               .number = number,
               .length = length,
               .begin = (unit - start) * UNIT,
               .end = min((stop - start) * UNIT, length),
               .pages = slots[sequence] * table_stride + prefix / PAGE,
               .first_cta = start / share.size,
               .last_cta = last_used / share.size,
               .has_prefix = prefix > 0,
               .next = -1};
    }
    unit = start + units;
    if (index + 1 == share.segments_each) ++share.sequence, share.sequence_start = unit;
  }
}
