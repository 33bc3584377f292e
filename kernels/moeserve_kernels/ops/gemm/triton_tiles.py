"""The tiles of the portable GEMM and GEMV, chosen from a card's SM count and shared memory."""

from dataclasses import dataclass

from triton import next_power_of_2

from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.gemm.base import GemmLoad
from moeserve_kernels.tuning.schema import stored_as

EPILOGUE_BYTES = 16384
MOST_SPLITS = 8
MOST_CTAS_PER_SM = 3
MOST_GEMV_STEPS = 16  # they are unrolled


@dataclass(frozen=True)
class Tile:
    block_m: int = stored_as("tokens")
    block_n: int = stored_as("outputs")
    warps: int = stored_as("warps")
    stages: int = stored_as("stages")
    splits: int = stored_as("splits", 1)  # of K, for dense GEMMs only

    @property
    def weights_first(self) -> bool:
        """Tensor cores want 64 rows in their first operand, which a few tokens cannot fill."""
        return self.block_m < 64


@dataclass(frozen=True)
class VectorTile:
    """For the GEMV."""

    block_n: int = stored_as("outputs")
    runs: int = stored_as("runs")  # of a row's stored values, in one step
    warps: int = stored_as("warps")


TritonTile = Tile | VectorTile


@dataclass(frozen=True)
class GemmShape:
    outputs: int
    inputs: int
    experts: int  # 0 for a dense GEMM
    block_k: int
    weight_bytes: float  # for each value; twice that when gate and up are read together
    input_bytes: int
    gated: bool
    fp4: bool
    run: int  # inputs that a thread of the GEMV sums under one scale

    def stage_bytes(self, block_m: int, block_n: int) -> float:
        return self.block_k * (block_m * self.input_bytes + block_n * self.weight_bytes)


def vector_tile(shape: GemmShape, load: GemmLoad, target: Target) -> VectorTile | None:
    """The GEMV reads a weight once for each row, so it serves only while rows rarely share one."""
    if target.deterministic or shape.inputs % shape.run:
        return None
    if load.tokens > (2 if shape.experts and shape.fp4 else 1):
        return None
    if shape.experts and shape.input_bytes == 1:  # FP8 experts have tiles enough for the tensor cores
        return None
    if shape.outputs > 512 * target.num_sms:  # and so has an output head
        return None
    count = next_power_of_2(shape.inputs // shape.run)
    runs = max(min(count, 128), count // MOST_GEMV_STEPS)
    return VectorTile(4 if runs >= 128 else 16, runs, 4)


def choose_tile(shape: GemmShape, load: GemmLoad, target: Target) -> Tile:
    tokens, groups = load.rows / (shape.experts or 1), min(load.rows, shape.experts or 1)
    block_m = (
        16 if tokens <= 16 else 32 if tokens <= 32 and not shape.experts else 64 if tokens <= 96 else 128
    )
    row_tiles = groups * -(-tokens // block_m)
    # Wide tiles reread less, but only pay once they fill the card. Two of them spill unless inputs are FP8.
    fills = row_tiles * -(-shape.outputs // 128) >= target.num_sms
    wide = block_m == 128 and fills and (shape.input_bytes == 1 or not shape.gated)
    block_n = 128 if wide else 64
    # Short tiles leave room for a second CTA, whose loads hide this one's start and end.
    budget = min(target.shared_memory - EPILOGUE_BYTES, 200_000 if block_m == 128 else 100_000)
    stages = max(2, min(4, int(budget // shape.stage_bytes(block_m, block_n))))
    whole = shape.experts or target.deterministic or block_m == 128
    splits = 1 if whole else _splits(shape, int(row_tiles) * -(-shape.outputs // block_n), target)
    return Tile(block_m, block_n, 8 if wide else 4, stages, splits)


def _splits(shape: GemmShape, tiles: int, target: Target) -> int:
    """Even parts of K that fill the card, of four steps or more. Widening FP4 needs more CTAs on an SM."""
    steps = -(-shape.inputs // shape.block_k)
    most = min((MOST_CTAS_PER_SM if shape.fp4 else 1) * target.num_sms // tiles, steps // 4, MOST_SPLITS)
    return next((splits for splits in range(most, 1, -1) if steps % splits == 0), 1)


def candidate_tiles(shape: GemmShape, tokens: int, target: Target) -> list[Tile]:
    return [
        Tile(block_m, block_n, 8 if block_m * block_n >= 128 * 128 else 4, stages)
        for block_m in (16, 32, 64, 128)
        for block_n in (64, 128)
        for stages in (2, 3, 4, 6)
        if block_m <= max(tokens, 16)
        and stages * shape.stage_bytes(block_m, block_n) <= target.shared_memory - EPILOGUE_BYTES
    ]
