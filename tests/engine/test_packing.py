"""Packed weights sum in another order, so ranks that hold the same layer must all pack it, or none."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from moeserve.engine.startup import packing
from moeserve.engine.startup.packing import PACKED_SHARE, PackingSelector
from moeserve_kernels.core import selection
from moeserve_kernels.core.synthetic import random_weight
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.gemm import LINEAR, LinearSpec, hopper_bf16

COLUMNS = 192
SPARE = round(81 * COLUMNS * 1.5 / PACKED_SHARE)  # for 81 packed rows


@pytest.mark.parametrize(
    ("last_ranks", "expected"),
    [
        ("is shorter", [True, True]),
        ("is too small to pack", [False, True]),
        ("has too many zeros", [False, True]),
        ("fails its check", [False, True]),
    ],
)
def test_ranks_pack_the_same_layers_though_a_shard_differs(monkeypatch, last_ranks, expected):
    """The first layer is sharded, as the output head is, and both ranks hold all of the second."""
    weights = [[random_weight("bf16", rows, COLUMNS) for rows in (64, 32)] for _ in range(2)]
    rows = {"is shorter": 48, "is too small to pack": 16}.get(last_ranks, 64)
    weights[1][0] = odd = random_weight("bf16", rows, COLUMNS)
    if last_ranks == "has too many zeros":
        odd.values[0, 1:] = 0
    monkeypatch.setattr(hopper_bf16, "SMALLEST_PACKED_BYTES", 32 * COLUMNS * 2)
    monkeypatch.setattr(selection, "mismatch", lambda *_: None)
    wrong = odd if last_ranks == "fails its check" else None
    monkeypatch.setattr(packing, "mismatch", lambda _, __, spec: "wrong" if spec.weight is wrong else None)
    barrier, offers = threading.Barrier(2, timeout=30), [(), ()]

    def packed_on(rank):
        def minimum(*values):
            offers[rank] = values
            barrier.wait()
            least = [min(pair) for pair in zip(*offers, strict=True)]
            barrier.wait()
            return least

        selector = PackingSelector(Target(torch.device("cpu"), capability=90, num_sms=4))
        layers = [selector.build(LINEAR, LinearSpec(weight)) for weight in weights[rank]]
        selector.pack(SPARE, SimpleNamespace(minimum=minimum))
        return [layer.few_tokens.packed is not None for layer in layers]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(packed_on, range(2))) == [expected] * 2
