"""The gated delta net's kernels against its reference, which the models' tests hold to transformers."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.activations import Fp8Format, as_seen
from moeserve_kernels.ops.gated_delta_net import DELTA_NET, DeltaNet
from moeserve_kernels.ops.gated_delta_net.cuda_delta import CudaDeltaNet, HopperDeltaNet
from moeserve_kernels.ops.gated_delta_net.triton_chunked import ChunkedDeltaNet
from moeserve_kernels.ops.gated_delta_net.triton_recurrent import RecurrentDeltaNet
from tests.support.matching import assert_matches
from tests.support.qwen import delta_spec

gpu, slow = pytest.mark.gpu, pytest.mark.slow
FP8 = {"output_format": Fp8Format()}
REAL = {"Qwen3.5": ((16, 32, 128), FP8), "Flash-Next": ((16, 48, 128), {"drafts": 3, "gate": "sigmoid"})}


def inputs(net, tokens, seed=0):
    spec = net.spec
    widths = spec.taps.shape[1] + spec.heads * spec.value_dim, 2 * spec.heads
    return [probe_rows(net.target, tokens, width, seed=seed) for width in widths]


def use(kernel, request):
    if issubclass(kernel, CudaDeltaNet):
        request.getfixturevalue("hopper" if kernel is HopperDeltaNet else "cuda_kernels")


def new_pool(net, slots):
    pool = torch.zeros(slots + 1, net.slot_size, device=net.target.device)
    pool[0] = torch.nan
    return pool


@pytest.mark.parametrize(
    ("kernel", "heads", "options"),
    [
        pytest.param(ChunkedDeltaNet, (1, 2, 32), {"drafts": 2, "output_format": Fp8Format(32)}, id="drafts"),
        pytest.param(ChunkedDeltaNet, (2, 2, 64), {"gate": "sigmoid"}, marks=slow, id="plain"),
        pytest.param(HopperDeltaNet, (2, 6, 128), FP8 | {"gate": "sigmoid"}, marks=slow, id="hopper"),
        pytest.param(CudaDeltaNet, (1, 2, 128), {"drafts": 6}, marks=slow, id="cuda, many drafts"),
        pytest.param(CudaDeltaNet, (16, 32, 128), {"drafts": 9}, marks=gpu, id="real, many drafts"),
        *(
            pytest.param(kernel, *model, marks=gpu, id=f"{name}, {kernel.name}")
            for name, model in REAL.items()
            for kernel in (ChunkedDeltaNet, CudaDeltaNet, HopperDeltaNet)
        ),
    ],
)
def test_it_passes_the_self_check(target, request, kernel, heads, options):
    use(kernel, request)
    spec = delta_spec(target, *heads, **options)
    assert mismatch(DELTA_NET, kernel(spec, target), spec) is None


@pytest.mark.parametrize(
    "alike", [pytest.param(0, marks=slow), 0.9], ids=["distinct keys", "keys that hardly differ"]
)
@pytest.mark.parametrize(
    ("kernel", "heads", "lengths"),
    [
        pytest.param(ChunkedDeltaNet, (1, 1, 32), (64, 1, 0, 70), id="small"),
        pytest.param(HopperDeltaNet, (2, 4, 128), (64, 1, 0, 270), marks=slow, id="small, hopper"),
        pytest.param(ChunkedDeltaNet, (16, 32, 128), (64, 1, 0, 1500, 63, 129), marks=gpu, id="real"),
        pytest.param(HopperDeltaNet, (16, 32, 128), (64, 1, 0, 1500, 63, 129), marks=gpu, id="real, hopper"),
        pytest.param(CudaDeltaNet, (16, 32, 128), (64, 1, 0, 1500, 63, 129), marks=gpu, id="real, cuda"),
        pytest.param(HopperDeltaNet, (16, 32, 128), (1, 3, 70, 2) * 18, marks=gpu, id="many, hopper"),
        pytest.param(HopperDeltaNet, (16, 48, 128), (3000,), marks=gpu, id="heads split over SMs"),
    ],
)
def test_chunks_of_any_length_match_and_padding_gives_zeros(target, request, kernel, heads, lengths, alike):
    use(kernel, request)
    pages = ScatteredPages([max(lengths)] * len(lengths), 16, target.device)
    chunks = [(slot * (length > 0), 0, length) for slot, length in enumerate(lengths, start=1)]
    batch = pages.batch([(0, 0)], [*chunks, (0, 0, 5)])

    def run(net):
        qkvz, ba = inputs(net, len(batch.positions))
        qkvz = qkvz.float().lerp(qkvz[0].float(), alike).bfloat16().to(qkvz.dtype)
        output = net(qkvz, ba, new_pool(net, len(lengths)), batch)
        outputs.append(output)
        return output

    outputs = []
    assert_matches(kernel, DeltaNet, delta_spec(target, *heads), target, run)
    assert not outputs[-1][0].any() and not outputs[-1][-5:].any()


def scheduled(net, cuts, accepted, length):
    """One sequence's outputs: chunks up to each cut, then decodes that have these many right drafts."""
    pages, pool = ScatteredPages([length + 8], 16, net.target.device), new_pool(net, 1)
    right, wrong, outputs = inputs(net, length + 8), inputs(net, 8, seed=1), []
    for start, end in pairwise((0, *cuts)):
        outputs.append(net(*(x[start:end] for x in right), pool, pages.batch(chunks=[(1, start, end)])))
    position = cuts[-1]
    for width, count in accepted:
        end = position + 1 + count
        rows = (
            torch.cat((x[position:end], y[: width - 1 - count])) for x, y in zip(right, wrong, strict=True)
        )
        outputs.append(net(*rows, pool, pages.batch([(1, position + width)], width=width))[: 1 + count])
        position = end
    assert position == length
    return as_seen(torch.cat(outputs))


@pytest.mark.parametrize(
    "heads",
    [pytest.param((1, 1, 32), marks=slow), pytest.param((16, 32, 128), marks=gpu)],
    ids=["small", "real"],
)
def test_a_token_gives_the_same_bits_in_any_chunk_and_after_any_rejected_drafts(target, heads):
    target, spec = replace(target, deterministic=True), delta_spec(target, *heads, drafts=3)
    assert ChunkedDeltaNet.refusal(spec, target)
    net, decodes = RecurrentDeltaNet(spec, target), [(4, 3), (4, 0), (4, 2), (1, 0), (2, 1), (3, 1), (1, 0)]
    assert torch.equal(scheduled(net, (1, 3, 12), decodes, 26), scheduled(net, (26,), [], 26))
    assert_matches(RecurrentDeltaNet, DeltaNet, spec, target, lambda net: scheduled(net, (2,), decodes, 16))


@pytest.mark.parametrize(
    ("heads", "slot"),
    [((1, 2, 128), 1), pytest.param((16, 32, 128), 4000, marks=gpu)],
    ids=["small", "past 2^31"],
)
def test_logged_updates_reach_later_decodes_and_chunks(target, cuda_kernels, heads, slot):
    """The log fills and is stored twice, drafts are rejected, and a chunk finds updates still pending."""
    runs = [(0, 2), (2, 70), (70, 73), (71, 74), (74, 75), (75, 78), (78, 81), (80, 83), (83, 86), (86, 89)]
    runs += [(start, start + 3) for start in range(89, 107, 3)] + [(107, 108), (108, 120), (120, 121)]

    def run(net):
        pages, outputs = ScatteredPages([121] * slot, 128, target.device), []
        pool = torch.full((slot + 1, net.slot_size), torch.nan, device=target.device)
        pool[slot] = 0
        for start, end in runs:
            decoding = start > 0 and end - start <= 3
            batch = (
                pages.batch([(slot, end)], width=end - start)
                if decoding
                else pages.batch([], [(slot, start, end)])
            )
            outputs.append(net(*inputs(net, end - start, seed=end), pool, batch))
        return torch.cat(outputs)

    assert_matches(CudaDeltaNet, DeltaNet, delta_spec(target, *heads, drafts=2), target, run)


@pytest.mark.parametrize(
    ("kernel", "heads", "snapshot"),
    [
        pytest.param(DeltaNet, (1, 1, 32), 1, id="reference"),
        pytest.param(ChunkedDeltaNet, (1, 1, 32), 1, marks=slow, id="triton"),
        pytest.param(HopperDeltaNet, (1, 2, 128), 1, marks=slow, id="hopper"),
        *(
            pytest.param(kernel, (16, 32, 128), 1100, marks=gpu, id=f"past 2^31, {kernel.name}")
            for kernel in DELTA_NET.kernels
        ),
    ],
)
def test_a_snapshot_inside_a_chunk_continues_with_the_same_bits(target, request, kernel, heads, snapshot):
    use(kernel, request)
    net, start, end = kernel(delta_spec(target, *heads, drafts=1), target), 5, 90
    pages, rows = ScatteredPages([end + 2] * snapshot, 128, target.device), inputs(net, end + 2)

    def run(pool, slot, first, last, snapshots=None, cuts=()):
        batch = pages.batch([], [(slot, first, last)], cuts=cuts)
        return net(*(x[first:last] for x in rows), pool, batch, snapshots)

    for cut in 6, 80, end:
        pool = new_pool(net, 1)
        snapshots = torch.full((snapshot + 1, net.slot_size), torch.nan, device=target.device)
        run(pool, 1, 0, start)
        snapshots[snapshot] = pool[1]
        whole = run(pool, 1, start, end, snapshots, [(snapshot, cut - start)])
        resumed = [run(snapshots, snapshot, cut, end)] if cut < end else []
        resumed.append(run(snapshots, snapshot, end, end + 2))
        assert torch.equal(torch.cat(resumed), torch.cat((whole[cut - start :], run(pool, 1, end, end + 2))))
