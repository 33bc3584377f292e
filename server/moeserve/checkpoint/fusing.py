"""Joins projections that share an input into one weight."""

from collections.abc import Sequence

import torch

from moeserve_kernels.weights import DenseWeight, Weight


def concatenate(parts: Sequence[Weight]) -> Weight:
    """The parts' output rows, one after another, with every value unchanged."""
    assert all(isinstance(part, DenseWeight) for part in parts)
    return DenseWeight(torch.cat([part.values for part in parts]))  # type: ignore[union-attr]
