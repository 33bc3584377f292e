# mypy: allow-untyped-defs
"""How the sampling kernels read a row of logits, its knobs and its noise."""

import triton
import triton.language as tl

from moeserve_kernels.ops.step.sampling import reference
from moeserve_kernels.ops.step.sampling.rows import KNOB_WORDS, SamplingRow

TILE = tl.constexpr(128)  # logits that one peak stands for
INFINITY = tl.constexpr(float("inf"))

TEMPERATURE, TOP_P, MIN_P, PRESENCE, FREQUENCY, REPETITION, TOP_K, PROMPT_LEN, SEED = (
    tl.constexpr(column) for column in range(len(SamplingRow._fields))
)
_KNOB_WORDS = tl.constexpr(KNOB_WORDS)
_FIRST_MIXER, _SECOND_MIXER = (tl.constexpr(mixer) for mixer in reference.MIXERS)
_SEED_SALT = tl.constexpr(reference.SEED_SALT)
_LARGEST_BELOW_ONE = tl.constexpr(reference.LARGEST_BELOW_ONE)


@triton.jit
def integer_knob(knobs, slot, COLUMN: tl.constexpr):
    return tl.load(knobs + slot * _KNOB_WORDS + COLUMN)


@triton.jit
def real_knob(knobs, slot, COLUMN: tl.constexpr):
    return integer_knob(knobs, slot, COLUMN).to(tl.float32, bitcast=True)


@triton.jit
def load_tiles(logits, tiles, VOCAB: tl.constexpr):
    """The token ids and logits of some tiles of one row. Past its end, logits are -inf."""
    ids = tiles[:, None] * TILE + tl.arange(0, TILE)[None, :]
    return ids, tl.load(logits + ids, mask=ids < VOCAB, other=-INFINITY)


@triton.jit
def first_of_best(scores, ids):
    """The lowest id among the highest scores."""
    return tl.min(tl.where(scores == tl.max(scores), ids, 0x7FFFFFFF))


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * _FIRST_MIXER
    x = (x ^ (x >> 15)) * _SECOND_MIXER
    return x ^ (x >> 15)


@triton.jit
def noise_keys(knobs, slot, position):
    position = position.to(tl.uint32)
    low = _mix(integer_knob(knobs, slot, SEED).to(tl.uint32, bitcast=True) ^ _SEED_SALT)
    high = _mix(integer_knob(knobs + 1, slot, SEED).to(tl.uint32, bitcast=True) + low)
    first_key = _mix(low + _mix(high + position))
    return first_key, _mix(first_key + high) + position


@triton.jit
def gumbel_noise(ids, first_key, second_key):
    bits = _mix(_mix(ids.to(tl.uint32) ^ first_key) + second_key)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, _LARGEST_BELOW_ONE)
    # -log(1 - u), by its series where the subtraction would lose u's digits.
    exponential = tl.where(u < 0.03, u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25))), -tl.log(1 - u))
    return -tl.log(exponential)
