"""How a product is cut into blocks, and a small cost model that picks the cut."""

from dataclasses import dataclass

from moeserve_kernels.core.target import Target
from moeserve_kernels.tuning.schema import stored_as

EPILOGUE_BYTES = 16384


@dataclass(frozen=True)
class Tile:
    block_m: int = stored_as("tokens")
    block_n: int = stored_as("outputs")
    warps: int = stored_as("warps")
    stages: int = stored_as("stages")

    @property
    def weights_first(self) -> bool:
        """Tensor cores want 64 rows in their first operand, which a few tokens cannot fill."""
        return self.block_m < 64


@dataclass(frozen=True)
class GemmShape:
    outputs: int
    block_k: int  # inputs that one step of the loop covers
    weight_bytes: float  # for each value; twice that when gate and up are read together
    input_bytes: int
    gated: bool

    def stage_bytes(self, block_m: int, block_n: int) -> float:
        return self.block_k * (block_m * self.input_bytes + block_n * self.weight_bytes)


def choose_tile(shape: GemmShape, tokens: float, groups: float, target: Target) -> Tile:
    """The tile for `groups` GEMMs of about `tokens` rows each."""
    block_m = 16 if tokens <= 16 else 64 if tokens <= 96 else 128
    wide_blocks = groups * -(-tokens // block_m) * -(-shape.outputs // 128)
    # Wide tiles reread less, but only pay once they fill the card. Two of them spill unless inputs are FP8.
    wide = block_m == 128 and wide_blocks >= target.num_sms and (shape.input_bytes == 1 or not shape.gated)
    block_n = 128 if wide else 64
    # Short tiles leave room for a second block, whose loads hide this one's start and end.
    budget = min(target.shared_memory - EPILOGUE_BYTES, 200_000 if block_m == 128 else 100_000)
    return Tile(
        block_m, block_n, 8 if wide else 4, max(2, min(4, int(budget // shape.stage_bytes(block_m, block_n))))
    )


def candidate_tiles(shape: GemmShape, tokens: int, target: Target) -> list[Tile]:
    return [
        Tile(block_m, block_n, 8 if block_m * block_n >= 128 * 128 else 4, stages)
        for block_m in (16, 32, 64, 128)
        for block_n in (64, 128)
        for stages in (2, 3, 4, 6)
        if block_m <= max(tokens, 16)
        and stages * shape.stage_bytes(block_m, block_n) <= target.shared_memory - EPILOGUE_BYTES
    ]
