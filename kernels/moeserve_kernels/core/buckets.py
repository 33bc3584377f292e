"""Kernels choose their tiles by these token counts alone, so running each one reaches every variant."""

BUCKETS = tuple(2**power for power in range(13))


def bucket(tokens: int) -> int:
    return min(1 << max(tokens - 1, 0).bit_length(), BUCKETS[-1])
