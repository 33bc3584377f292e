"""The peer-memory kernels: their results, their faults, and on a GPU their races."""

import multiprocessing
import re
from dataclasses import replace

import pytest
import torch

from moeserve.parallel.link_checks import random_tokens, stand_in_experts, stand_in_replies
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.formats.activations import Fp8Format, as_seen, in_format, plain
from moeserve_kernels.ops.moe.dispatch import Permute, PermuteSpec
from moeserve_kernels.ops.peer import all_reduce, all_to_all
from moeserve_kernels.ops.peer.all_reduce import PeerAllReduce
from moeserve_kernels.ops.peer.all_to_all import PeerAllToAll, TokenLayout
from moeserve_kernels.ops.peer.window import window_bytes
from moeserve_kernels.ops.residual.norm import Norm, NormSpec
from moeserve_kernels.runtime.cuda import compiler
from moeserve_kernels.runtime.cuda.compiler import checked
from tests.support import concurrent_ranks
from tests.support.peers import in_fresh_process, joined, windows

RANKS, ROWS = 3, 6
SPEC = PermuteSpec(RANKS, 4, 2, 1152, Fp8Format())


def token_ranks(target, spec=SPEC, patience=20, rows=ROWS):
    layout = TokenLayout(spec.ranks, rows, spec.top_k, spec.channels, spec.format)
    ranks = windows(spec.ranks, layout.window_bytes, target.device, patience)
    for window in ranks:
        window.memory[window_bytes(*layout.arrays[:-4]) :] = 0xFF
    return [PeerAllToAll(window, target, layout) for window in ranks]


def exchange(ranks, batches, capacity, after_send=lambda: None, after_reply=lambda: None):
    """All ranks take each half in turn, so none has to wait."""
    sent = [r.send(*batch, 4, capacity, "layer 7") for r, batch in zip(ranks, batches, strict=False)]
    after_send()
    for rank, trip in zip(ranks, sent, strict=False):
        rows, local = rank.receive(trip)
        rank.reply(trip, stand_in_experts(rows, local.experts), local)
    after_reply()
    return [
        r.combine(trip, torch.empty_like(plain(x)), plain(x))
        for r, trip, (x, _) in zip(ranks, sent, batches, strict=False)
    ]


def faults(ranks):
    return {int(rank.window.fault) and rank.window.explain(int(rank.window.fault)) for rank in ranks}


def assert_as_by_hand(outputs, batches, permute):
    for (x, routing), output in zip(batches, outputs, strict=True):
        packets, slots, _ = permute.pack(x, routing, len(output))
        assert torch.equal(
            output, permute.combine(stand_in_replies(*permute.unpack(packets)), slots, plain(x))
        )


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("format", [Fp8Format(), pytest.param(None, marks=pytest.mark.slow)], ids=str)
def test_dispatch_and_combine_match_packets_sent_by_hand(format, target, monkeypatch):
    monkeypatch.setattr(all_to_all, "WARPS_ON_AN_SM", 8)  # so that a warp replies for several slots
    spec = replace(SPEC, format=format)
    ranks, permute = token_ranks(replace(target, num_sms=1), spec), Permute(spec, target)
    for step, counts in enumerate([(6, 0, 3), (0, 1, 0), (2, 2, 2), (0, 5, 6)]):
        batches = [random_tokens(spec, n, RANKS * step + rank, target) for rank, n in enumerate(counts)]
        batches[1][1].experts[1:2] = -1  # padding
        assert_as_by_hand(exchange(ranks, batches, max(counts)), batches, permute)
    assert faults(ranks) == {0}


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_a_full_window_of_deepseeks_tokens(target):
    """The experts' results pass 2^31 bytes. Rank 1 sends all its tokens to all ranks, and rank 2 to one."""
    spec = PermuteSpec(8, 4, 8, 7168, Fp8Format())
    ranks, counts = token_ranks(target, spec, rows=4096), (4096, 4096, 4095, 0, 1, 3000, 32, 4096)
    batches = [random_tokens(spec, n, rank, target) for rank, n in enumerate(counts)]
    batches[1][1].experts[:] = torch.arange(0, 32, 4)
    batches[2][1].experts[:] = torch.tensor([28, 29, 30, 31, -1, -1, -1, -1])
    assert_as_by_hand(exchange(ranks, batches, 4096), batches, Permute(spec, target))
    assert faults(ranks) == {0}


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("half", ["after_send", "after_reply"])
def test_every_rank_hears_of_one_flipped_bit(half, target):
    ranks, batches = token_ranks(target), [random_tokens(SPEC, n, n, target) for n in (1, 0, 0)]
    batches[0][1].experts[:] = torch.tensor([8, 9])
    receiver, sender = (2, 0) if half == "after_send" else (0, 2)

    def flip():
        memory = ranks[receiver].window.memory
        memory[(memory != 0xFF).nonzero().max()] ^= 4

    exchange(ranks, batches, 1, **{half: flip})
    assert faults(ranks) == {
        f"rank {receiver} got a packet with a wrong checksum from rank {sender} in layer 7"
    }


@pytest.mark.usefixtures("hopper")
def test_ranks_that_disagree_on_the_step_fail(target):
    ranks, batch = token_ranks(target), random_tokens(SPEC, 1, 0, target)
    sent = [rank.send(*batch, 4, 1, site) for rank, site in zip(ranks, "aab", strict=True)]
    ranks[0].receive(sent[0])
    assert faults(ranks[:1]) == {"rank 0 got a packet with a wrong checksum from rank 2 in a"}


@pytest.mark.usefixtures("hopper")
def test_a_missing_rank_is_named_and_later_waits_end_at_once(target):
    ranks, batches = token_ranks(target, patience=0.05), [random_tokens(SPEC, 2, 0, target)] * 2
    exchange(ranks, batches, 2)
    assert faults(ranks[:2]) == {"rank 0 waited 0.05 s for rank 2 in layer 7"}
    for rank in ranks:
        rank.window.set_patience(30)
    exchange(ranks, batches, 2)
    assert faults(ranks[:2]) == {"rank 0 waited 30 s for rank 2 in layer 7"}


def sum_on_one_rank(peers, norm, cases):
    torch.set_num_threads(1)  # a fork has none of its parent's
    rank = peers.window.rank
    for two_shots, parts in cases:
        all_reduce.TWO_SHOT_SAVING_BYTES = 0 if two_shots else 2**40
        total, residual = parts[:RANKS].float().cumsum(dim=0)[-1].bfloat16(), parts[RANKS].clone()
        assert torch.equal(peers.all_reduce(parts[rank].clone(), "sum"), total)
        assert torch.equal(peers.all_gather(parts[rank], "gather"), parts[:RANKS])
        normed = peers.add_and_norm(parts[rank].clone(), residual, norm, 0.5, "norm")
        expected = norm.after_adding(total, stream := parts[RANKS].clone(), 0.5)
        assert torch.equal(residual, stream)
        torch.testing.assert_close(plain(normed), plain(expected), rtol=2**-7, atol=0)
        assert torch.equal(as_seen(normed), as_seen(in_format(plain(normed), norm.output_format)))
    assert not int(peers.window.fault)


@pytest.mark.usefixtures("hopper")
def test_processes_sum_in_one_shot_and_in_two(target):
    if target.device.type == "cuda":
        pytest.skip("a GPU has the concurrent ranks below")
    target, size = replace(target, num_sms=2), PeerAllReduce.window_bytes(RANKS, ROWS)
    norm = Norm(NormSpec(probe_rows(target, 384).float(), 1e-6, Fp8Format(power_of_two=True)), target)
    sizes = [(False, 2), (True, 4), (True, 25), (False, 9), (False, 1)]
    cases = [(two, probe_rows(target, RANKS + 1, tokens, 384, seed=tokens)) for two, tokens in sizes]
    impatient = windows(RANKS, size, "cpu", patience=0)
    lone = PeerAllReduce(impatient[0], target, ROWS)
    memory = [torch.zeros(size, dtype=torch.uint8).share_memory_() for _ in range(RANKS)]
    lone.all_gather(lone.all_reduce(cases[0][1][0].clone(), ""), "")  # builds the kernels once, for all
    processes = [
        multiprocessing.get_context("fork").Process(
            target=sum_on_one_rank, args=(PeerAllReduce(window, target, ROWS), norm, cases)
        )
        for window in joined(memory, 120)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * RANKS


def compiled_ptx(kernel):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    headers, text = compiler._headers(), compiler.specialise(kernel.source, kernel.constants)
    names, bodies = ([item.encode() for item in items] for items in (headers, headers.values()))
    program = checked(nvrtc.nvrtcCreateProgram(text.encode(), b"peer.cu", len(names), bodies, names))
    checked(nvrtc.nvrtcCompileProgram(program, 2, [b"--gpu-architecture=compute_90a", b"--std=c++20"]))
    ptx = b" " * checked(nvrtc.nvrtcGetPTXSize(program))
    checked(nvrtc.nvrtcGetPTX(program, ptx))
    return ptx.decode()


def test_the_compiled_kernels_reach_peers_only_at_system_scope():
    """One GPU has one L2, so there a narrower scope would pass every other test.

    A window's address comes from a table, so a plain access to it names no state space. Only epochs need one.
    """
    layout = TokenLayout(8, 4096, 8, 7168, Fp8Format())
    kernels = [*all_reduce._kernels(8, 512), *(all_to_all._kernel(name, layout) for name in all_to_all.WARPS)]
    for kernel in kernels:
        accesses = set(re.findall(r"\b(?:ld|st|atom|red)\.[\w.:]+", compiled_ptx(kernel)))
        scoped = {
            access for access in accesses if re.search(r"\.(relaxed|acquire|release|volatile)\.", access)
        }
        assert all(".sys." in access for access in scoped), kernel.source
        assert {a for a in accesses if not re.search(r"\.(global|shared|param)", a)} <= {"ld.u32", "st.u32"}
        if not kernel.source.endswith("receive.cu"):
            assert {"st.relaxed.sys.global.v4.u32", "st.release.sys.global.u64"} <= scoped, kernel.source
        if not kernel.source.endswith("send.cu"):
            assert {"ld.acquire.sys.global.u64", "ld.relaxed.sys.global.v4.u32"} <= scoped, kernel.source


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("kind", [concurrent_ranks.Sums, concurrent_ranks.Tokens])
def test_eight_concurrent_ranks_give_one_ranks_output(kind):
    assert in_fresh_process(concurrent_ranks.run, kind, 10_000) == (0, [])


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_a_removed_fence_is_caught():
    _, seen = in_fresh_process(concurrent_ranks.run, concurrent_ranks.Tokens, 10_000, "st.relaxed.sys")
    assert len(seen) == concurrent_ranks.RANKS and all("wrong checksum" in fault for fault in seen)
