// Sparse MLA in MQA mode for many tokens, in one launch: query norm and RoPE, attention over one or two
// caches of 512 or 576 channels, inverse RoPE and the FP8 cast.
//
// A job is 64 heads of one token, taken a tile of 64 keys at a time. Their sums fill half of an SM's
// registers, so two warpgroups hold 256 channels each. The first also scores the keys, and hands the weights
// to the second. A third gathers and widens the next tile. The tensor cores and shared memory bound it.
//
// A block takes job after job. Jobs too few for a wave are each split among the SPLITS blocks of a cluster,
// which merge through shared memory. A sequence's drafts run side by side, so L2 serves their common rows.
#include "ops/attention/mla/mqa_loader.cuh"

constexpr int SCORER_REGISTERS = 208, FOLLOWER_REGISTERS = 176, LOADER_REGISTERS = 120;

// The first of a multiplying thread's two heads. The other is eight on.
DEVICE int own_head() {
  const u32 own = member_here();
  return own / 32 * 16 + own % 32 / 4;
}

DEVICE float inverse_or_zero(float total) { return total == 0 ? 0 : __fdividef(1, total); }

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
  float products[32], squares[2] = {};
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
  float values[128] = {};

  DEVICE void add(const u32 (&weights)[4][4], float4 factors, const Rows& keys) {
    if (__ballot_sync(ALL_LANES, factors.x != 1 || factors.y != 1)) {
#pragma unroll
      for (int i = 0; i < 128; ++i) values[i] *= i % 4 < 2 ? factors.x : factors.y;
    }
    const u64 b = describe(keys.strips[FIRST / 64], sizeof(keys.strips[0]));
    pin(values);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < 4; ++k) wgmma_bf16<true>(values, weights[k], b + k * 16 * 128 / 16, true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(values);
  }

  DEVICE void finish(Shared& shared, const Arguments& op, Job job, float4 factors) {
    const float inverses[2] = {inverse_or_zero(quad_sum(factors.z)), inverse_or_zero(quad_sum(factors.w))};
    if (job.is_whole())
      store(op, job, job.angles(shared), inverses);
    else
      merge_and_store(shared, op, job, inverses);
  }

  // A quad holds a head's channels, so it makes each group of 128 by itself.
  DEVICE void store(const Arguments& op, Job job, const float* angles, const float (&inverses)[2]) const {
    const u32 own = member_here();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2, first = FIRST + i / 2 * 128, head = job.first_head() + own_head() + 8 * row;
      u32 pairs[16];
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        const float* x = values + (i / 2 * 16 + j) * 4 + 2 * row;
        const float a = x[0] * inverses[row], b = x[1] * inverses[row];
        const int turned = first + 8 * j - (VALUE_DIM - ROTARY), pair = turned / 2 + own % 4;
        pairs[j] = ROTATED && turned >= 0 ? rotate_pair(a, b, angles[pair], -angles[ROTARY / 2 + pair])
                                          : to_bf16_pair(a, b);
      }
#pragma unroll
      for (int j = 0; j < 16; j += 4) transpose_in_quad(pairs + j);
      const i64 start = (i64(job.token()) * op.heads + head) * VALUE_DIM + first;
      if constexpr (FP8_OUTPUT)
        store_fp8_group<POWER_OF_TWO>(op.output, op.output_scales, start, pairs, head < op.heads);
      else if (head < op.heads)
        store_bf16(reinterpret_cast<u16*>(op.output) + start, pairs, 128);
    }
  }

  // The splits' results take the place of their queries, and each block merges some of the heads.
  DEVICE void merge_and_store(Shared& shared, const Arguments& op, Job job,
                              const float (&inverses)[2]) const {
    const u32 own = member_here(), warp = own / 32, lane = own % 32;
    named_wait(1 + HALF, WARPGROUP);  // every warp has read the queries
#pragma unroll
    for (int i = 0; i < 128; i += 2) {
      const float inverse = inverses[i % 4 / 2];
      uint4& chunk = shared.queries.chunk(warp * 16 + i % 4 / 2 * 8 + lane / 4, FIRST + i / 4 * 8);
      reinterpret_cast<u32*>(&chunk)[lane % 4] = to_bf16_pair(values[i] * inverse, values[i + 1] * inverse);
    }
    const int channel = FIRST + 8 * lane, pair = (channel - (VALUE_DIM - ROTARY)) / 2;
    float4 cos = {1, 1, 1, 1}, sin = {};
    if (ROTATED && HALF == 1 && pair >= 0) {
      const float4* angles = reinterpret_cast<const float4*>(job.angles(shared) + pair);
      cos = angles[0], sin = angles[ROTARY / 2 / 4];
    }
    cluster_sync();
    const int heads = min(op.heads - job.first_head(), HEADS);
#pragma unroll 2
    for (int head = blockIdx.x % SPLITS * 4 + warp; head < heads; head += 4 * SPLITS) {
      float x[8];
      const float lse = merge(shared, &shared.queries.chunk(head, channel), head, x);
      if (channel == 0) store_lse(op, job.token(), job.first_head() + head, lse);
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float a = x[2 * i], b = x[2 * i + 1];
        pairs[i] = HALF ? rotate_pair(a, b, element(cos, i), -element(sin, i)) : to_bf16_pair(a, b);
      }
      store_output(op, job.token(), job.first_head() + head, channel, pairs);
    }
  }

  // Returns the log-sum-exp.
  DEVICE static float merge(const Shared& shared, const uint4* chunk, int head, float (&x)[8]) {
    float4 parts[SPLITS];
    float weights[SPLITS], peak = NO_PEAK, total = 0;
#pragma unroll
    for (int split = 0; split < SPLITS; ++split) {
      parts[split] = read_split(split, chunk);
      peak = fmaxf(peak, weights[split] = element(read_split(split, shared.lses + head / 4 * 4), head % 4));
    }
#pragma unroll
    for (float& weight : weights) total += weight = fast_exp2(weight - peak);
    const float inverse = inverse_or_zero(total);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
#pragma unroll
      for (int split = 0; split < SPLITS; ++split) {
        const u32 pair = __float_as_uint(element(parts[split], i / 2));
        const float term = (i % 2 ? second_of(pair) : first_of(pair)) * (weights[split] * inverse);
        x[i] = split ? x[i] + term : term;
      }
    }
    return peak + log2f(total);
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
    float scales[2] = {op.scale, op.scale}, peaks[2], totals[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float sink = (i ? sinks.y : sinks.x) * LOG2_E;
      peaks[i] = fmaxf(sink, NO_PEAK), totals[i] = quad_lane() == 0 ? fast_exp2(sink - peaks[i]) : 0;
    }
    if constexpr (ROTATED) {
      shared.ring.await_full(at);  // the queries come with the first tile
      rotate_queries(shared.queries, job.angles(shared));
      if (NORMED) apply_norm(shared.queries, scales);
    }
    Sums<0> sums;
    for (bool closes = false; !closes; at.advance()) {
      shared.ring.await_full(at);
      publish_shared();
      float scores[32], rescales[2];
      multiply(scores, shared.queries, shared.keys[at.stage]);
      closes = shared.closes[at.stage];
      if (closes) shared.query_ring.release({});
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

DEVICE void follow(Shared& shared, const Arguments& op) {
  Cursor<STAGES> at;
  Cursor<1> handed_at;
  for (Job job{whole_jobs(op)}; job.exists(op); job = job.next()) {
    Sums<1> sums;
    float4 factors;
    for (bool closes = false; !closes; at.advance()) {
      shared.ring.await_full(at), shared.handed.await_full(handed_at);
      u32 weights[4][4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const uint4 four = shared.weights[k][member()];
#pragma unroll
        for (int i = 0; i < 4; ++i) weights[k][i] = word(four, i);
      }
      factors = shared.factors[member()], closes = shared.closes[at.stage];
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
  if (threadIdx.x == 0)
    shared.ring.init(2 * WARPGROUP, 8), shared.handed.init(WARPGROUP, 4), shared.query_ring.init(1, 4);
  __syncthreads();
  const int role = warp_id() / 4;
  if (role == 2) {
    give_up_registers<LOADER_REGISTERS>();
    load(shared, op);
    if (SPLITS > 1 && whole_jobs(op) + blockIdx.x / SPLITS < op.tokens * HEAD_GROUPS) cluster_sync();
  } else if (role == 1) {
    take_registers<FOLLOWER_REGISTERS>();
    pdl_wait();
    follow(shared, op);
  } else {
    take_registers<SCORER_REGISTERS>();
    pdl_wait();
    score(shared, op);
  }
  if (SPLITS > 1) cluster_leave();
}
