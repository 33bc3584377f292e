"""Sampling at Qwen3's vocabulary, and the small kernels around a step."""

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.ops.step.batching import BATCHER, BatcherSpec
from moeserve_kernels.ops.step.draft_pruning import PRUNER, PrunerSpec
from moeserve_kernels.ops.step.markov_bias import MARKOV_BIAS, MarkovBiasSpec
from moeserve_kernels.ops.step.ngram_draft import NGRAM_DRAFT, NgramDraftSpec
from moeserve_kernels.ops.step.sampling import SAMPLER, SamplerSpec


def launch_all(target):
    cases = (SAMPLER, SamplerSpec(151936)), (BATCHER, BatcherSpec(64)), (NGRAM_DRAFT, NgramDraftSpec(2, 4, 3))
    biases = [
        (MARKOV_BIAS, MarkovBiasSpec(*probe_rows(target, 2, 1280, 256), rough)) for rough in (False, True)
    ]
    for operation, spec in *cases, *biases, (PRUNER, PrunerSpec(5, 0.1)):
        operation.probe(operation.kernels[0](spec, target), spec)
