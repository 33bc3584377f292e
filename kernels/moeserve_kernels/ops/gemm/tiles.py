"""How a product is cut into blocks, and a small cost model that picks the cut."""

from dataclasses import dataclass

from moeserve_kernels.core.target import Target

EPILOGUE_BYTES = 16384


@dataclass(frozen=True)
class Tile:
    tokens: int
    outputs: int
    warps: int
    stages: int

    @property
    def weights_first(self) -> bool:
        """Tensor cores want 64 rows in their first operand, which a few tokens cannot fill."""
        return self.tokens < 64


@dataclass(frozen=True)
class GemmShape:
    outputs: int
    depth: int  # inputs that one step of the loop covers
    weight_bytes: float  # for each value; twice that when gate and up are read together
    input_bytes: int
    gated: bool

    def stage_bytes(self, height: int, width: int) -> float:
        return self.depth * (height * self.input_bytes + width * self.weight_bytes)


def choose_tile(shape: GemmShape, tokens: float, groups: float, target: Target) -> Tile:
    """The tile for `groups` products of about `tokens` rows each."""
    height = 16 if tokens <= 16 else 64 if tokens <= 96 else 128
    wide_blocks = groups * -(-tokens // height) * -(-shape.outputs // 128)
    # Wide tiles reread less, but only pay once they fill the card. Two of them spill unless inputs are FP8.
    wide = height == 128 and wide_blocks >= target.num_sms and (shape.input_bytes == 1 or not shape.gated)
    width = 128 if wide else 64
    # Short tiles leave room for a second block, whose loads hide this one's start and end.
    budget = min(target.shared_memory - EPILOGUE_BYTES, 200_000 if height == 128 else 100_000)
    return Tile(
        height, width, 8 if wide else 4, max(2, min(4, int(budget // shape.stage_bytes(height, width))))
    )


def candidate_tiles(shape: GemmShape, tokens: int, target: Target) -> list[Tile]:
    return [
        Tile(height, width, 8 if height * width >= 128 * 128 else 4, stages)
        for height in (16, 32, 64, 128)
        for width in (64, 128)
        for stages in (2, 3, 4, 6)
        if height <= max(tokens, 16)
        and stages * shape.stage_bytes(height, width) <= target.shared_memory - EPILOGUE_BYTES
    ]
