"""DeepSeek's mHC boundary: add an output to several streams, then mix and normalise the next input."""

from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.formats.activations import as_seen
from moeserve_kernels.ops.residual.mhc.cuda_mhc import FEW_TOKENS, CudaMhc
from moeserve_kernels.ops.residual.mhc.reference import Mhc, MhcSpec
from moeserve_kernels.ops.residual.mhc.triton_mhc import TritonMhc

__all__ = ["MHC", "Mhc", "MhcSpec"]


def _describe(spec: MhcSpec) -> str:
    feeds = spec.norm.output_format
    return f"{spec.streams}x{spec.channels}" + ", lagging" * spec.lagging + (f", to {feeds}" if feeds else "")


def _probe(mhc: Mhc, spec: MhcSpec) -> list[Tensor]:
    results = []
    for tokens in 19, FEW_TOKENS + 3:
        streams = probe_rows(mhc.target, tokens, spec.streams, spec.channels)
        output = probe_rows(mhc.target, tokens, spec.channels, seed=1)
        earlier = probe_rows(mhc.target, tokens, 2 + spec.streams, spec.streams, seed=2).float().sigmoid()
        results += [*mhc(streams, None, earlier), *mhc(streams, output, earlier)]
        mhc.add(streams, output, earlier)
        results.append(streams)
    return [as_seen(result) for result in results]


MHC = Operation("mhc", (CudaMhc, TritonMhc), Mhc, _describe, _probe)
