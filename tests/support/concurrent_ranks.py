"""Eight ranks at DeepSeek-V3's widths that run at once on one GPU, each replaying a graph of exchanges.

Every exchange has fresh data, so a stale read shows. Ranks are delayed at random, and buffers poisoned.
"""

import random
from dataclasses import replace

import torch

from moeserve.parallel.link_checks import random_tokens, stand_in_experts
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Fp8Format, as_seen, plain
from moeserve_kernels.ops.moe.dispatch import PermuteSpec
from moeserve_kernels.ops.peer.all_reduce import ROW_BYTES, PeerAllReduce
from moeserve_kernels.ops.peer.all_to_all import PeerAllToAll, TokenLayout
from moeserve_kernels.ops.residual.norm import NormSpec
from moeserve_kernels.ops.residual.norm.triton_norm import TritonNorm
from moeserve_kernels.runtime.cuda import compiler
from tests.support.peers import green_streams, windows

RANKS, ROWS, CHANNELS = 8, 128, 7168
SPEC = PermuteSpec(RANKS, 32, 8, CHANNELS, Fp8Format())
TOKENS = (1, 1, 32, 5, 128, 2, 70, 1, 17, 44) * 5
LONGEST_DELAY_CYCLES = 60_000


class Sums:
    """All-reduce, alone and fused, and all-gather. The sizes reach both one shot and two."""

    size = PeerAllReduce.window_bytes(RANKS, ROWS)
    payload_bytes = 2 * ROWS * RANKS * ROW_BYTES

    def __init__(self, target):
        self.target = target
        self.norm = TritonNorm(NormSpec(probe_rows(target, CHANNELS).float(), 1e-6, Fp8Format()), target)
        self.inputs = [probe_rows(target, RANKS + 1, n, CHANNELS, seed=i) for i, n in enumerate(TOKENS)]

    def peers(self, window):
        return PeerAllReduce(window, self.target, ROWS)

    def exchange(self, peers, i):
        # A clone would go to the copy engines, which the ranks share.
        x, residual = self.inputs[i][peers.window.rank] * 1, self.inputs[i][RANKS] * 1
        if i % 3 == 0:
            return [peers.all_reduce(x, f"layer {i}")]
        if i % 7 == 0:
            return [peers.all_gather(x, f"layer {i}")]
        normed = peers.add_and_norm(x, residual, self.norm, 0.5, f"layer {i}")
        return [residual, plain(normed), normed.values.view(torch.uint8), normed.scales]

    def refresh(self):
        for x in self.inputs:
            x.normal_()

    def errors(self, i, results):
        *parts, residual = self.inputs[i]
        total = sum(parts[1:], parts[0].float()).bfloat16()
        if i % 3 == 0:
            expected = total
        elif i % 7 == 0:
            expected = self.inputs[i][:RANKS]
        else:
            normed = plain(self.norm.after_adding(total, expected := residual.clone(), 0.5)).float()
            yield ~((results[0][1] - normed).abs() <= normed.abs() * 2**-7).all()  # one step of BF16
        yield (results[0][0] != expected).any()
        for outputs in zip(*results, strict=True):
            yield (torch.stack(outputs) != outputs[0]).any()


class Tokens:
    """Dispatch and combine. A third of the ranks has no tokens, and another third is half full."""

    layout = TokenLayout(RANKS, ROWS, SPEC.top_k, CHANNELS, SPEC.format)
    size = layout.window_bytes
    payload_bytes = sum(layout.arrays[-4:])

    def __init__(self, target):
        self.target = target
        self.inputs = [
            [
                random_tokens(SPEC, n * ((i + rank) % 3) // 2, i * RANKS + rank, target)
                for rank in range(RANKS)
            ]
            for i, n in enumerate(TOKENS)
        ]

    def peers(self, window):
        return PeerAllToAll(window, self.target, self.layout)

    def exchange(self, peers, i):
        x, routing = self.inputs[i][peers.window.rank]
        sent = peers.send(x, routing, SPEC.places_per_rank, TOKENS[i], f"layer {i}")
        rows, local = peers.receive(sent)
        peers.reply(sent, stand_in_experts(rows, local.experts), local)
        return peers.combine(sent, torch.empty_like(plain(x)), plain(x))

    def refresh(self):
        for x, routing in (batch for ranks in self.inputs for batch in ranks):
            x.values.view(torch.uint8).random_(0, 120)
            routing.experts.add_(37).remainder_(RANKS * SPEC.places_per_rank)

    def errors(self, i, results):
        """Against one rank that does every rank's work."""
        batches = self.inputs[i]
        rows, shared = (torch.cat([read(x) for x, _ in batches]) for read in (as_seen, plain))
        places, weights = map(torch.cat, zip(*(routing for _, routing in batches), strict=True))
        terms = stand_in_experts(rows, places % SPEC.places_per_rank) * weights[..., None]
        total, homes = torch.zeros_like(rows), places[..., None] // SPEC.places_per_rank
        for rank in range(RANKS):
            total += (terms * (homes == rank)).cumsum(dim=1)[:, -1].bfloat16()  # a scan adds in order
        yield (torch.cat(results) != (total + shared).bfloat16()).any()


def run(kind, exchanges, release="st.release.sys"):
    """How many exchanges were wrong, and each rank's fault. `release` replaces that instruction."""
    headers, name = compiler._headers(), "runtime/cuda/peer_instructions.cuh"
    headers[name] = headers[name].replace("st.release.sys", release)
    streams, sms = green_streams(RANKS)
    case = kind(replace(Target.detect("cuda"), num_sms=sms))
    ranks, generator = windows(RANKS, case.size, "cuda", patience=0), random.Random(0)
    for i in range(len(TOKENS)):  # a capture may not load kernels
        case.exchange(case.peers(ranks[0]), i)
    graphs, results = [torch.cuda.CUDAGraph() for _ in ranks], []
    torch.cuda.synchronize()
    for window, stream, graph in zip(ranks, streams, graphs, strict=True):
        peers = case.peers(window)
        with torch.cuda.graph(graph, stream=stream):
            results.append([])
            for i in range(len(TOKENS)):
                if generator.random() < 0.3:
                    torch.cuda._sleep(generator.randrange(LONGEST_DELAY_CYCLES))
                results[-1].append(case.exchange(peers, i))
        with torch.cuda.stream(stream):
            graph.replay()  # uploads it, which could wait for a running kernel
        stream.synchronize()  # synchronising the device leaves out green contexts
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")

    def check_and_refresh():
        for i, by_rank in enumerate(zip(*results, strict=True)):
            wrong.add_(torch.stack(list(case.errors(i, by_rank))).any())
        case.refresh()
        for window in ranks:
            window.memory[-case.payload_bytes :].fill_(0xFF)

    check_and_refresh()
    with torch.cuda.graph(between := torch.cuda.CUDAGraph()):  # thousands of small kernels
        check_and_refresh()
    wrong.zero_()
    for window in ranks:
        window.memory[: -case.payload_bytes] = 0
        window.set_patience(20)
    for _ in range(exchanges // len(TOKENS)):
        torch.cuda.synchronize()
        for rank in generator.sample(range(RANKS), RANKS):
            with torch.cuda.stream(streams[rank]):
                graphs[rank].replay()
        for stream in streams:
            stream.synchronize()
        between.replay()
        if int(ranks[0].fault):
            break
    return int(wrong), [window.explain(int(window.fault)) for window in ranks if int(window.fault)]
