"""DSpark, the draft head of DeepSeek V4.1 and of V4's later releases. One pass drafts a whole block.

Known tokens never pass through its layers: their keys are projected from the model's residual. The block is
the newest token and then placeholders, and each of them sees the last window of keys and the whole block.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from moeserve.errors import StartupError
from moeserve.layers.attention.compressed_sparse import CompressedSparseAttention
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.decoder import Decoder, Residual
from moeserve.layers.linear import linear
from moeserve.layers.norm import rms_norm
from moeserve.layers.residual.mhc import MhcConnection
from moeserve.models.base import BlockDraftHead
from moeserve_kernels.formats.activations import Activations, plain
from moeserve_kernels.ops.attention.mla import RowLists
from moeserve_kernels.ops.attention.rotary import CACHE_WRITER
from moeserve_kernels.ops.attention.window.reference import WindowCaches, WindowPlan, WindowPlanner
from moeserve_kernels.ops.step.markov_bias import MARKOV_BIAS, MarkovBiasSpec

if TYPE_CHECKING:
    from moeserve.models.deepseek_v4 import DeepseekV4


class DsparkAttention(CompressedSparseAttention):
    """Not causal within the block: each token sees the model's window and the whole block."""

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        plan, caches = batch.plan(_whole_block, self.planner), WindowCaches(batch.caches[self.rings], None)
        latent = self.prologue(self.in_proj(x), caches, plan, batch.rope_positions)
        return self.wo_b(self.wo_a(self.attend(self.wq_b(latent), caches, plan, None, batch)))


def _whole_block(batch: Batch, planner: WindowPlanner) -> WindowPlan:
    assert batch.decodes is not None
    plan, width = planner(batch), batch.decodes.width
    rows, counts = plan.lists
    assert counts is not None

    def of_the_last(by_token: Tensor) -> Tensor:
        blocks = by_token.unflatten(0, (-1, width))
        return blocks[:, -1:].expand_as(blocks).contiguous().flatten(0, 1)

    return plan._replace(lists=RowLists(of_the_last(rows), of_the_last(counts)))


@dataclass(frozen=True)
class _Merge:
    """The last connection without its norm, since the confidence head reads what comes before that."""

    final: MhcConnection
    lagging: bool

    def __call__(self, residual: Residual, output: Tensor | None) -> Activations:
        assert output is not None
        if self.lagging:
            self.add(residual, output)
        else:
            self.final(residual, output)  # for the mix that it makes
            residual.join()
        assert residual.mix is not None
        return torch.bmm(residual.mix[:, :1].to(output.dtype), residual.streams)[:, 0]

    def add(self, residual: Residual, output: Tensor) -> None:
        self.final.add(residual, output)


class DsparkHead(BlockDraftHead):
    """Stored as `mtp.0` and on."""

    def __init__(self, model: "DeepseekV4", build: Builder) -> None:
        config, dtype = model.config, build.target.dtype
        hidden_size, eps, rank = config.hidden_size, config.rms_norm_eps, config.dspark_markov_rank
        self.embed, self.placeholder = model.embed, config.dspark_noise_token_id
        self.taps = [layer - model.taps_are_inputs for layer in config.dspark_target_layer_ids]
        layers = range(config.num_hidden_layers - model.taps_are_inputs)
        if sorted(set(self.taps) & set(layers)) != self.taps:
            raise StartupError("The config's dspark_target_layer_ids must be the model's layers, in order.")
        if not 0 <= self.placeholder < config.vocab_size:
            raise StartupError("The config's dspark_noise_token_id is not in its vocabulary.")

        # The window holds the block, so its ring needs no other room for drafts.
        stages = [replace(build, max_drafts=0) / "mtp" / index for index in range(config.dspark_layers)]
        heads = replace(model.heads, window=config.sliding_window + build.max_drafts)
        row = model.row(config.head_dim, model.window_format, stretched=False)
        self.attentions = [DsparkAttention(at / "attn", hidden_size, heads, row, eps, None) for at in stages]
        stack = [
            model.around(at, attention, config.for_dspark)
            for at, attention in zip(stages, self.attentions, strict=True)
        ]
        first, last = stages[0], stages[-1]
        merge = _Merge(MhcConnection(model.mhc.final(last).mhc), model.lagging_mixes)
        self.decoder = Decoder(stack, merge, build.meshes.tensor, config.hc_mult)
        self.norm, self.output = rms_norm(last / "norm", hidden_size, eps), model.head.for_drafts(build)

        self.main_proj = linear(first, first.weight("main_proj", hidden_size, len(self.taps) * hidden_size))
        self.wkv = linear(first, *(at.weight("attn.wkv", row.dim, hidden_size) for at in stages))
        self.main_norm = rms_norm(first / "main_norm", hidden_size, eps, self.wkv.input_format)
        self.writers = [build.kernel(CACHE_WRITER, each.prologue.spec.writer) for each in self.attentions]

        markov_embed, markov_head = (
            last.tensor(f"markov_head.{name}.weight", config.vocab_size, rank, dtype=dtype)
            for name in ("embed", "head")
        )
        rough = build.target.device.type != "cpu"  # as the output head is
        self.markov = build.kernel(MARKOV_BIAS, MarkovBiasSpec(markov_embed, markov_head, rough))

        self.confidence_weights: tuple[Tensor, Tensor] | None = None  # for the hidden state, and by token
        if build.source.has(last.name("confidence_head.proj.weight")):
            (weight,) = last.tensor("confidence_head.proj.weight", 1, hidden_size + rank)
            self.confidence_weights = weight[:hidden_size], markov_embed.float() @ weight[hidden_size:]

    def fill(self, taps: Sequence[Tensor], batch: Batch) -> None:
        rows = self.wkv(self.main_norm(self.main_proj(torch.cat(tuple(taps), dim=1))))
        planner = self.attentions[0].planner
        places, saved = batch.plan(planner).ring_rows, batch.snapshot_rows(planner.spec.ring)
        by_layer = rows.tensor_split(len(self.writers), dim=1)
        for write, attention, own in zip(self.writers, self.attentions, by_layer, strict=True):
            write(own, batch.caches[attention.rings], places, batch.rope_positions)
            if saved is not None:
                write(own, batch.snapshots[attention.rings], saved, batch.rope_positions)

    def __call__(self, batch: Batch) -> Tensor:
        return self.decoder(self.embed(batch.token_ids), batch).hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(plain(self.norm(hidden)))

    def bias(self, logits: Tensor, previous: Tensor) -> Tensor:
        return self.markov(logits, previous)

    def confidence(self, hidden: Tensor, previous: Tensor) -> Tensor | None:
        if self.confidence_weights is None:
            return None
        weight, by_token = self.confidence_weights
        return by_token.index_select(0, previous).addmv_(hidden.float(), weight)
