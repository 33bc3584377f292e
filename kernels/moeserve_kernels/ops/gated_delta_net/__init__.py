"""The gated delta net: a convolution, a recurrent matrix for each head, and a gated norm."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.formats.activations import as_seen
from moeserve_kernels.ops.gated_delta_net.hopper_delta import HopperDeltaNet
from moeserve_kernels.ops.gated_delta_net.reference import DeltaNet, DeltaNetSpec
from moeserve_kernels.ops.gated_delta_net.triton_chunked import ChunkedDeltaNet
from moeserve_kernels.ops.gated_delta_net.triton_recurrent import RecurrentDeltaNet

__all__ = ["DELTA_NET", "DeltaNet", "DeltaNetSpec"]


def _describe(spec: DeltaNetSpec) -> str:
    heads = f"{spec.key_heads}x{spec.key_dim} keys, {spec.heads}x{spec.value_dim} values"
    return f"{heads}, {spec.gate}" + (f", to {spec.output_format}" if spec.output_format else "")


def _probe(net: DeltaNet, spec: DeltaNetSpec) -> list[Tensor]:
    """The second step drafts, and the third takes back all but one of its drafts."""
    target, width = net.target, 1 + spec.drafts
    pages = ScatteredPages((160, 8 + 2 * width), 16, target.device)
    steps = (
        pages.batch(chunks=[(1, 0, 20), (2, 0, 2)]),
        pages.batch([(2, 2 + width)], [(1, 20, 155), (0, 0, 3)], width),
        pages.batch([(1, 156), (0, 0), (2, 3 + min(width, 2))]),
    )
    pool = torch.zeros(3, net.slot_size, device=target.device)
    pool[0] = torch.nan
    results = []
    for seed, step in enumerate(steps):
        tokens = len(step.positions)
        qkvz = probe_rows(target, tokens, spec.taps.shape[1] + spec.heads * spec.value_dim, seed=seed)
        results.append(as_seen(net(qkvz, probe_rows(target, tokens, 2 * spec.heads, seed=3), pool, step)))
    return results


DELTA_NET = Operation(
    "delta net", (HopperDeltaNet, ChunkedDeltaNet, RecurrentDeltaNet), DeltaNet, _describe, _probe
)
