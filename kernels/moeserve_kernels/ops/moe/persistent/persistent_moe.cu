// A whole mixture of experts for TOKENS tokens in one launch: add-and-norm, router, top-k, gate and up,
// SwiGLU, down and the weighted sum. The hidden size is K and an expert's width is N. Bound by the experts'
// bytes, which stream without a pause from the moment that the routing is known.
//
// One CTA runs on each SM. Every CTA repeats the norm and the top-k, and has a share of the three GEMVs:
//   1. a few rows of the router;
//   2. some units of gate and up, each 16 channels of one of a token's experts;
//   3. some units of down, each 16 outputs of one token over all its experts.
// Logits and hidden channels reach the other CTAs through a mailbox, where a word is its own ready flag. The
// weights of down are on their way while the hidden channels travel. Sums have a fixed order.
#include "ops/gemm/gemv_norm.cuh"
#include "ops/moe/persistent/shares.cuh"
#include "ops/moe/routing/top_k.cuh"

constexpr int CHOICES = TOP_K + SHARED;  // experts of a token
constexpr int ROUTER_ROWS = ceil_div(EXPERTS + SHARED, CTAS);
constexpr int ALL_UP_UNITS = TOKENS * CHOICES * N / 16, ALL_DOWN_UNITS = TOKENS * K / 16;
constexpr int UP_UNITS = ceil_div(ALL_UP_UNITS, CTAS), DOWN_UNITS = ceil_div(ALL_DOWN_UNITS, CTAS);
constexpr int HIDDEN_BLOCKS = CHOICES * N / 128;  // of a token
// A warp's pieces of one unit.
constexpr int UP_PIECES = 2 * WARP_BLOCKS, DOWN_PIECES = ceil_div(HIDDEN_BLOCKS, WARPS);
static_assert(TOKENS < WARPS && UP_PIECES <= 32 && DOWN_PIECES <= 8 && BY_GROUP == FP4);

// There are two. A launch fills one, and empties the other for the next launch.
struct alignas(128) Exchange {
  Mailbox logits[TOKENS];
  InputBlock hidden[TOKENS * HIDDEN_BLOCKS];  // in BF16
};
static_assert(sizeof(Exchange) == EXCHANGE_BYTES);

struct Shared {
  WarpRing rings[WARPS];
  StagedRows staged;
  union {
    alignas(16) float logits[TOKENS * ROUTER_ROWS][WARPS];
    float sums[2][WARPS][32];  // of two units in turn
  };
  Choice choices[TOKENS * CHOICES];
  Shares shares;
};

struct Units {
  int first, count;

  DEVICE static Units of(int share, int each, int all) {
    return {share * each, max(min(each, all - share * each), 0)};
  }

  DEVICE static Units up(int share) { return of(share, UP_UNITS, ALL_UP_UNITS); }

  // These are dealt from the last share, which may have none of gate and up.
  DEVICE static Units down(int share) { return of(CTAS - 1 - share, DOWN_UNITS, ALL_DOWN_UNITS); }
};

// One warp's pieces of some units: those of gate and up, then those of down.
struct Stream {
  Shared& shared;
  const Weights &gate, &up, &down;
  int warp;
  Cursor<DEPTH> at;
  Units ups, downs;
  int left;       // pieces that are yet to be fetched
  int next_lane;  // which has the source of the first of those
  int ahead;      // pieces that are fetched but not yet multiplied
  Source source;

  DEVICE int down_pieces() const {
    return HIDDEN_BLOCKS % WARPS == 0 || warp < HIDDEN_BLOCKS % WARPS ? DOWN_PIECES : DOWN_PIECES - 1;
  }

  DEVICE void find_sources() {
    const int later = downs.count * down_pieces() - left + lane_id();  // counted from the first of down
    next_lane = 0;
    if (lane_id() >= left) return;
    if (later < 0) {
      const u32 piece = later + ups.count * UP_PIECES, unit = ups.first + piece / UP_PIECES;
      const u32 row = shared.choices[unit / (N / 16)].expert * N + unit % (N / 16) * 16;
      source = Source::of(piece % 2 ? Weights(up) : Weights(gate), BLOCKS, row,
                          piece % UP_PIECES / 2 * WARPS + warp);
    } else {
      const u32 index =
          down_pieces() == DOWN_PIECES ? u32(later) / DOWN_PIECES : u32(later) / max(DOWN_PIECES - 1, 1);
      const u32 unit = downs.first + index, block = (later - index * down_pieces()) * WARPS + warp;
      const u32 expert = shared.choices[unit / (K / 16) * CHOICES + block / (N / 128)].expert;
      source = Source::of(down, N / 128, expert * K + unit % (K / 16) * 16, block % (N / 128));
    }
  }

  DEVICE void start(Units up_units, Units down_units) {
    ups = up_units, downs = down_units, left = ups.count * UP_PIECES + downs.count * down_pieces();
    find_sources();
    ahead = 0;
    fetch(WINDOW);
  }

  // Until this many pieces are ahead.
  DEVICE void fetch(int window) {
    const int count = min(left, window - ahead), i = lane_id() - next_lane;
    if (i >= 0 && i < count) shared.rings[warp].fetch(u32(at.stage + ahead + i) % DEPTH, source);
    left -= count, ahead += count, next_lane += count;
  }

  // Only WINDOW pieces are usually ahead, since polls queue behind them. Each poll adds one, up to DEPTH.
  DEVICE bool top_up(bool waiting) {
    if (WINDOW < DEPTH && left > 0 && ahead < DEPTH) look_ahead(1), fetch(ahead + 1);
    return waiting;
  }

  // Before a unit of up to this many pieces.
  DEVICE void look_ahead(int pieces) {
    if (next_lane + pieces > 32) find_sources();
  }

  DEVICE void multiply(float (&products)[4], const Inputs& x) {
    barrier_wait(shared.rings[warp].filled + at.stage, at.parity);
    shared.rings[warp].multiply(products, at.stage, x);
    pin(products);
    __syncwarp();  // the slot is free
    if (left > 0 && lane_id() == next_lane) shared.rings[warp].fetch(u32(at.stage + ahead) % DEPTH, source);
    ahead -= left <= 0, --left, ++next_lane, at.advance();
  }
};

struct RouterRows {
  uint2 weights[ROUTER_ROWS][WARP_BLOCKS];

  DEVICE void fetch(const u16* router, int share) {
#pragma unroll
    for (int n = 0; n < ROUTER_ROWS * WARP_BLOCKS; ++n) {
      const int row = min(share * ROUTER_ROWS + n / WARP_BLOCKS, EXPERTS + SHARED - 1);
      weights[n / WARP_BLOCKS][n % WARP_BLOCKS] =
          stream_8(router + row * K + RowShare::channel(n % WARP_BLOCKS));
    }
  }

  DEVICE void post_logits(Shared& shared, const RowShare& rows, int share, Exchange& now,
                          Exchange& next) const {
#pragma unroll
    for (int n = 0; n < TOKENS * ROUTER_ROWS; ++n) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < WARP_BLOCKS; ++i) {
        const uint2 w = weights[n % ROUTER_ROWS][i];
        const u32(&x)[2] = rows.pairs[n / ROUTER_ROWS][i];
        sum += first_of(w.x) * first_of(x[0]) + second_of(w.x) * second_of(x[0]) +
               (first_of(w.y) * first_of(x[1]) + second_of(w.y) * second_of(x[1]));
      }
      sum = sum_over<32>(sum);
      if (lane_id() == 0) shared.logits[n][threadIdx.x / 32] = sum;
    }
    __syncthreads();
    const int n = THREADS - 1 - threadIdx.x, token = n / ROUTER_ROWS,
              row = share * ROUTER_ROWS + n % ROUTER_ROWS;
    if (token >= TOKENS || row >= EXPERTS + SHARED) return;
    post(place_of(now.logits[token], 0, row), tree_sum<WARPS>(shared.logits[n]));
    *place_of(next.logits[token], 0, row) = EMPTY;
  }
};

DEVICE void run_up_unit(Stream& stream, int unit, int turn, Exchange& now, Exchange& next) {
  Shared& shared = stream.shared;
  const int token = unit / (CHOICES * N / 16);
  float sums[2][2] = {};
  stream.look_ahead(UP_PIECES);
#pragma unroll 1
  for (int block = stream.warp; block < BLOCKS; block += WARPS) {
    const Inputs x = shared.staged.inputs(block, token);  // the same in every column
    const float scale = shared.staged.scales[block][token];
#pragma unroll
    for (float (&side)[2] : sums) {
      float products[4];
      stream.multiply(products, x);
      side[0] += products[0] * scale, side[1] += products[2] * scale;
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i / 2][i % 2] = over_groups(sums[i / 2][i % 2]);
  const int i = quad_lane();
  shared.sums[turn % 2][stream.warp][8 * i + quad()] =
      i < 2 ? (i ? sums[0][1] : sums[0][0]) : (i == 2 ? sums[1][0] : sums[1][1]);
  __syncthreads();
  if (stream.warp != turn % WARPS) return;
  const float total = tree_sum<WARPS, 32>(&shared.sums[turn % 2][0][lane_id()]);
  const float hidden = swiglu(total, __shfl_xor_sync(ALL_LANES, total, 16));
  const u32 pair = to_bf16_pair(hidden, __shfl_xor_sync(ALL_LANES, hidden, 1));
  if (lane_id() >= 16 || lane_id() % 2) return;
  const int channel = output_of(unit * 16 + lane_id());  // counted over all tokens and their experts
  const int place = InputBlock::place(channel % 128 / 2, 0);
  store_relaxed(now.hidden[channel / 128].pairs + place, min(pair, EMPTY - 1));
  next.hidden[channel / 128].pairs[place] = EMPTY;
}

// A warp's blocks of one token's hidden channels, one for each of its pieces of a unit. For FP8 weights each
// is a column of the multiply, so one load and one conversion serve them all, and a piece keeps its own
// column.
struct Hidden {
  static constexpr int SETS = BY_GROUP ? DOWN_PIECES : 1;
  Inputs x[SETS];
  float scales[SETS];  // with the experts' weights

  DEVICE static int block_of(int set, int warp) { return (BY_GROUP ? set : quad()) * WARPS + warp; }

  DEVICE void receive(Stream& stream, const Exchange& now, int token) {
    bool missing = true;
    do {
      u32 highest = 0;
#pragma unroll
      for (int set = 0; set < SETS; ++set) {
        const int block = block_of(set, stream.warp);
        if (!missing) break;
        x[set] = block < HIDDEN_BLOCKS ? now.hidden[token * HIDDEN_BLOCKS + block].read<true>(0) : Inputs{};
#pragma unroll
        for (u32 pair : x[set].pairs) highest = max(highest, pair);
      }
      missing = highest == EMPTY;
    } while (stream.top_up(__ballot_sync(ALL_LANES, missing)));
#pragma unroll
    for (int set = 0; set < SETS; ++set) {
      const int choice = token * CHOICES + min(block_of(set, stream.warp), HIDDEN_BLOCKS - 1) / (N / 128);
      scales[set] = prepare_inputs(x[set].pairs) * stream.shared.choices[choice].weight;
    }
  }
};

DEVICE void run_down_unit(Stream& stream, const Hidden& hidden, int unit, int turn, const int* live,
                          u16* output) {
  Shared& shared = stream.shared;
  const bool routed = live[unit / (K / 16)];
  float sums[2] = {};
  stream.look_ahead(DOWN_PIECES);
#pragma unroll
  for (int piece = 0; piece < DOWN_PIECES; ++piece) {
    if (piece == stream.down_pieces()) break;
    const int set = BY_GROUP ? piece : 0, column = BY_GROUP ? 0 : piece;
    const float scale = BY_GROUP ? hidden.scales[set] : __shfl_sync(ALL_LANES, hidden.scales[0], 4 * column);
    float products[4];
    stream.multiply(products, hidden.x[set]);
    if (BY_GROUP || quad_lane() == column / 2)
      sums[0] += products[column % 2] * scale, sums[1] += products[2 + column % 2] * scale;
  }
  sums[0] = quad_sum(sums[0]), sums[1] = quad_sum(sums[1]);
  if (quad_lane() < 2)
    shared.sums[turn % 2][stream.warp][8 * quad_lane() + quad()] = quad_lane() ? sums[1] : sums[0];
  __syncthreads();
  if (stream.warp != turn % WARPS || lane_id() >= 16) return;
  const float total = tree_sum<WARPS, 32>(&shared.sums[turn % 2][0][lane_id()]);
  output[output_of(unit * 16 + lane_id())] = routed ? to_bf16_pair(total, 0) : 0;
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    persistent_moe(NORM_PARAMETERS, const u16* router, const float* biases, const int* live, const int* given,
                   const u8* w0, const float* s0, const float* r0, const u8* w1, const float* s1,
                   const float* r1, const u8* w2, const float* s2, const float* r2, u32* claims,
                   Exchange* exchanges, u16* output) {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const NormOperands norm = NORM_OPERANDS;
  const Weights gate = {w0, s0, r0}, up = {w1, s1, r1}, down = {w2, s2, r2};
  const int warp = warp_id();

  RowShare rows;
  RouterRows router_rows;
  float bias[RUN];
  rows.fetch_gains(norm);
  router_rows.fetch(router, blockIdx.x);
  if (warp < TOKENS) load_bias(bias, biases);
  if (const u32 line = threadIdx.x * CTAS + blockIdx.x; line < 2 * sizeof(Exchange) / 128)
    prefetch_to_l2(reinterpret_cast<const u8*>(exchanges) + 128 * line);
  if (threadIdx.x == 0) shared.shares.claim(claims);
  shared.rings[warp].init();
  __syncthreads();
  const bool adopted = shared.shares.count == 0;
  Exchange &now = exchanges[shared.shares.parity()], &next = exchanges[1 - shared.shares.parity()];
  __syncthreads();  // the roll call changes the count
  pdl_wait();

  rows.load(norm);
  if (warp == WARPS - 1 && !adopted) shared.shares.call_roll(claims);
  rows.normalize(norm, shared.staged, blockIdx.x == 0);
  if (adopted) return;
  const int shares = shared.shares.count;
#pragma unroll 1
  for (int i = 0;;) {
    router_rows.post_logits(shared, rows, shared.shares.numbers[i], now, next);
    if (++i == shares) break;
    router_rows.fetch(router, shared.shares.numbers[i]);
    __syncthreads();
  }
  rows.stage(shared.staged);
  if (warp < TOKENS) {
    const Choice choice = route(now.logits[warp], bias, given ? given + warp * TOP_K : nullptr);
    if (lane_id() < CHOICES)
      shared.choices[warp * CHOICES + lane_id()] = {max(choice.expert, 0), choice.weight};
  }
  __syncthreads();

  // All of gate and up must be posted before any wait for it. Adopted shares lie on both sides of the CTA's
  // own.
  Stream stream = {shared, gate, up, down, warp};
#pragma unroll 1
  for (int i = 1 - shares, turn = 0; i < shares; ++i) {
    const int share = shared.shares.numbers[max(i, -i)];
    stream.start(i <= 0 ? Units::up(share) : Units{}, i >= 0 ? Units::down(share) : Units{});
#pragma unroll 1
    for (int j = 0; j < stream.ups.count; ++j) run_up_unit(stream, stream.ups.first + j, turn++, now, next);
    Hidden hidden;
#pragma unroll 1
    for (int j = 0; j < stream.downs.count; ++j) {
      const u32 unit = stream.downs.first + j;
      if (j == 0 || unit % (K / 16) == 0) hidden.receive(stream, now, unit / (K / 16));
      run_down_unit(stream, hidden, unit, turn++, live, output);
    }
  }
}
