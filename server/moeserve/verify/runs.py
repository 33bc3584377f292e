"""One text on its way through a model whose layers are built, run and dropped one at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from moeserve.layers.batch import Batch
from moeserve.layers.caches import PagedPool, Pool
from moeserve.layers.decoder import DecoderBlock, DecoderLayer, Residual
from moeserve.loader.model_loader import LoadedModel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import plain
from moeserve_kernels.formats.paging import Chunks, Decodes, padded_context

DECODES = 16  # the text's last tokens go one at a time, through the decode kernels
CHUNK = 512  # sparse attention's references gather some megabytes for each token of a step


@dataclass
class StageState:
    """What passes from one sublayer to the next, for one step's tokens."""

    residual: Residual
    output: Tensor | None = None

    def rows(self, span: range, dtype: torch.dtype) -> "StageState":
        """A copy of some tokens' state."""
        taken, mix = slice(span.start, span.stop), self.residual.mix
        streams = self.residual.streams[taken].to(dtype, copy=True)
        output = None if self.output is None else self.output[taken].to(dtype, copy=True)
        return StageState(Residual(streams, None if mix is None else mix[taken].clone()), output)


Stage = Callable[[StageState, Batch], Tensor]  # advances the state, and returns what it computed


def stages(layer: DecoderLayer) -> Iterator[tuple[str, Stage]]:
    """The parts of a layer, in the order in which `Decoder` runs them."""

    def inject(state: StageState, batch: Batch) -> Tensor:
        assert layer.inject
        if state.output is not None:
            layer.attention.connection.add(state.residual, state.output)
        layer.inject(state.residual.streams, batch)
        state.output = None
        return state.residual.streams.flatten(1)

    def stage(block: DecoderBlock) -> Stage:
        def run(state: StageState, batch: Batch) -> Tensor:
            state.output = block.sublayer(block.connection(state.residual, state.output), batch)
            return state.output

        return run

    if layer.inject:
        yield "n-grams", inject
    yield "attention", stage(layer.attention)
    yield "MLP", stage(layer.mlp)


class Run:
    """A sequence with caches of its own. It goes in chunks; `as_served`, in two and then decodes."""

    def __init__(
        self, loaded: LoadedModel, target: Target, tokens: Sequence[int], as_served: bool = False
    ) -> None:
        self._model, self._dtype = loaded.model, target.dtype
        pages, prompt = -(-len(tokens) // loaded.page_size), len(tokens) - DECODES
        caches = _Caches(loaded.pools, pages, target.device)
        cuts = (
            (prompt * 3 // 5, *range(prompt, len(tokens)))
            if as_served
            else range(CHUNK, len(tokens) - 1, CHUNK)
        )
        self._spans = [range(*span) for span in pairwise((0, *cuts, len(tokens)))]
        self._batches = [
            _batch(tokens, span, loaded.page_size, caches, target.device) for span in self._spans
        ]
        self._states = [StageState(self._embedded(batch)) for batch in self._batches]

    def snapshot(self) -> StageState:
        """A copy of every token's state."""

        def joined(parts: list[Tensor | None]) -> Tensor | None:
            return None if parts[0] is None else torch.cat([part for part in parts if part is not None])

        streams = torch.cat([state.residual.streams for state in self._states])
        mix = joined([state.residual.mix for state in self._states])
        return StageState(Residual(streams, mix), joined([state.output for state in self._states]))

    def advance(self, stage: Stage, given: StageState | None = None) -> Tensor:
        """The stage's float32 result for every token. A `given` snapshot replaces the run's own state."""
        if given is not None:
            self._states = [given.rows(span, self._dtype) for span in self._spans]
        steps = zip(self._states, self._batches, strict=True)
        return torch.cat([stage(state, batch).to(torch.float32, copy=True) for state, batch in steps])

    def logprobs(self) -> Tensor:
        """[tokens, vocabulary], on the host."""
        final = self._model.decoder.final
        hidden = [plain(final(state.residual, state.output)) for state in self._states]
        return torch.cat([self._model.logits(rows).log_softmax(dim=-1).cpu() for rows in hidden])

    def _embedded(self, batch: Batch) -> Residual:
        rows, streams = self._model.embed(batch.token_ids), self._model.decoder.streams
        return Residual(rows[:, None].repeat(1, streams, 1) if streams else rows)


class _Caches(dict[str, Tensor]):
    """A layer declares its pools when it is built, so each is allocated when first asked for."""

    def __init__(self, pools: list[Pool], pages: int, device: torch.device) -> None:
        self._pools, self._pages, self._device = pools, pages, device

    def __missing__(self, name: str) -> Tensor:
        pool = next(pool for pool in self._pools if pool.name == name)
        entries = 1 + (self._pages if isinstance(pool, PagedPool) else 1)  # the first belongs to no sequence
        self[name] = torch.zeros(entries, *pool.shape, dtype=pool.dtype, device=self._device)
        return self[name]


def _batch(
    tokens: Sequence[int], span: range, page_size: int, caches: _Caches, device: torch.device
) -> Batch:
    def ints(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    pages, count, length = -(-len(tokens) // page_size), len(span), span.stop
    chunk = Chunks(ints([1]), ints([length]), ints([0, count]), range(count), length, padded_context(length))
    return Batch(
        positions=ints(span),
        rope_positions=ints(span),
        cache_rows=ints(span) + page_size,
        page_table=ints([[0] * pages, list(range(1, pages + 1))]),
        decodes=Decodes(ints([1]), ints([length])) if count == 1 else None,
        chunks=None if count == 1 else chunk,
        token_ids=ints(tokens[span.start : span.stop]),
        token_slots=ints([1] * count),
        history=ints([[0] * len(tokens), list(tokens)]),
        caches=caches,
        max_rank_tokens=count,
        fixed_shapes=False,
    )
