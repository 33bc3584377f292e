"""The gated delta net in plain torch, one token at a time."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Format, in_format
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs, snapshot_rows
from moeserve_kernels.ops.residual.causal_conv import convolve, ring_size
from moeserve_kernels.ops.residual.norm.reference import rms_norm

LENGTH_EPS = 1e-6
# After a note's key and correction come its decay and its position, then padding that keeps notes aligned.
NOTE_TAIL = 16


class State(NamedTuple):
    """A pool of slots, in its parts. All zeros is a sequence that has not begun."""

    matrices: Tensor  # [slots, heads, key_dim, value_dim]
    rings: Tensor  # [slots, rows, channels]: the convolution's latest inputs
    notes: Tensor  # [slots, heads, drafts, note]: what each draft would do to the matrix


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    key_dim: int
    taps: Tensor  # [taps, channels] float32, oldest first, over the queries, keys and values
    rates: Tensor  # [heads] float32: a matrix decays by exp(-rate * softplus(a + bias))
    biases: Tensor  # [heads] float32
    norm: Tensor  # [value_dim] float32
    eps: float = 1e-6
    gate: Literal["silu", "sigmoid"] = "silu"
    drafts: int = 0  # the most that a decode carries
    output_format: Fp8Format | None = None

    @property
    def heads(self) -> int:
        return len(self.rates)

    @property
    def value_dim(self) -> int:
        return len(self.norm)

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        """Of one slot's part of each field of `State`."""
        return (
            torch.Size((self.heads, self.key_dim, self.value_dim)),
            torch.Size((ring_size(len(self.taps), self.drafts), self.taps.shape[1])),
            torch.Size((self.heads, self.drafts, self.key_dim + self.value_dim + NOTE_TAIL)),
        )

    @property
    def slot_size(self) -> int:
        return sum(shape.numel() for shape in self.shapes)

    def state(self, pool: Tensor) -> State:
        parts = pool.split([shape.numel() for shape in self.shapes], dim=1)
        return State(*(part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)))


class DeltaNet(Kernel[DeltaNetSpec]):
    def __init__(self, spec: DeltaNetSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.output_format = spec.output_format if target.quantize_activations else None
        self.slot_size = spec.slot_size  # in float32 words; a kernel may lay a slot out in its own way

    def __call__(
        self, qkvz: Tensor, ba: Tensor, pool: Tensor, batch: PagedBatch, snapshots: Tensor | None = None
    ) -> Activations:
        """Convolve, update each head's matrix and read it, then normalise and gate. Padding gives zeros.

        `qkvz` is [tokens, queries + keys + values + gates], `ba` [tokens, 2 * heads], and `pool` float32
        [slots, slot_size]. A matrix cannot be rolled back, so a decode stores it as its first token left it,
        with a note of each draft's update. The next decode applies the notes that lie before it.

        `snapshots` is laid out as `pool`. One that a chunk is cut for holds the slot as it was before the
        step, and is brought up to the cut.
        """
        spec, state, channels = self.spec, self.spec.state(pool), self.spec.taps.shape[1]
        mixed = silu(convolve(qkvz[:, :channels], spec.taps, state.rings, Runs.of(batch)))
        inputs = self._inputs(mixed, ba.float())
        output = mixed.new_zeros(len(qkvz), spec.heads, spec.value_dim)
        decoded = batch.decodes.num_tokens if batch.decodes else 0
        cuts = {}  # by the last token before each
        if batch.chunks and batch.chunks.cuts is not None:
            assert snapshots is not None
            saved, size = spec.state(snapshots), spec.shapes[1][0]
            rows = snapshot_rows(batch, size)
            saved.rings[rows[rows >= 0] // size, rows[rows >= 0] % size] = qkvz[rows >= 0, :channels].float()
            by_chunk = zip(batch.chunks.starts.tolist(), batch.chunks.cuts.tolist(), strict=False)
            cuts = {start + cut - 1: saved.matrices[index] for start, (index, cut) in by_chunk if cut}
        for span in (span for span in batch.spans() if span.slot):
            count = span.tokens.stop - span.tokens.start
            matrix, notes = state.matrices[span.slot], state.notes[span.slot]
            self._accept(matrix, notes, span.length - count)
            certain = 1 if span.tokens.start < decoded else count
            for step, token in enumerate(range(span.tokens.start, span.tokens.stop)):
                q, k, v, decay, strength = (x[token] for x in inputs)
                if step == certain:
                    matrix = matrix.clone()
                correction = strength * (v - _read(matrix.mul_(decay[..., None]), k))
                output[token] = _read(matrix.addcmul_(k[..., None], correction[:, None]), q)
                if token in cuts:
                    cuts[token].copy_(matrix)
                if step >= certain:
                    note = (k, correction, decay, torch.full_like(decay, span.length - count + step))
                    notes[:, step - certain, : 2 - NOTE_TAIL] = torch.cat(note, dim=1)
        z = qkvz[:, channels:].float()
        gates = silu(z) if spec.gate == "silu" else z.sigmoid()
        gated = rms_norm(output, spec.norm, spec.eps).flatten(1) * gates
        return in_format(gated.to(qkvz.dtype), self.output_format)

    def _inputs(self, mixed: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys, values, decays and strengths, each [tokens, heads, its width]."""
        spec = self.spec
        width = 2 * spec.key_heads * spec.key_dim
        qk = mixed[:, :width].unflatten(1, (-1, spec.key_dim))
        qk = qk * torch.rsqrt(qk.square().sum(dim=2, keepdim=True) + LENGTH_EPS)
        q, k = qk.repeat_interleave(spec.heads // spec.key_heads, dim=1).chunk(2, dim=1)
        b, a = ba.chunk(2, dim=1)
        decays = torch.exp(-spec.rates * softplus(a + spec.biases))
        v = mixed[:, width:].unflatten(1, (spec.heads, -1))
        return q * spec.key_dim**-0.5, k, v, decays[..., None], b.sigmoid()[..., None]

    def _accept(self, matrix: Tensor, notes: Tensor, position: int) -> None:
        sizes = self.spec.key_dim, self.spec.value_dim, 1, 1, NOTE_TAIL - 2
        for note in notes.unbind(dim=1):
            k, correction, decay, noted_at, _ = note.split(sizes, dim=1)
            if 0 < noted_at[0] < position:
                matrix.mul_(decay[..., None]).addcmul_(k[..., None], correction[:, None])
            noted_at.zero_()


def _read(matrices: Tensor, keys: Tensor) -> Tensor:
    return (keys[:, None] @ matrices)[:, 0]
