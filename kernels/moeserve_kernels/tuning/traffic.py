"""Routing to tune on: recorded steps where there are any of the right size, else draws from a popularity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from moeserve_kernels.core.buckets import bucket
from moeserve_kernels.ops.moe.experts import ExpertsSpec
from moeserve_kernels.ops.moe.routing import Routing

# Without recordings, an expert's popularity falls with its rank to this power.
SKEW = 0.6


@dataclass(frozen=True)
class Traffic:
    layers: Sequence[np.ndarray] = ()  # for each, [steps, experts]: tokens sent to each expert

    def fitting(self, spec: ExpertsSpec) -> list[np.ndarray]:
        """The recorded layers that have as many experts as `spec`'s, and sent them any token."""
        return [layer for layer in self.layers if layer.shape[1] == all_experts(spec) and layer.any()]

    def routings(self, spec: ExpertsSpec, tokens: int, count: int, device: torch.device) -> list[Routing]:
        """`count` steps of a bucket, as a rank that holds `spec`'s share of the experts sees them."""
        local, top_k = spec.gate.shape[0] - spec.shared_last, spec.top_k - spec.shared_last
        experts, layers = all_experts(spec), self.fitting(spec)
        random = np.random.default_rng(tokens)
        recorded = [step for layer in layers for step in layer[_in_bucket(layer, top_k, tokens)]]
        ids = [_replay(recorded[i], top_k) for i in random.permutation(len(recorded))[:count]]
        while len(ids) < count:
            skewed = random.permutation(experts) + 1.0
            popularity = layers[random.integers(len(layers))].sum(axis=0) + 1e-3 if layers else skewed**-SKEW
            noisy = np.log(popularity) + random.gumbel(size=(tokens, experts))
            ids.append(np.argpartition(-noisy, top_k - 1, axis=1)[:, :top_k])
        # Where the split is uneven, the runs overlap, so that the last experts are in one too.
        firsts = np.linspace(0, experts - local, math.ceil(experts / local)).round().astype(int)
        ranks = random.integers(len(firsts), size=count)
        return [
            _on_rank(ids[i] - firsts[ranks[i]], local, spec.shared_last, device)
            for i in random.permutation(count)
        ]


def all_experts(spec: ExpertsSpec) -> int:
    """The routed ones of the whole layer, on all ranks."""
    return round((spec.gate.shape[0] - spec.shared_last) / spec.live_share)


def _in_bucket(layer: np.ndarray, top_k: int, tokens: int) -> list[int]:
    sizes, rest = np.divmod(layer.sum(axis=1), top_k)
    whole = (rest == 0) & (sizes > 0) & (layer.max(axis=1) <= sizes) & (layer.min(axis=1) >= 0)
    return [step for step in np.flatnonzero(whole) if bucket(int(sizes[step])) == tokens]


def _replay(counts: np.ndarray, top_k: int) -> np.ndarray:
    """Top-k ids with exactly these counts. No count exceeds the tokens, so no token repeats an id."""
    return np.repeat(np.arange(len(counts)), counts).reshape(top_k, -1).T


def _on_rank(ids: np.ndarray, local: int, shared_last: bool, device: torch.device) -> Routing:
    ids = np.pad(
        np.where((ids >= 0) & (ids < local), ids, -1), ((0, 0), (0, int(shared_last))), constant_values=local
    )
    experts = torch.from_numpy(ids).to(device, torch.int32)
    return Routing(experts.contiguous(), torch.full(ids.shape, 1 / ids.shape[1], device=device))
