"""Measures the served kernels and the plain references against the references in float32."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from moeserve.checkpoint.hub import Progress
from moeserve.loader.model_loader import LoadedModel, ModelLoader
from moeserve.parallel.mesh import Meshes
from moeserve.verify.runs import DECODES, Run, StageState, stages
from moeserve_kernels.core.operation import K, Operation, Spec
from moeserve_kernels.core.selection import ROUNDING_ERROR, Selector
from moeserve_kernels.core.target import Target

# A sublayer is at fault if its median row strays this many times as far as its reference's.
ERROR_RATIO = 2
# Or if it has more stray rows, which lie this many times as far out as that median. Near-ties among experts
# or keys make some in the reference too, so it may have twice as many, and a few more.
STRAY_RATIO = 10
SPARE_STRAY_ROWS, SPARE_STRAY_SHARE = 3, 0.01


class Quality(msgspec.Struct):
    """Of one way to compute the model, against another."""

    perplexity: float
    kl_divergence: float  # nats a token
    top1_agreement: float

    @classmethod
    def of(cls, logprobs: Tensor, truth: Tensor, following: Sequence[int]) -> "Quality":
        loss = -logprobs.gather(1, torch.tensor(following)[:, None]).mean()
        pairs = zip(logprobs.split(256), truth.split(256), strict=True)
        divergence = sum(float((true.exp() * (true - ours)).sum(dtype=torch.float64)) for ours, true in pairs)
        agreement = (logprobs.argmax(dim=1) == truth.argmax(dim=1)).float().mean()
        return cls(float(loss.exp()), abs(divergence) / len(truth), float(agreement))


class LayerError(msgspec.Struct):
    """Of one sublayer, given the float32 model's own input to it, so that no error comes from before."""

    layer: int
    part: str
    phase: str  # "prompt" or "decode"
    error: float  # of the median row, relative to its size
    reference_error: float
    stray_rows: int
    reference_stray_rows: int
    excess: float  # the worse of the two measures, over what is allowed: above 1 is a fault

    @classmethod
    def of(cls, layer: int, part: str, phase: str, ours: Tensor, reference: Tensor) -> "LayerError":
        """From each row's error."""
        error, usual = float(ours.median()), float(reference.median())
        bound = max(usual, ROUNDING_ERROR)
        strays, usual_strays = (int((rows > STRAY_RATIO * bound).sum()) for rows in (ours, reference))
        allowed_strays = 2 * usual_strays + SPARE_STRAY_ROWS + SPARE_STRAY_SHARE * len(ours)
        excess = max(error / (ERROR_RATIO * bound), strays / allowed_strays)
        finite = ours.isfinite().all() and reference.isfinite().all()
        return cls(layer, part, phase, error, usual, strays, usual_strays, excess if finite else math.inf)


class Comparison(msgspec.Struct):
    served: Quality
    references: Quality  # in the served number formats
    float32: Quality
    layers: list[LayerError]


class References(Selector):
    def build(self, operation: Operation[Spec, K], spec: Spec) -> K:
        return operation.reference(spec, self.target)


@torch.no_grad()
def compare(loader: ModelLoader, selector: Selector, text: Sequence[int], progress: Progress) -> Comparison:
    """`selector` gives the served kernels. The text's last token is only predicted."""
    tokens, target = text[:-1], replace(selector.target, widen_weights=False)
    with ExitStack() as held:
        exact_model = held.enter_context(_on_demand(loader, References(target.exact())))
        exact = Run(exact_model, target.exact(), tokens)
        models = [held.enter_context(_on_demand(loader, one)) for one in (selector, References(target))]
        # Each model runs twice: left to itself, and with each sublayer given the float32 model's input.
        runs = [
            (model, Run(model, target, tokens, as_served), Run(model, target, tokens, as_served))
            for model, as_served in zip(models, (True, False), strict=True)
        ]
        errors, depth = [], loader.config.num_hidden_layers
        for index in range(depth):
            progress("Layers", index, depth)
            truths = _advance_exactly(exact_model, exact, index)
            served, reference = (_row_errors(*each, index, truths) for each in runs)
            for part in truths:
                for phase, rows in (("prompt", slice(-DECODES)), ("decode", slice(-DECODES, None))):
                    errors.append(
                        LayerError.of(index, part, phase, served[part][rows], reference[part][rows])
                    )
        progress("Layers", depth, depth)
        truth = exact.logprobs()
        scores = [Quality.of(free.logprobs(), truth, text[1:]) for _, free, _ in runs]
        return Comparison(scores[0], scores[1], Quality.of(truth, truth, text[1:]), errors)


@torch.no_grad()
def float32_logprobs(loader: ModelLoader, target: Target, tokens: Sequence[int]) -> Tensor:
    target = replace(target.exact(), widen_weights=False)
    with _on_demand(loader, References(target)) as model:
        run = Run(model, target, tokens)
        for index in range(loader.config.num_hidden_layers):
            _advance_exactly(model, run, index)
        return run.logprobs()


@contextmanager
def _on_demand(loader: ModelLoader, selector: Selector) -> Iterator[LoadedModel]:
    gc.freeze()  # so that collecting after each layer takes no time
    try:
        with loader.weights(selector.target) as source:
            yield loader.build(source, selector, Meshes(), layers_on_demand=True)
    finally:
        gc.unfreeze()


def _advance_exactly(model: LoadedModel, run: Run, index: int) -> dict[str, tuple[StageState, Tensor]]:
    """Each part's input and result."""
    gc.collect()  # the last layer's weights may be held by a cycle
    return {
        part: (run.snapshot(), run.advance(stage))
        for part, stage in stages(model.model.decoder.layers[index])
    }


def _row_errors(
    model: LoadedModel, free: Run, forced: Run, index: int, truths: dict[str, tuple[StageState, Tensor]]
) -> dict[str, Tensor]:
    gc.collect()
    errors = {}
    for part, stage in stages(model.model.decoder.layers[index]):
        given, truth = truths[part]
        free.advance(stage)
        errors[part] = (forced.advance(stage, given) - truth).norm(dim=1) / truth.norm(dim=1).clamp(min=1e-30)
    return errors
