"""A residual of several streams, which each sublayer reads from and writes to by learned mixes."""

from torch import Tensor

from moeserve_kernels.operation import Operation, probe_rows
from moeserve_kernels.streams.reference import Mixer, MixerSpec, Update
from moeserve_kernels.streams.triton_mixer import TritonMixer

__all__ = ["MIXER", "Mixer", "MixerSpec", "Update"]


def _describe(spec: MixerSpec) -> str:
    return f"{spec.streams}x{spec.channels}"


def _probe(mixer: Mixer, spec: MixerSpec) -> list[Tensor]:
    streams = probe_rows(mixer.target, 19, spec.streams, spec.channels)
    output = probe_rows(mixer.target, 19, spec.channels, seed=1)
    merged, mix = mixer(streams, None)
    update, results = Update(output, mix), [merged, mix]
    for given, reading in ((None, mix), (update, None), (update, mix)):
        results += mixer(streams, given, reading)
    mixer.apply(streams, update)
    return [result.float() for result in (*results, streams)]


MIXER = Operation("stream mixer", (TritonMixer,), Mixer, _describe, _probe)
