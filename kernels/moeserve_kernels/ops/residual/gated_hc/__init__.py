"""Qwen4's hyper-connections around their down projection: the sum and norm, and the gated merge."""

from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.formats.activations import as_seen
from moeserve_kernels.ops.residual.gated_hc.hopper_gated_hc import FEW_TOKENS, HopperGatedHc
from moeserve_kernels.ops.residual.gated_hc.reference import GatedHc, GatedHcSpec, GatedUpdate
from moeserve_kernels.ops.residual.gated_hc.triton_gated_hc import TritonGatedHc

__all__ = ["GATED_HC", "GatedHc", "GatedHcSpec", "GatedUpdate"]


def _describe(spec: GatedHcSpec) -> str:
    return "x".join(map(str, (*spec.weight.shape, spec.up.shape[1]))) + (
        f" to {spec.output_format}" if spec.output_format else ""
    )


def _probe(kernel: GatedHc, spec: GatedHcSpec) -> list[Tensor]:
    count, channels = spec.weight.shape
    streams, other = probe_rows(kernel.target, 2, 4, count, channels)
    normed = probe_rows(kernel.target, FEW_TOKENS + 3, count * channels, seed=1)
    low = probe_rows(kernel.target, len(normed), spec.up.shape[1] + 8, seed=2)[:, :-8]
    merged = [kernel.merge(normed[:tokens], low[:tokens]) for tokens in (19, len(normed))]
    alone = kernel.normalize(streams)
    added = kernel.normalize(streams, GatedUpdate(other[:, 0].contiguous(), other[:, :, 1].contiguous()))
    return [as_seen(rows) for rows in (*merged, alone, added, streams)]


GATED_HC = Operation("gated hc", (HopperGatedHc, TritonGatedHc), GatedHc, _describe, _probe)
