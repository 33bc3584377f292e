"""The gated delta net: a convolution, a recurrent matrix for each head, and a gated norm."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.formats.activations import as_seen
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.ops.gated_delta_net.cuda_delta import LOG_LENGTH, CudaDeltaNet, HopperDeltaNet
from moeserve_kernels.ops.gated_delta_net.reference import DeltaNet, DeltaNetSpec
from moeserve_kernels.ops.gated_delta_net.triton_chunked import ChunkedDeltaNet
from moeserve_kernels.ops.gated_delta_net.triton_recurrent import RecurrentDeltaNet

__all__ = ["DELTA_NET", "DeltaNet", "DeltaNetSpec"]


def _describe(spec: DeltaNetSpec) -> str:
    heads = f"{spec.key_heads}x{spec.key_dim} keys, {spec.heads}x{spec.value_dim} values"
    return f"{heads}, {spec.gate}" + (f", to {spec.output_format}" if spec.output_format else "")


def _probe(net: DeltaNet, spec: DeltaNetSpec) -> list[Tensor]:
    """The second step drafts and saves a snapshot, and the third takes back all but one of its drafts."""
    target, width = net.target, 1 + spec.drafts
    pages = ScatteredPages((160 + LOG_LENGTH, 8 + 2 * width), 16, target.device)
    pool = torch.zeros(3, net.slot_size, device=target.device)
    pool[0] = torch.nan

    def run(seed: int, step: PagedBatch, pool: Tensor, snapshots: Tensor | None = None) -> Tensor:
        tokens = len(step.positions)
        qkvz = probe_rows(target, tokens, spec.taps.shape[1] + spec.heads * spec.value_dim, seed=seed)
        return as_seen(net(qkvz, probe_rows(target, tokens, 2 * spec.heads, seed=4), pool, step, snapshots))

    first = run(0, pages.batch(chunks=[(1, 0, 20), (2, 0, 2)]), pool)
    snapshots = pool.clone()
    cut = pages.batch([(2, 2 + width)], [(1, 20, 155), (0, 0, 3)], width, cuts=[(1, 76), (0, 0)])
    results = [
        first,
        run(1, cut, pool, snapshots),
        run(2, pages.batch([(1, 156), (0, 0), (2, 3 + min(width, 2))]), pool),
        run(3, pages.batch([(1, 97)]), snapshots),
    ]
    if target.device.type == "cuda":  # only a real GPU has time to fill a log of deferred writes
        lengths = range(157, 157 + LOG_LENGTH + 2)
        results.append(torch.cat([run(length, pages.batch([(1, length)]), pool) for length in lengths]))
    return results


DELTA_NET = Operation(
    "delta net",
    (HopperDeltaNet, CudaDeltaNet, ChunkedDeltaNet, RecurrentDeltaNet),
    DeltaNet,
    _describe,
    _probe,
)
