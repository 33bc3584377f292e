"""Makes exact the scores that matter, among those of a coarse copy of the output head."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.ops.step.rescoring.reference import CLASSES, Rescoring, RescoringSpec
from moeserve_kernels.ops.step.rescoring.triton_rescoring import TritonRescoring

__all__ = ["RESCORING", "Rescoring", "RescoringSpec"]


def _probe(rescore: Rescoring, spec: RescoringSpec) -> list[Tensor]:
    """The weights repeat, to spare memory. In the second result, some classes have no token."""
    target, results = rescore.target, []
    for tokens in spec.tokens, CLASSES - 3:
        weight = probe_rows(target, spec.channels + 16 * tokens).as_strided((tokens, spec.channels), (16, 1))
        scores = (
            probe_rows(target, 3, tokens, seed=1).float() + torch.arange(tokens, device=target.device) / 2**20
        )
        results.append(rescore(scores, probe_rows(target, 3, spec.channels, seed=2), weight))
    return results


RESCORING = Operation(
    "rescoring", (TritonRescoring,), Rescoring, lambda spec: f"{spec.tokens}x{spec.channels}", _probe
)
