"""The decoder stack's taps, over sublayers that are simple enough to follow without it."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from moeserve.layers.batch import Tail
from moeserve.layers.decoder import Decoder, DecoderBlock, DecoderLayer, SlidingLayers

LAYERS = 4


class Add:
    def __call__(self, residual, output):
        if output is not None:
            self.add(residual, output)
        return residual.streams.tanh()

    def add(self, residual, output):
        residual.streams.add_(output)


@dataclass
class EqualRanks:
    size: int

    def all_reduce(self, part, site):
        return part * self.size


@pytest.mark.parametrize("sliding_from", [None, 2])
@pytest.mark.parametrize("injected", [(), (0, 2, 3)])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_tap_is_the_residual_after_its_layer_and_before_the_next_injects(ranks, injected, sliding_from):
    embedded, kept = torch.linspace(-1, 1, 15).view(5, 3), torch.tensor([0, 3, 4])
    residual, expected = embedded, []
    for index in range(LAYERS):
        residual = residual + (index in injected)
        for _ in range(2):
            residual = residual + residual.tanh().cos()
        expected.append(residual[kept] if sliding_from else residual)

    def inject(streams, batch):
        streams.add_(1)

    attention, mlp = (DecoderBlock(Add(), lambda x, batch: x.cos() / ranks) for _ in range(2))
    layers = [DecoderLayer(attention, mlp, inject if index in injected else None) for index in range(LAYERS)]
    decoder = Decoder(layers, Add(), EqualRanks(ranks), None, sliding_from and SlidingLayers(sliding_from, 1))
    tail = sliding_from and Tail(SimpleNamespace(carried={}), kept)
    batch = SimpleNamespace(halves=None, tail=tail, carried={})
    for taps in range(LAYERS), [1], [0, 3], []:
        found = decoder(embedded.clone(), batch, taps).taps
        torch.testing.assert_close(found, [expected[index] for index in taps])
