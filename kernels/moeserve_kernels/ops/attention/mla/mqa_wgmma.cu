// Sparse MLA in MQA mode for many tokens, in one launch: query norm and RoPE, attention over one or two
// caches of 512 or 576 channels, inverse RoPE and the FP8 cast.
//
// A job is 64 heads of one token, taken a tile of 64 keys at a time. Their sums fill half of an SM's
// registers, so two warpgroups hold 256 channels each. The first also scores the keys, and hands the weights
// to the second. Two more gather and widen the next tile. The tensor cores and the softmax bound it.
//
// A block takes job after job. Jobs too few for a wave are each split among the SPLITS blocks of a cluster,
// which merge through shared memory. A sequence's drafts run side by side, so L2 serves their common rows.
#include "ops/attention/mla/mqa_loader.cuh"
#include "ops/attention/mla/mqa_results.cuh"

constexpr int SCORER_REGISTERS = 208, FOLLOWER_REGISTERS = 176, LOADER_REGISTERS = 64;
// A head's peak stays until a score is this far above it, to the base 2. The sums are then seldom rescaled.
constexpr float PEAK_SLACK = 8;

// The first of a multiplying thread's two heads. The other is eight on.
DEVICE int own_head() {
  const u32 own = member_here();
  return own / 32 * 16 + own % 32 / 4;
}

// The shuffle keeps a descriptor in uniform registers, and its 32 offsets from being hoisted out of the loop.
DEVICE u64 uniform(u64 descriptor) {
  return descriptor & ~u64(0xFFFFFFFF) | __shfl_sync(ALL_LANES, u32(descriptor), 0);
}

// products[head][row] = queries[head] . rows[row]
DEVICE void multiply(float (&products)[32], const Rows& queries, const Rows& rows) {
  const u64 a = uniform(describe(&queries)), b = uniform(describe(&rows));
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < 4 * STRIPS; ++k) {
    const int offset = k / 4 * sizeof(rows.strips[0]) / 16 + k % 4 * 2;
    wgmma_bf16(products, a + offset, b + offset, k > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(products);
}

DEVICE void rotate_queries(Rows& queries, const float* angles) {
  const u32 own = member_here();
  const float4* fours = reinterpret_cast<const float4*>(angles) + own % 8;
  const float4 cos = fours[0], sin = fours[ROTARY / 2 / 4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint4& x = queries.chunk(own / 8 + 16 * i, VALUE_DIM - ROTARY + own % 8 * 8);
    x = {rotate_pair(first_of(x.x), second_of(x.x), cos.x, sin.x),
         rotate_pair(first_of(x.y), second_of(x.y), cos.y, sin.y),
         rotate_pair(first_of(x.z), second_of(x.z), cos.z, sin.z),
         rotate_pair(first_of(x.w), second_of(x.w), cos.w, sin.w)};
  }
  publish_shared();
  named_wait(1, WARPGROUP);
}

// The norm only scales a head's scores. Its sum of squares is on the diagonal of the queries' own products.
DEVICE void apply_norm(const Rows& queries, float (&scales)[2]) {
  float products[32] = {}, squares[2] = {};  // left undefined, they make the assembler serialise wgmma
  multiply(products, queries, queries);
  const u32 own = member_here(),
            offset = own / 32 * 16 + own % 32 / 4 - 2 * (own % 4);  // of a head from a column
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    if (offset + i % 4 / 2 * 8 == i / 4 * 8 + i % 2) squares[i % 4 / 2] = products[i];
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) scales[i] *= rsqrtf(quad_sum(squares[i]) / VALUE_DIM + EPS);
}

// One warpgroup's 256 channels of the output.
template <int HALF>
struct Sums {
  static constexpr int FIRST = HALF * VALUE_DIM / 2;
  float values[2][64] = {};  // a block of 512 threads has too few registers to compile one wgmma for all

  DEVICE void add(const u32 (&weights)[4][4], float4 factors, const Rows& keys) {
    if (__ballot_sync(ALL_LANES, factors.x != 1 || factors.y != 1)) {
#pragma unroll
      for (int i = 0; i < 128; ++i) values[i / 64][i % 64] *= i % 4 < 2 ? factors.x : factors.y;
    }
    const u64 b = describe(keys.strips[FIRST / 64], sizeof(keys.strips[0]));
    pin(values[0]), pin(values[1]);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int k = i / 2, offset = i % 2 * 2 * sizeof(keys.strips[0]) + k * 16 * 128;
      wgmma_bf16<true>(values[i % 2], weights[k], b + offset / 16, true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(values[0]), pin(values[1]);
  }

  DEVICE void finish(Shared& shared, const Arguments& op, Job job, float4 factors) const {
    const float inverses[2] = {GROWTH * inverse_or_zero(quad_sum(factors.z)),
                               GROWTH * inverse_or_zero(quad_sum(factors.w))};
    if (job.is_whole())
      store(op, job, job.angles(shared), inverses);
    else
      leave_for_merge(shared.queries, inverses);
  }

  // A quad holds a head's channels, so it makes each group of 128 by itself.
  DEVICE void store(const Arguments& op, Job job, const float* angles, const float (&inverses)[2]) const {
    const u32 own = member_here();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2, first = FIRST + i / 2 * 128, head = job.first_head() + own_head() + 8 * row;
      float x[32];
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        x[2 * j] = values[i / 2][4 * j + 2 * row], x[2 * j + 1] = values[i / 2][4 * j + 2 * row + 1];
        const int turned = first + 8 * j - (VALUE_DIM - ROTARY), pair = turned / 2 + own % 4;
        if (ROTATED && turned >= 0) turn_back(x + 2 * j, angles[pair], angles[ROTARY / 2 + pair]);
      }
      store_group(op, (u64(job.token()) * op.heads + head) * VALUE_DIM + first, x, inverses[row],
                  head < op.heads);
    }
  }

  DEVICE void leave_for_merge(Rows& results, const float (&inverses)[2]) const {
    const u32 head = own_head(), pair = member_here() % 4;
    named_wait(1 + HALF, WARPGROUP);  // every warp has read the queries
#pragma unroll
    for (int i = 0; i < 128; i += 2) {
      const int row = i % 4 / 2, channel = FIRST + i / 4 * 8;
      const float* x = values[i / 64] + i % 64;
      u8* in_first_strip = reinterpret_cast<u8*>(&results.chunk(head, channel % 64)) + 4 * pair;
      *reinterpret_cast<u32*>(in_first_strip + channel / 64 * sizeof(results.strips[0]) + row * 8 * 128) =
          to_bf16_pair(x[0] * inverses[row], x[1] * inverses[row]);
    }
  }
};

// Of a thread's two heads. Only the first split counts them.
DEVICE float2 load_sinks(const Arguments& op, Job job) {
  if (!op.sinks || (!job.is_whole() && blockIdx.x % SPLITS)) return {2 * NO_PEAK, 2 * NO_PEAK};
  const int head = job.first_head() + own_head();
  return {op.sinks[min(head, op.heads - 1)], op.sinks[min(head + 8, op.heads - 1)]};
}

DEVICE void score(Shared& shared, const Arguments& op) {
  Cursor<STAGES> at;
  Cursor<1> handed_at;
  float2 sinks = load_sinks(op, {whole_jobs(op)});
  for (Job job{whole_jobs(op)}; job.exists(op); job = job.next()) {
    float scales[2] = {GROWTH * op.scale, GROWTH * op.scale}, peaks[2], totals[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float sink = (i ? sinks.y : sinks.x) * LOG2_E;
      peaks[i] = fmaxf(sink, NO_PEAK), totals[i] = quad_lane() == 0 ? fast_exp2(sink - peaks[i]) : 0;
    }
    barrier_wait(&shared.queries_copied, job.turn % 2);
    if constexpr (ROTATED) {
      rotate_queries(shared.queries, job.angles(shared));
      if (NORMED) apply_norm(shared.queries, scales);
    } else {
      publish_shared();
    }
    Sums<0> sums;
    for (bool closes = false; !closes; at.advance()) {
      shared.ring.await_full(at);
      if (COPIES) publish_shared();
      float scores[32], rescales[2];
      multiply(scores, shared.queries, shared.keys[at.stage]);
      closes = shared.closes[at.stage];
#pragma unroll
      for (int i = 0; i < 32; ++i)
        scores[i] =
            scores[i] * scales[i % 4 / 2] + shared.masks[at.stage][i / 4 * 8 + 2 * quad_lane() + i % 2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float peak = peaks[row], total = 0;
#pragma unroll
        for (int i = 0; i < 16; ++i) peak = fmaxf(peak, scores[i / 2 * 4 + 2 * row + i % 2]);
        peak = quad_max(peak);
        if (peak < peaks[row] + PEAK_SLACK) peak = peaks[row];
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          float& x = scores[i / 2 * 4 + 2 * row + i % 2];
          total += x = fast_exp2(x - peak);
        }
        rescales[row] = fast_exp2(peaks[row] - peak);
        peaks[row] = peak, totals[row] = totals[row] * rescales[row] + total;
      }
      u32 weights[4][4];
#pragma unroll
      for (int i = 0; i < 16; ++i) weights[i / 4][i % 4] = to_bf16_pair(scores[2 * i], scores[2 * i + 1]);
      const float4 factors = {rescales[0], rescales[1], totals[0], totals[1]};
      u64* handed = shared.handed.await_empty(handed_at);
#pragma unroll
      for (int k = 0; k < 4; ++k)
        shared.weights[k][member()] = {weights[k][0], weights[k][1], weights[k][2], weights[k][3]};
      shared.factors[member()] = factors;
      barrier_arrive(handed), handed_at.advance();
      sums.add(weights, factors, shared.keys[at.stage]);
      shared.ring.release(at);
    }
    const int head = own_head();
#pragma unroll
    for (int i = 0; i < 2 && (!job.is_whole() || op.lses); ++i) {
      const float lse = peaks[i] + log2f(quad_sum(totals[i]));
      if (quad_lane() == 0 && !job.is_whole()) shared.lses[head + 8 * i] = lse;
      if (quad_lane() == 0 && job.is_whole())
        store_lse(op, job.token(), job.first_head() + head + 8 * i, lse);
    }
    sinks = load_sinks(op, job.next());
    sums.finish(shared, op, job, {0, 0, totals[0], totals[1]});
  }
}

// `position` is the token's row in RoPE's table.
DEVICE void copy_queries(Shared& shared, const Arguments& op, Job job, int position) {
  const u32 own = member_here();
#pragma unroll 1
  for (int head = own / 8; head < HEADS; head += 16) {
    const u16* source = op.queries + job.token() * op.query_stride + own % 8 * 8 +
                        min(job.first_head() + head, op.heads - 1) * CHANNELS;
#pragma unroll
    for (int channel = 0; channel < CHANNELS; channel += 64)
      copy_16(&shared.queries.chunk(head, channel + own % 8 * 8), source + channel);
  }
  if (ROTATED && own < ROTARY / 4)
    copy_16(job.angles(shared) + 4 * own, op.rope_table + i64(position) * ROTARY + 4 * own);
  barrier_arrive_after_copies(&shared.queries_copied);
}

// It also copies each job's queries, as soon as the last keys of the one before have been scored.
DEVICE void follow(Shared& shared, const Arguments& op) {
  const auto position_of = [&](Job job) {
    return ROTATED && job.exists(op) ? op.rope_positions[job.token()] : 0;
  };
  Cursor<STAGES> at;
  Cursor<1> handed_at;
  Job job{whole_jobs(op)};
  if (!op.early) pdl_wait();
  int position = position_of(job);
  pdl_wait();
  copy_queries(shared, op, job, position);
  for (; job.exists(op); job = job.next()) {
    position = position_of(job.next());
    Sums<1> sums;
    float4 factors;
    for (bool closes = false; !closes; at.advance()) {
      shared.ring.await_full(at), shared.handed.await_full(handed_at);
      closes = shared.closes[at.stage];
      if (closes && job.next().exists(op)) copy_queries(shared, op, job.next(), position);
      u32 weights[4][4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const uint4 four = shared.weights[k][member()];
#pragma unroll
        for (int i = 0; i < 4; ++i) weights[k][i] = word(four, i);
      }
      factors = shared.factors[member()];
      shared.handed.release(handed_at), handed_at.advance();
      sums.add(weights, factors, shared.keys[at.stage]);
      shared.ring.release(at);
    }
    sums.finish(shared, op, job, factors);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(SPLITS, 1, 1)
    mqa_wgmma(MQA_PARAMETERS) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Arguments op{MQA_ARGUMENTS};
  if (threadIdx.x == 0) {
    shared.ring.init((1 + COPIES) * LOADERS, 8), shared.handed.init(WARPGROUP, 4);
    barrier_init(&shared.queries_copied, WARPGROUP);
  }
  __syncthreads();
  const int role = warp_id() / 4;
  if (role >= 2) {
    give_up_registers<LOADER_REGISTERS>();
    load(shared, op);
  } else if (role == 1) {
    take_registers<FOLLOWER_REGISTERS>();
    follow(shared, op);
  } else {
    take_registers<SCORER_REGISTERS>();
    pdl_wait();
    score(shared, op);
  }
  if constexpr (SPLITS > 1) {
    const Job last{whole_jobs(op), whole_jobs(op) / gridDim.x};
    if (last.exists(op)) merge(shared, op, last);
  }
}
