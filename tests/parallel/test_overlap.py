"""Steps that run as two halves, on ranks that are laid out as two nodes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from msgspec.structs import replace

from moeserve.cli.flags import parse_settings
from moeserve.engine.runner.drafts import HeadDrafter
from moeserve.engine.runner.runner import ModelRunner
from moeserve.engine.startup import step_costs
from moeserve.engine.startup.build import build_runner
from moeserve.ipc.protocol import SamplingParams
from tests.parallel.test_serving import BURST, logprobs_from, logprobs_of
from tests.support.deepseek import write_v32
from tests.support.deepseek_vision import SeeingV41, write_seeing_v41
from tests.support.draft_heads import HEADS
from tests.support.offline import Offline
from tests.support.ranks import Gathering, layout, run_ranks
from tests.support.runners import EXACT, SMALL, assert_errors_near_the_references, random_prompt, values
from tests.support.server import running_server, wait_until
from tests.support.vision import TOKENS, SeeingQwen, picture, prompt_of, write_seeing

SCORED = 71  # a prompt of this length asks for its own logprobs, so its step has no tail
# The prompts that each rank gets before each step. The cut falls within a chunk, or right after the
# decodes; a rank is idle, has one token, or only decodes.
ARRIVALS = [
    [[90], [], [1], [100, 40]],
    [[], [61], [], [1]],
    [[SCORED], [], [20, 21], []],
    [[90], [], [], [100]],  # prefix hits, whose snapshots were saved by a second half and by a first
]
# So hot that the shared noise makes a random head's drafts often right.
SAMPLING = SamplingParams(5, temperature=3.0, logprobs=0, logit_bias={TOKENS["image_token_id"]: -100.0})
PICTURE = picture(130, 100)


@dataclass
class Exchange:
    work: dist.Work
    beside: set = field(default_factory=set)  # what the rank computed before it waited


@contextmanager
def watching_the_network(meshes, runner):
    """Yields each dispatch and combine across nodes. Any that is open must end with no wait by its rank."""
    exchanges, unawaited, start = [], [], dist.all_to_all_single
    network = (meshes.across_and_within_nodes or [meshes.expert])[0].transport

    def all_to_all(incoming, *rest, group, **options):
        work = start(incoming, *rest, group=group, **options)
        if group is not network or incoming.dim() == 1:  # the counts
            return work
        exchanges.append(exchange := Exchange(work))
        unawaited.append(exchange)
        return SimpleNamespace(wait=lambda: (unawaited.remove(exchange), work.wait()))

    def noting(name, compute):
        def call(*arguments):
            for exchange in unawaited:
                wait_until(exchange.work.is_completed)
                exchange.beside.add(name)
            return compute(*arguments)

        return call

    layers = runner._parts.model.decoder.layers
    kinds = {type(layer.attention.sublayer): "attention" for layer in layers}
    kinds[type(layers[-1].mlp.sublayer.experts)] = "experts"
    with ExitStack() as held:
        held.enter_context(patch.object(dist, "all_to_all_single", all_to_all))
        for kind, name in kinds.items():
            held.enter_context(patch.object(kind, "__call__", noting(name, kind.__call__)))
        yield exchanges


class Served(NamedTuple):
    requests: list  # each one's prompt, images and reply
    drafts: list  # each one's logits


def serve(meshes, rank, runner):
    engine, requests, drafts = Offline(runner, peers=Gathering(meshes)), [], []
    choose, steps = HeadDrafter._choose, iter(ARRIVALS)

    def recording(drafter, logits, slots, *rest):
        drafts.extend(logits[slots != 0].tolist())
        return choose(drafter, logits, slots, *rest)

    with patch.object(HeadDrafter, "_choose", recording):
        while (new := next(steps, None)) or not meshes.minimum(all(r.finish_reason for *_, r in requests))[0]:
            for length in new[rank] if new else ():
                prompt, images = random_prompt(length, length, 317), []
                if runner.capacity.encoder and length > 50:  # the cut falls within the image
                    middle = length // 2
                    parts = prompt[:middle], PICTURE, prompt[middle:]
                    prompt, images = prompt_of(runner.capacity.encoder.format, *parts)
                sampling = replace(SAMPLING, prompt_logprobs=0 if length == SCORED else None)
                reply = engine.submit(prompt, sampling, images=images)
                requests.append((prompt, [replace(image, pixels=None) for image in images], reply))
            engine.loop.step()
            engine.loop.commit()
    return Served(requests, drafts)


def serve_in_halves_and_whole(meshes, rank, folder, flags):
    argv = (
        f"{folder} {SMALL} -dp {meshes.expert.size} -ep --nnodes 2 --dbo-prefill-token-threshold 16".split()
    )
    with patch.object(step_costs, "time_steps", return_value=()):
        runner = build_runner(parse_settings(argv + flags, environ={}), folder, meshes)
    with watching_the_network(meshes, runner) as exchanges:
        halves = serve(meshes, rank, runner)
    # In the first step, each dispatch and combine of either half but the very last.
    layers = sum(hasattr(layer.mlp.sublayer, "experts") for layer in runner._parts.model.decoder.layers)
    hidden_by = ([{"attention"}, {"experts"}, {"experts"}, {"attention"}] * layers)[:-1]
    assert [exchange.beside for exchange in exchanges[: len(hidden_by)]] == hidden_by
    return halves, serve(
        meshes, rank, ModelRunner(runner._parts, replace(runner.capacity, overlap_tokens=None))
    )


def errors(checkpoint, requests):
    """Of every logprob, against the oracle. One that can see is asked only about prompts with a picture."""
    sees, found = isinstance(checkpoint, SeeingQwen | SeeingV41), []
    for prompt, images, reply in requests:
        if sees == bool(images):
            tokens = prompt + reply.token_ids
            expected = checkpoint.logprobs(tokens, *[images, [PICTURE]] * sees)
            actual = values((reply.prompt_logprobs or []) + reply.logprobs)
            found.append(actual - expected[range(len(tokens) - 1), tokens[1:]][-len(actual) :])
    return torch.cat(found).abs()


def headed(family, folder):
    checkpoint = HEADS[family]().save(folder)
    return checkpoint, ["--speculative-config", checkpoint.speculative_config]


MODELS = {
    **{family: partial(headed, family) for family in HEADS},
    "V3.2": lambda folder: (write_v32(folder), []),
    "V4.1 with images": lambda folder: (write_seeing_v41(folder), []),
    "Qwen3.5 with images": lambda folder: (write_seeing(folder, "qwen3_5_moe_text"), []),
    "Flash-Next with images": lambda folder: (write_seeing(folder, "qwen4_exp_text"), []),
}


@pytest.mark.parametrize(
    ("model", "ranks"),
    [("V4.1 DSpark", 2), *(pytest.param(name, 4, marks=pytest.mark.slow) for name in MODELS)],
)
def test_halves_give_the_models_logprobs_while_each_hides_the_others_exchanges(model, ranks, tmp_path):
    checkpoint, flags = MODELS[model](tmp_path)
    settings = layout(ranks, 1, True, nnodes=2)
    halves, whole = zip(
        *run_ranks(settings, serve_in_halves_and_whole, tmp_path, flags + EXACT.split()), strict=True
    )
    assert errors(checkpoint, [each for rank in halves for each in rank.requests]).max() < 1e-3
    if model not in ("V4", "V4 DSpark"):  # whose pages are longer than these prompts
        assert all(rank.requests[-1][2].cached_tokens for rank in halves[::3])
    drafts = [torch.tensor([row for rank in ranks for row in rank.drafts]) for ranks in (halves, whole)]
    assert bool(drafts[0].numel()) == bool(flags)
    torch.testing.assert_close(*drafts, atol=1e-3, rtol=0)


def errors_on_the_gpu(model, folder, *options):
    """Of steps in halves, and of whole ones. Two ranks share one GPU if they must."""
    checkpoint, flags = MODELS[model](folder)
    settings = layout(2, 1, True, "cuda", nnodes=2)
    results = run_ranks(settings, serve_in_halves_and_whole, folder, [*flags, "--enforce-eager", *options])
    return [
        errors(checkpoint, [each for rank in ranks for each in rank.requests])
        for ranks in zip(*results, strict=True)
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["Qwen3.5", "V4.1 DSpark"])
def test_halves_are_as_accurate_as_whole_steps_on_the_gpus_kernels(model, tmp_path):
    assert_errors_near_the_references(*errors_on_the_gpu(model, tmp_path), 0)


@pytest.mark.gpu
def test_halves_change_no_bit_under_deterministic(tmp_path):
    assert torch.equal(*errors_on_the_gpu("V3", tmp_path, "--deterministic"))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "low-latency"])
def test_a_server_with_tensor_groups_cuts_the_same_steps_on_every_rank(mode, checkpoints):
    checkpoint, prompts = checkpoints["deepseek_v3 fp8"], [random_prompt(length, length) for length in BURST]
    flags = f"-dp 2 -tp 2 -ep --enable-dbo --dbo-prefill-token-threshold 8 --expert-dispatch {mode}"
    with (
        running_server(checkpoint.folder, *f"{flags} {EXACT} {SMALL} --device cpu".split()) as server,
        ThreadPoolExecutor() as pool,
    ):
        assert "two overlapping halves" in server.log
        replies = list(pool.map(partial(logprobs_from, server), prompts))
    assert replies == [logprobs_of(checkpoint.oracle, prompt) for prompt in prompts]
