// Split-KV scheduling, once a step: deals decode work evenly over the CTAs, from lengths that only the device
// knows. It has the decode kernel's grid, and a warp lists its twin's segments.
//
// A sequence has several segments of equal length, counted in units of keys. All segments are laid end to
// end and cut into equal shares, so no mix of lengths leaves an SM idle.
#include "ops/attention/gqa/segments.cuh"

// Starting and finishing a segment takes a CTA as long as this many units.
constexpr int SEGMENT_COST = 4;
// Smaller shares would cost more to merge than they save.
constexpr int LEAST_UNITS = 2, MOST_PARTS = 64;
// The time of a unit that the warps split, and of one in a prefix, where each warp takes all of it.
constexpr int UNIT_COST = 4, PREFIX_UNIT_COST = FP8_CACHE ? 8 : MEMBERS > WARPS ? 4 : 5;

struct Share {
  const int* lengths;
  int sequences, segments_each;
  bool prefixes;
  int first_cta, ctas;  // those that divide these segments
  int size;
  bool aligned;                  // segments are padded to whole shares, so that no CTA has two to start
  int sequence, sequence_start;  // the first sequence that the share touches, and that sequence's first unit

  DEVICE int start() const { return (blockIdx.x - first_cta) * size; }

  // Even a sequence with no keys needs a CTA to zero its output.
  DEVICE int used_units(int s) const {
    return s < sequences ? max(ceil_div(lengths[s], UNIT), int(!prefixes)) : 0;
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

  DEVICE i64 cost(int of_unit) const {
    int sum = 0;
    for (int s = lane_id(); s < sequences; s += 32)
      sum += used_units(s) ? used_units(s) * of_unit + SEGMENT_COST * UNIT_COST : 0;
    return i64(total(running_sum(sum))) * segments_each;
  }

  // Those with keys. Only a group's first member has a prefix.
  DEVICE int segments() const {
    int count = 0;
    for (int s = lane_id(); s < sequences; s += 32) count += used_units(s) > 0;
    return total(running_sum(count)) * segments_each;
  }

  DEVICE void choose_size() {
    int longest = 0;
#pragma unroll 4
    for (int i = 0; i < run(); ++i) longest = max(longest, used_units(lane_id() * run() + i));
    const int fewest = max(ceil_div(int(max_over<32>(longest)), MOST_PARTS - 1), LEAST_UNITS);
    const int even = max(ceil_div(total(run_ends()), ctas), fewest);
    aligned = (prefixes ? segments() : sequences * segments_each) <= ctas;
    for (size = max(even - 1, fewest); aligned && size <= even + SEGMENT_COST; ++size) {
      if (total(run_ends()) <= size * ctas) return;
    }
    size = even, aligned = false;
  }

  // Skips whole runs of sequences, then whole sequences within the run.
  DEVICE void find_start() {
    const int first = start();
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

// The first CTAs take the prefixes and the others the rest, in proportion to the work. Prefixes are bound by
// latency, so they then run under the memory traffic of the rest.
DEVICE Share share_of_cascade(Share prefixes, Share rest) {
  const i64 prefix_cost = prefixes.cost(PREFIX_UNIT_COST), all = prefix_cost + rest.cost(UNIT_COST);
  const int ctas = gridDim.x, segments = max(prefixes.segments(), 1);
  int boundary = min(int((ctas * prefix_cost + all - 1) / all), ctas - 1);
  // With as many CTAs each, groups that have the same prefix read it in step, and L2 serves all but one.
  const int in_step = ceil_div(boundary, segments) * segments;
  if (in_step - boundary <= (ctas - boundary) / 4) boundary = in_step;
  prefixes.ctas = boundary, rest.first_cta = boundary, rest.ctas = ctas - boundary;
  return blockIdx.x < boundary ? prefixes : rest;
}

// `plan` is cascade.py's, or null.
extern "C" __global__ void __launch_bounds__(THREADS)
    hopper_schedule(const int* lengths, const int* slots, int sequences, int width, int table_stride,
                    const int* plan, Segment* schedule) {
  Share share = {lengths, sequences, segments_each(width), false, 0, int(gridDim.x)};
  if (plan) {
    pdl_wait();
    const Cascade cascade = {plan, sequences};
    share.lengths = cascade.own_lengths();
    share = share_of_cascade({cascade.prefix_lengths(), sequences, segments_each(width, true), true}, share);
  }
  share.choose_size();
  share.find_start();
  pdl_wait();
  if (lane_id() > 0) return;
  const int stop = share.start() + share.size;
  const int numbered = gridDim.x + share.prefixes * sequences * segments_each(width);
  schedule[blockIdx.x].sequence = -1;
  Segment* last = nullptr;
  for (int unit = share.start(); unit < stop && share.sequence < sequences;) {
    const int sequence = share.sequence, units = share.units(sequence), length = share.lengths[sequence];
    if (units == 0) {
      ++share.sequence;
      continue;
    }
    const int index = (unit - share.sequence_start) / units, start = share.sequence_start + index * units;
    const int last_used = start + share.used_units(sequence) - 1;
    if (unit <= last_used) {
      const int number = sequence * share.segments_each + index;
      const int skipped = share.prefixes ? 0 : lengths[sequence] - length;
      const Segment segment = {.sequence = sequence,
                               .kv_head = index % KV_HEADS,
                               .first_row = index / KV_HEADS * segment_rows(width, share.prefixes),
                               .number = number,
                               .length = length,
                               .begin = (unit - start) * UNIT,
                               .end = min((stop - start) * UNIT, length),
                               .pages = slots[sequence] * table_stride + skipped / PAGE,
                               .first_cta = share.first_cta + start / share.size,
                               .last_cta = share.first_cta + last_used / share.size,
                               .keys = share.prefixes ? Keys::PREFIX
                                       : skipped      ? Keys::REST
                                                      : Keys::ALL,
                               .next = -1};
      if (unit == start) schedule[numbered + number] = segment;
      if (last) {
        last->next = numbered + number, last = schedule + numbered + number;
      } else {
        *(last = schedule + blockIdx.x) = segment;
      }
    }
    unit = start + units;
    if (index + 1 == share.segments_each) ++share.sequence, share.sequence_start = unit;
  }
}
