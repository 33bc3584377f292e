"""A low-rank logit bias that depends on the token before, in plain torch."""

from dataclasses import dataclass

from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.quantize import quantize_fp8


@dataclass(frozen=True)
class MarkovBiasSpec:
    """The bias of token t after token p is embed[p] . head[t]."""

    embed: Tensor  # [vocab_size, rank], as is the head
    head: Tensor
    rough: bool  # where activations are quantised, both may be in FP8, with a scale for each row

    def tables(self, target: Target) -> list[tuple[Tensor, Tensor | None]]:
        """The values and scales of both."""
        if not (self.rough and target.quantize_activations):
            return [(table.to(target.dtype), None) for table in (self.embed, self.head)]
        rounded = (quantize_fp8(table, (1, table.shape[1])) for table in (self.embed, self.head))
        return [(table.values, table.scales) for table in rounded]


class MarkovBias(Kernel[MarkovBiasSpec]):
    capturable = True

    def __init__(self, spec: MarkovBiasSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._embed, self._head = (
            values.float() if scales is None else values.float() * scales
            for values, scales in spec.tables(target)
        )

    def __call__(self, logits: Tensor, previous: Tensor) -> Tensor:
        """Float32 `logits` plus the bias that follows each row's int32 token."""
        return logits.addmm(self._embed.index_select(0, previous), self._head.T)
