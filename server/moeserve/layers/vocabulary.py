"""The two layers that span the vocabulary: the embedding and the output head."""

from torch import Tensor
from torch.nn.functional import embedding

from moeserve.layers.builder import Builder
from moeserve.layers.linear import linear
from moeserve_kernels.weights import DenseWeight


class Embedding:
    def __init__(self, build: Builder, vocab_size: int, channels: int) -> None:
        self.table = build.tensor("weight", vocab_size, channels, dtype=build.target.dtype)

    def __call__(self, token_ids: Tensor) -> Tensor:
        return embedding(token_ids, self.table)


class OutputHead:
    def __init__(self, build: Builder, name: str, embed: Embedding, tied: bool) -> None:
        if tied:
            build.source.skip(build.name(f"{name}.weight"))
        weight = DenseWeight(embed.table) if tied else build.weight(name, *embed.table.shape)
        self._project = linear(build, weight, float32_output=True)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._project(hidden)
