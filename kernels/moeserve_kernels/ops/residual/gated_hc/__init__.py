"""Qwen4's boundary: add an output to several streams, then read them through a low-rank gate."""

from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.ops.residual.gated_hc.reference import GatedHc, GatedHcSpec, add_gated
from moeserve_kernels.ops.residual.gated_hc.triton_gated_hc import FEW_TOKENS, TritonGatedHc

__all__ = ["GATED_HC", "GatedHc", "GatedHcSpec", "add_gated"]


def _describe(spec: GatedHcSpec) -> str:
    return "x".join(map(str, spec.gains.shape)) + f" of rank {spec.rank}"


def _probe(kernel: GatedHc, spec: GatedHcSpec) -> list[Tensor]:
    results: list[Tensor] = []
    for tokens in 19, FEW_TOKENS + 3:
        streams = probe_rows(kernel.target, tokens, *spec.gains.shape)
        output = probe_rows(kernel.target, tokens, spec.gains.shape[1], seed=1)
        logits = probe_rows(kernel.target, tokens, len(spec.gains), seed=2).float()
        for update in None, (output, logits):
            added, merged, following = kernel(streams.clone(), update)
            results += [added, merged, following.sigmoid()]
    return [result.float() for result in results]


GATED_HC = Operation("gated hc", (TritonGatedHc,), GatedHc, _describe, _probe)
