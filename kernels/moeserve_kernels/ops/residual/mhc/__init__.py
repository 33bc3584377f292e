"""A residual of several streams, which each sublayer reads from and writes to by learned mixes."""

from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.ops.residual.mhc.reference import Mhc, MhcSpec, MhcUpdate
from moeserve_kernels.ops.residual.mhc.triton_mhc import TritonMhc

__all__ = ["MHC", "Mhc", "MhcSpec", "MhcUpdate"]


def _describe(spec: MhcSpec) -> str:
    return f"{spec.streams}x{spec.channels}"


def _probe(mixer: Mhc, spec: MhcSpec) -> list[Tensor]:
    streams = probe_rows(mixer.target, 19, spec.streams, spec.channels)
    output = probe_rows(mixer.target, 19, spec.channels, seed=1)
    merged, mix = mixer(streams, None)
    update, results = MhcUpdate(output, mix), [merged, mix]
    for given, reading in ((None, mix), (update, None), (update, mix)):
        results += mixer(streams, given, reading)
    mixer.apply(streams, update)
    return [result.float() for result in (*results, streams)]


MHC = Operation("stream mixer", (TritonMhc,), Mhc, _describe, _probe)
