"""Qwen4's hyper-connections: the residual sum, the norm, and a low-rank gate over the streams."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.formats.activations import as_seen
from moeserve_kernels.ops.residual.gated_hc.cuda_gated_hc import FEW_TOKENS, CudaGatedHc
from moeserve_kernels.ops.residual.gated_hc.reference import GatedHc, GatedHcSpec, GatedUpdate
from moeserve_kernels.ops.residual.gated_hc.triton_gated_hc import TritonGatedHc

__all__ = ["GATED_HC", "GatedHc", "GatedHcSpec", "GatedUpdate"]


def _describe(spec: GatedHcSpec) -> str:
    return "x".join(map(str, (*spec.weight.shape, len(spec.down)))) + (
        f" to {spec.output_format}" if spec.output_format else ""
    )


def _probe(kernel: GatedHc, spec: GatedHcSpec) -> list[Tensor]:
    target, (count, channels), results = kernel.target, spec.weight.shape, []
    weight = spec.down.to(target.dtype).T
    for tokens, updated in (3, False), (7, True), (19, False), (FEW_TOKENS + 3, True):
        streams, other = probe_rows(target, 2, tokens, count, channels)
        update = GatedUpdate(other[:, 0].contiguous(), other[:, :, 1].contiguous()) if updated else None
        read = kernel(streams, update, lambda normed: normed @ weight)
        # Alone, the logits would be too few for their error to be measured.
        results += [read.streams.float(), torch.cat((as_seen(read.merged), read.logits.float()), dim=1)]
    return results


GATED_HC = Operation("gated hc", (CudaGatedHc, TritonGatedHc), GatedHc, _describe, _probe)
