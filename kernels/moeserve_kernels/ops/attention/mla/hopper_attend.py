"""Chooses among Hopper's kernels for listed rows."""

from collections.abc import Sequence

from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.latent_cache import CacheFormat
from moeserve_kernels.ops.attention.mla.gluon_attend import GLUON_ATTENDER
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.mqa_decode import MOST_SPLITS, MqaDecode, MqaWgmma, wgmma_refusal


class HopperAttender:
    """Called as an `Attender`. Gluon is the quickest for many BF16 rows, and in deterministic mode."""

    def __init__(self, formats: Sequence[CacheFormat], heads: int, target: Target) -> None:
        self.format, self.decode = formats[0], MqaDecode(formats, heads, target)
        fits = self.decode.quantized and not target.deterministic and not wgmma_refusal(formats, target)
        self.wgmma = MqaWgmma(formats, heads, target) if fits else None

    def choose(self, tokens: int) -> MqaDecode | None:
        """Tokens that leave no room for the largest clusters repay wgmma's longer start."""
        return self.decode if self.decode.splits(tokens) == MOST_SPLITS else self.wgmma

    def __call__(
        self, queries: Tensor, keys: Keys, scale: float, output: Tensor, totals: Tensor, target: Target,
        sinks: Tensor | None = None, first_token: int = 0,
    ) -> None:  # fmt: skip
        tokens = len(queries)
        if keys.cache.format == self.format and keys.width == 1 and (kernel := self.choose(tokens)):
            own = keys.of_tokens(slice(first_token, first_token + tokens))
            kernel(queries, own, scale, [output], lses=totals, sinks=sinks)
        else:
            GLUON_ATTENDER(queries, keys, scale, output, totals, target, sinks, first_token)
