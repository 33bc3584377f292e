"""What Qwen3.8-Flash-Next does to its four streams: the gated hyper-connection, and the n-gram embedding."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from moeserve_kernels.bench.case import Case, rotations, tokens_label
from moeserve_kernels.bench.hybrid import Step
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.formats.activations import FP8
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.formats.weights import DenseWeight
from moeserve_kernels.ops.gemm import LINEAR, LinearSpec
from moeserve_kernels.ops.residual.causal_conv import CAUSAL_CONV, CausalConvSpec, ring_size
from moeserve_kernels.ops.residual.gated_hc import GATED_HC, GatedHcSpec, GatedUpdate
from moeserve_kernels.ops.residual.ngram_embedding import (
    NGRAM_GATE,
    NGRAM_HASH,
    NGRAM_LOOKUP,
    HostTable,
    NgramGateSpec,
    NgramHashSpec,
)

STREAMS, CHANNELS, RANK, EPS = 4, 2560, 320, 1e-6
WIDTH = STREAMS * CHANNELS


def gated_hc_cases(selector: Selector) -> Iterator[Case]:
    """A whole boundary between sublayers, with both of its projections."""
    target, layers, weight_bytes = selector.target, [], 2 * (2 * RANK + 8) * WIDTH
    gains = torch.ones(STREAMS, CHANNELS, device=target.device)
    for seed in range(rotations(weight_bytes)):
        down, up = probe_rows(target, RANK + 8, WIDTH, seed=seed), probe_rows(target, WIDTH, RANK, seed=seed)
        spec = GatedHcSpec(gains, EPS, down * WIDTH**-0.5, up * RANK**-0.5)
        layers.append(
            (selector.build(GATED_HC, spec), selector.build(LINEAR, LinearSpec(DenseWeight(spec.down))))
        )
    for tokens in 1, 4, 32, 128, 1024, 8192:
        streams = probe_rows(target, tokens, STREAMS, CHANNELS)
        update = GatedUpdate(probe_rows(target, tokens, CHANNELS), probe_rows(target, tokens, STREAMS))
        nbytes = weight_bytes + 2 * (streams.nbytes + update.values.nbytes)
        calls = [partial(kernel, streams, update, down) for kernel, down in layers[: rotations(nbytes)]]
        yield Case(tokens_label(tokens), layers[0][0].name, calls, nbytes, tokens * weight_bytes)


def ngram_cases(selector: Selector) -> Iterator[Case]:
    """The hash, the gather from host memory, the gate and the convolution, without the GEMM between them."""
    target, length, heads, prime = selector.target, 3, 8, 62_501
    ones = torch.ones(STREAMS, CHANNELS, device=target.device)
    primes = torch.full((length - 1, heads), prime, device=target.device)
    hash = selector.build(NGRAM_HASH, NgramHashSpec(primes.new_tensor([7919, 104729, 1299709]), primes, 0))
    table = HostTable(torch.ones(primes.numel() * prime, CHANNELS // primes.numel(), dtype=FP8))
    lookup, gate = selector.build(NGRAM_LOOKUP, table), selector.build(NGRAM_GATE, NgramGateSpec(ones, EPS))
    conv = selector.build(CAUSAL_CONV, CausalConvSpec(probe_rows(target, 4, WIDTH).float() / 64, length))

    def embed(streams: Tensor, projected: Tensor, history: Tensor, rings: Tensor, runs: Runs) -> None:
        lookup(hash(history, runs.slots, runs.positions, runs.positions))
        gated = torch.zeros_like(streams)
        gate(streams, projected, into=gated)
        conv(streams.flatten(1), gated.flatten(1), gated.flatten(1), rings, runs)

    for step in Step(1, 1), Step(32, 1), Step(1, 8192):
        runs, slots = Runs.of(step.batch(target)[0]), step.sequences + 1
        streams = probe_rows(target, len(runs.slots), STREAMS, CHANNELS)
        projected = probe_rows(target, len(streams), WIDTH + CHANNELS)
        rings = streams.new_zeros(slots, ring_size(4, 0, length), WIDTH)
        histories = torch.randint(200_000, (4, slots, step.context), dtype=torch.int32, device=target.device)
        calls = [partial(embed, streams, projected, history, rings, runs) for history in histories]
        yield Case(step.name, lookup.name, calls, 2 * streams.nbytes + projected.nbytes, 0)
